# Redis, the API and a CPU worker: `docker compose up`, then open http://localhost:8000.
# The first start shows the API key.
# Any TOKENSPOOL_ setting may go in a file named .env beside this one. See docs/operate/deploy.md.
name: tokenspool

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  cap_drop: [ALL]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

x-tokenspool: &tokenspool
  <<: *service
  init: true
  env_file:
    - {path: .env, required: false}
  depends_on:
    redis: {condition: service_healthy}
  # Redis has no port. Its group reaches it through a socket in its volume.
  group_add: ["1000"]

x-redis-url: &redis-url unix:///redis/redis.sock

services:
  redis:
    <<: *service
    image: tokenspool-redis
    pull_policy: never
    build: {context: ., target: redis}
    init: true
    command: [tokenspool, redis, /data]
    environment:
      TOKENSPOOL_REDIS_MEMORY: ${REDIS_MAXMEMORY:-${TOKENSPOOL_REDIS_MEMORY:-2GiB}}
    network_mode: none
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      timeout: 3s
      start_period: 10m
    # It rewrites its file without the text that was deleted.
    stop_grace_period: 2m

  api:
    <<: *tokenspool
    build: {context: ., target: api}
    command: [tokenspool, api]
    environment:
      TOKENSPOOL_REDIS_URL: *redis-url
      TOKENSPOOL_API_KEY: ${TOKENSPOOL_API_KEY:-}
      # Without that key, the first start makes one here, and shows it.
      TOKENSPOOL_API_KEY_FILE: /secrets/api-key
      TOKENSPOOL_LOCKED_FILE: /secrets/locked
      TOKENSPOOL_REDIS_DISK: /redis
      TOKENSPOOL_DATABASE_URL: ${TOKENSPOOL_DATABASE_URL:-sqlite:////archive/archive.db}
      TOKENSPOOL_HOST: 0.0.0.0
      TOKENSPOOL_PORT: 8000
      TOKENSPOOL_ALLOWED_HOST: api,${TOKENSPOOL_ALLOWED_HOST:-}
    volumes: ["redis:/redis:ro", "secrets:/secrets", "archive:/archive"]
    ports: ["127.0.0.1:${TOKENSPOOL_PORT:-8000}:8000"]
    ulimits: {nofile: 65536}
    healthcheck:
      test: [CMD, tokenspool, health, --api, "http://127.0.0.1:8000"]
      interval: 10s
      timeout: 10s
      start_period: 1m
    # Longer than TOKENSPOOL_GRACE, for which it finishes the requests that cannot be resumed.
    stop_grace_period: 30s

  worker:
    <<: *tokenspool
    # Each kind of worker has its own name, or `up` would reuse whichever was built first.
    image: tokenspool-worker:cpu
    pull_policy: never
    build: {context: ., target: worker}
    command: [tokenspool, worker]
    environment:
      TOKENSPOOL_REDIS_URL: *redis-url
      TOKENSPOOL_MODEL: ${TOKENSPOOL_MODEL:-}
      TOKENSPOOL_DEVICE: cpu
      # It loads and unloads that model, and those that admins add, as `tokenspool up` does.
      TOKENSPOOL_ON_DEMAND: "true"
      TOKENSPOOL_DATA_DIR: /cache/data
      # .env may hold these, and a worker has no use for them.
      TOKENSPOOL_API_KEY: ""
      TOKENSPOOL_DATABASE_URL: ""
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["redis:/redis:ro", "cache:/cache"]
    # A limit, which only a vLLM that the worker has installed comes near.
    shm_size: 2gb
    healthcheck:
      test: [CMD, tokenspool, health]
      interval: 15s
      timeout: 10s
      # The first start downloads the model.
      start_period: 1h
    # It hands its jobs back, and does not wait for their ends.
    stop_grace_period: 15s

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    entrypoint: [sh, -c]
    command:
      - >-
        echo "$${KEY:-$$(cat /secrets/api-key || echo none)}" > /tmp/key &&
        exec prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      KEY: ${METRICS_KEY:-${TOKENSPOOL_API_KEY:-}}
    group_add: ["10001"]
    depends_on:
      api: {condition: service_healthy}
    volumes:
      - secrets:/secrets:ro
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokenspool.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/tokenspool.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/tokenspool.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/tokenspool.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  redis:
  archive:
  secrets:
  cache:
  prometheus:
