# Four images: `api`, without torch and transformers; `redis`; `attached`, a worker for an outside
# engine, without torch; and `worker`, for the CPU or, with another TORCH_INDEX, for CUDA.
# Dependencies come before the source, so that a change of code rebuilds only the last layers.

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH \
    PIP_DISABLE_PIP_VERSION_CHECK=1
RUN groupadd --gid 10001 tokenspool && useradd --create-home --uid 10001 --gid 10001 tokenspool
WORKDIR /opt/build
COPY pyproject.toml requirements.lock scripts/api_requirements.py ./
RUN python -m venv /opt/venv \
    && python api_requirements.py > api.txt \
    && python -m pip install --no-cache-dir --constraint requirements.lock --requirement api.txt

FROM base AS wheel
COPY . source/
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir wheel ./source

FROM base AS api
COPY --from=wheel /opt/build/wheel wheel/
RUN python -m pip install --no-cache-dir --no-deps wheel/*.whl \
    && install --directory --owner tokenspool --group tokenspool /secrets \
    && install --directory --owner tokenspool --mode 700 /archive
USER 10001
EXPOSE 8000
CMD ["tokenspool", "api", "--host", "0.0.0.0"]

FROM base AS redis
COPY --from=wheel /opt/build/wheel wheel/
ENV XDG_CACHE_HOME=/opt
# Its user and group are those of Redis's official image, so a volume of that one opens too.
# hadolint ignore=DL3013
RUN python -m pip install --no-cache-dir --constraint requirements.lock --no-deps wheel/*.whl py-rattler \
    && programs="$(python -c 'from tokenspool.workers.programs import install; print(install("redis-server", ">=8.8"))')" \
    && printf '#!/bin/sh\nexec %s/redis-cli -s /data/redis.sock "$@"\n' "$programs" > /opt/venv/bin/redis-cli \
    && chmod 755 /opt/venv/bin/redis-cli \
    && python -m pip uninstall --yes py-rattler \
    && rm -rf /opt/rattler \
    && install --directory --owner 999 --group 1000 /data
USER 999:1000
CMD ["tokenspool", "redis", "/data"]

FROM base AS any-worker
RUN install --directory --owner tokenspool /cache
# hadolint ignore=DL3013
RUN python -m pip install --no-cache-dir --constraint requirements.lock transformers
ENV HF_HOME=/cache/huggingface

FROM any-worker AS attached
COPY --from=wheel /opt/build/wheel wheel/
RUN python -m pip install --no-cache-dir --no-deps wheel/*.whl
USER 10001
CMD ["tokenspool", "worker"]

FROM any-worker AS worker
# The CPU kernels, and Triton's launchers, are compiled on the machine that runs them.
# A vLLM for the CPU, which a worker may install into /cache, needs libnuma.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libnuma1 \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Only torch itself comes from that index. The versions are those of requirements.lock.
# hadolint ignore=DL3013
RUN python -m pip install --no-cache-dir --constraint requirements.lock --no-deps \
        ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && python -m pip install --no-cache-dir --constraint requirements.lock torch
COPY --from=wheel /opt/build/wheel wheel/
RUN python -m pip install --no-cache-dir --constraint requirements.lock wheel/*.whl
# hadolint ignore=DL3064
ENV XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    TOKENSPOOL_KERNEL_DIR=/cache/kernels
USER 10001
CMD ["tokenspool", "worker"]
