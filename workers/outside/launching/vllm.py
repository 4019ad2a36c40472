"""Starting vLLM."""

import os
import re
import sys
from pathlib import Path

import httpx2

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.adapters import adapters_of, find_peft_adapter
from tokenspool.workers.engine.memory.budget import GIB
from tokenspool.workers.hardware import count_cores
from tokenspool.workers.outside.launching import gpus
from tokenspool.workers.outside.launching.interface import (
    Command,
    find_program,
    flags,
    split_arguments,
)

INSTALL = "`pip install vllm` in an environment of its own, whose bin folder you add to PATH"
RESERVED = ("--host", "--port", "--uds", "--api-key", "--model", "--served-model-name")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MAX_LORAS_PER_STEP = 8
MAX_CPU_POOL_BYTES = 4 * GIB
# An allowance for activations, CUDA graphs and a small KV pool.
WORKSPACE_BYTES = 3 * GIB
# A long prompt moves only the last of these.
PROGRESS = re.compile(
    r"^vllm:(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage).*", re.M
)


class VllmLauncher:
    def __init__(self, settings: WorkerSettings):
        self._settings, self.model = settings, settings.model
        self._extra = split_arguments(settings.engine_args, RESERVED)
        if settings.kv_tokens:
            raise StartError("vLLM sizes its KV pool by --memory-fraction; leave out --kv-tokens")
        self._program = find_program("vllm", INSTALL)
        self._lora_flags = _lora_flags(settings)
        self._progress: list[str] = []

    def least_bytes(self) -> int:
        return _weights_bytes(self._settings) + WORKSPACE_BYTES

    def command(self, socket: Path, key: str) -> Command:
        settings = self._settings
        on_cpu = settings.device == "cpu" or not gpus.has_gpu()
        share = settings.memory_fraction * gpus.memory_of(settings.device)[0]
        chosen = {
            # Its key guards only some routes, so a port would not be private.
            "--uds": socket,
            "--served-model-name": settings.served_name,
            "--revision": settings.revision,
            "--tokenizer-revision": settings.revision,
            "--dtype": settings.dtype,
            # Left alone, it goes by the same files as the worker does.
            "--runner": {"embed": "pooling", "generate": "generate"}.get(settings.task),
            # Without `auto`, it refuses a model whose whole context the KV pool cannot hold.
            "--max-model-len": settings.context or "auto",
            "--max-num-seqs": settings.concurrency,
            "--max-num-batched-tokens": settings.step_tokens,
            "--tensor-parallel-size": len(gpus.numbers_of(settings.device)),
            "--gpu-memory-utilization": round(settings.memory_fraction, 4),
            # On a CPU it would take its whole share, and refuse to start unless that is free.
            "--kv-cache-memory-bytes": on_cpu and min(MAX_CPU_POOL_BYTES, int(share / 4)),
        }
        line = [self._program, "serve", os.path.expanduser(settings.model), *flags(chosen)]
        line += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        if sys.platform == "linux":
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
        if on_cpu and settings.threads and settings.threads < count_cores():
            # Left alone, every engine would pin its threads to the same cores.
            defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
            defaults["OMP_NUM_THREADS"] = str(settings.threads)
        environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
        environment |= {"VLLM_API_KEY": key, "VLLM_RPC_BASE_PATH": str(socket.parent)}
        # It compiles kernels with programs that lie beside it.
        beside = Path(self._program).resolve().parent
        environment["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(beside)])
        environment["PYTHONUNBUFFERED"] = "1"
        return Command([*line, *self._lora_flags, *self._extra], environment)

    def is_stepping(self, engine: httpx2.Client) -> bool:
        """Its /health stays 200 while its core hangs, so look for tokens: others', or our own."""
        if self._has_progressed(engine) or not self._progress:
            return True  # Without its counters, a full engine could not be told from a hung one.
        try:
            trial = {"prompt": [0], "max_tokens": 1, "temperature": 0}
            answer = engine.post("/v1/completions", json=trial)
            if answer.is_client_error:  # It serves an embedding model.
                answer = engine.post("/v1/embeddings", json={"input": [0]})
            return not answer.is_server_error
        except httpx2.TimeoutException:
            return self._has_progressed(engine)

    def _has_progressed(self, engine: httpx2.Client) -> bool:
        before, self._progress = self._progress, PROGRESS.findall(engine.get("/metrics").text)
        return self._progress != before


def _weights_bytes(settings: WorkerSettings) -> int:
    from huggingface_hub import model_info

    if (folder := Path(settings.model).expanduser()).is_dir():
        sizes = {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}
    else:
        try:
            info = model_info(settings.model, revision=settings.revision, files_metadata=True)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        except Exception:
            sizes = {}  # The message below gives a way on, whatever the hub's reason.
    # Some repositories hold the weights a second time, in a folder or as `consolidated`.
    weights = [n for n in sizes if re.fullmatch(r"(?!consolidated)[^/]*\.safetensors", n)]
    if not (total := sum(sizes[name] for name in weights)):
        raise StartError(
            f"cannot tell the size of {settings.model}, to divide its device; give its table a"
            " memory_fraction"
        )
    return total


def _lora_flags(settings: WorkerSettings) -> list[str]:
    adapters = {name: find_peft_adapter(name, path) for name, path in adapters_of(settings).items()}
    if not adapters:
        return []
    widest = max(adapters, key=lambda name: adapters[name].rank)
    if (rank := adapters[widest].rank) > LORA_RANKS[-1]:
        raise StartError(f"the adapter {widest} has rank {rank}; vLLM's limit is {LORA_RANKS[-1]}")
    sizes: dict[str, object] = {
        "--max-lora-rank": next(each for each in LORA_RANKS if each >= rank),
        "--max-loras": min(len(adapters), MAX_LORAS_PER_STEP),
        "--max-cpu-loras": len(adapters),
    }
    modules = [f"{name}={adapter.folder}" for name, adapter in adapters.items()]
    return ["--lora-modules", *modules, "--enable-lora", *flags(sizes)]
