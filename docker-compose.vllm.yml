# For each GPU, the official vLLM image and a worker without torch that is attached to it:
#   docker compose -f docker-compose.yml -f docker-compose.vllm.yml up
# Add `--profile gpu1` for a second GPU. For a third, copy that pair and change its numbers.

x-model: &model ${TOKENSPOOL_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

x-vllm: &vllm
  image: vllm/vllm-openai:${VLLM_VERSION:-v0.32.0}
  # It listens on a socket, since its key guards only some routes, and a host's users reach a port.
  entrypoint: [sh, -c, 'rm -f "$$SOCKET" && umask 0 && exec vllm serve "$$@" --uds "$$SOCKET"', vllm]
  command: >-
    '${TOKENSPOOL_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}'
    ${TOKENSPOOL_REVISION:+--revision} ${TOKENSPOOL_REVISION:-}
    --max-model-len ${TOKENSPOOL_CONTEXT:-auto}
    --enable-prompt-tokens-details --disable-uvicorn-access-log ${VLLM_ARGS:-}
  environment: &vllm-environment
    SOCKET: /sockets/vllm.sock
    VLLM_API_KEY: &key ${VLLM_API_KEY:-}
    VLLM_NO_USAGE_STATS: "1"
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["vllm-cache:/root/.cache", "sockets:/sockets"]
  shm_size: 8gb
  init: true
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - >-
        import http.client, os, socket;
        c = http.client.HTTPConnection('vllm'); c.sock = socket.socket(socket.AF_UNIX);
        c.sock.connect(os.environ['SOCKET']); c.request('GET', '/health');
        assert c.getresponse().status == 200
    interval: 15s
    timeout: 10s
    # The first start downloads the model.
    start_period: 1h

x-attached: &attached
  TOKENSPOOL_MODEL: *model
  TOKENSPOOL_ENGINE: vllm
  TOKENSPOOL_ENGINE_KEY: *key
  TOKENSPOOL_DEVICE: ""
  # Its engine is another container's, so there is nothing here to load or unload.
  TOKENSPOOL_ON_DEMAND: "false"

services:
  vllm:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  # It waits for its engine by itself, and meanwhile tells the API that the model is loading.
  worker:
    image: tokenspool-worker:attached
    build: {target: attached}
    environment:
      <<: *attached
      TOKENSPOOL_ENGINE_URL: unix:///sockets/vllm.sock
      TOKENSPOOL_CONCURRENCY: ${GPU0_CONCURRENCY:-${TOKENSPOOL_CONCURRENCY:-}}
    volumes: ["sockets:/sockets:ro"]

  vllm-gpu1:
    <<: *vllm
    profiles: [gpu1]
    environment:
      <<: *vllm-environment
      SOCKET: /sockets/vllm-gpu1.sock
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}

  worker-gpu1:
    extends: {file: docker-compose.yml, service: worker}
    profiles: [gpu1]
    image: tokenspool-worker-gpu1:attached
    build: {target: attached}
    environment:
      <<: *attached
      TOKENSPOOL_ENGINE_URL: unix:///sockets/vllm-gpu1.sock
      TOKENSPOOL_CONCURRENCY: ${GPU1_CONCURRENCY:-${TOKENSPOOL_CONCURRENCY:-}}
    volumes: ["sockets:/sockets:ro"]

volumes:
  vllm-cache:
  sockets:
