# Publish the API on every address of the host. It then always needs a key.
#   docker compose -f docker-compose.yml -f deploy/shared.yml up
services:
  api:
    ports: !override ["${TOKENSPOOL_PORT:-8000}:8000"]
    environment:
      TOKENSPOOL_ALLOW_NO_KEY: "false"
