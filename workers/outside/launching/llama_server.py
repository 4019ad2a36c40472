"""Starting llama.cpp's llama-server."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx2

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.adapters import adapters_of, find_gguf_adapter
from tokenspool.workers.checkpoints.gguf.files import find_gguf
from tokenspool.workers.checkpoints.gguf.header import parts_of, read_metadata
from tokenspool.workers.checkpoints.task import embeds
from tokenspool.workers.engine.memory.budget import GIB
from tokenspool.workers.outside.launching import gpus
from tokenspool.workers.outside.launching.interface import (
    Command,
    find_program,
    flags,
    split_arguments,
)
from tokenspool.workers.outside.llama_server import NO_HOST_CACHE

INSTALL = "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
RESERVED = ("--host", "--port", "--api-key", "--api-prefix", "-m", "--model", "-hf", "--hf-repo")
MAX_SLOTS = 256
USUAL_CPU_SLOTS, USUAL_GPU_SLOTS = 4, 16
MIN_USUAL_CONTEXT = 4096
# To embed. Its workspace grows with the square of this.
MAX_USUAL_INPUT = 2048
WORKSPACE_BYTES = GIB
# Copies of the state of a slot's windowed or recurrent layers, 32 by default. A chat's next turn
# needs only the last ones, and those fit in what such layers leave of a slot's estimate.
CHECKPOINTS_PER_SLOT = 2


class LlamaServerLauncher:
    def __init__(self, settings: WorkerSettings):
        self._settings = settings
        self._extra = split_arguments(settings.engine_args, RESERVED)
        if (settings.concurrency or 0) > MAX_SLOTS:
            raise StartError(f"llama-server has at most {MAX_SLOTS} slots: {settings.concurrency}")
        self._program = find_program("llama-server", INSTALL)
        self._adapters = [find_gguf_adapter(*each) for each in adapters_of(settings).items()]
        if odd := [file for file in self._adapters if {":", ","} & set(str(file))]:
            raise StartError(f"llama-server cannot take {odd[0]}: move it to a path without : or ,")
        self._file = find_gguf(settings.model, settings.revision)
        self.model = str(self._file)
        self._embeds = embeds(settings, self._file)
        if self._embeds and not settings.context:
            longest, _ = _shape(self._file, settings.dtype)
            settings = replace(settings, context=min(longest, MAX_USUAL_INPUT))
        self._slots, self._context = _size(settings, self._file)

    def least_bytes(self) -> int:
        settings = self._settings
        longest, token_bytes = _shape(self._file, settings.dtype)
        context = settings.context or min(longest, MIN_USUAL_CONTEXT)
        tokens = settings.kv_tokens or context * (settings.concurrency or 1)
        return _weights_bytes(self._file) + WORKSPACE_BYTES + tokens * token_bytes

    def command(self, socket: Path, key: str) -> Command:
        settings = self._settings
        cache_type = {"float32": "f32", "bfloat16": "bf16"}.get(settings.dtype)
        chosen = {
            "--host": socket,
            "--model": self._file,
            "--parallel": self._slots,
            # Each slot has its own part. In a pool that they share, one job too many fails all.
            "--ctx-size": self._slots * self._context,
            # Its cache in host memory would take 8 GiB beyond the share. It also restores another
            # key's prompt for a request that asks for no cache, which shows in the timing.
            "--cache-ram": "0",
            "--alias": NO_HOST_CACHE,
            "--ctx-checkpoints": CHECKPOINTS_PER_SLOT,
            "--threads": settings.threads,
            "--batch-size": settings.step_tokens,
            "--cache-type-k": cache_type,
            "--cache-type-v": cache_type,
            # Its flash attention rounds keys and values to 16 bits.
            "--flash-attn": settings.dtype == "float32" and "off",
            "--device": settings.device == "cpu" and "none",
            # Each request asks for its own. With --lora-init-without-apply, all would be applied.
            "--lora-scaled": ",".join(f"{file}:0" for file in self._adapters),
        }
        if self._embeds:
            # An input must fit one step whole.
            step = max(settings.step_tokens or 0, self._context)
            chosen |= {"--batch-size": step, "--ubatch-size": step}
        line = [self._program, *flags(chosen), "--no-webui", *["--embeddings"] * self._embeds]
        return Command([*line, *self._extra], {"LLAMA_API_KEY": key})

    def is_stepping(self, engine: httpx2.Client) -> bool:
        """Its loop answers /slots between two steps, where another thread answers /health."""
        engine.get("/slots")
        return True


def _size(settings: WorkerSettings, file: Path) -> tuple[int, int]:
    """Choose the slots and each one's context. llama-server has no flag for a share of memory."""
    longest, token_bytes = _shape(file, settings.dtype)
    if (settings.context or 0) > longest:
        raise StartError(f"--context {settings.context} is beyond the model's {longest}")
    on_gpu = bool(gpus.numbers_of(settings.device))
    share = settings.memory_fraction * sum(gpus.memory_of(settings.device))
    # The host's memory is everyone's, so half of what is spare there stays free.
    spare = (share - _weights_bytes(file) - WORKSPACE_BYTES) / (1 if on_gpu else 2)
    pool = settings.kv_tokens or max(0, int(spare // token_bytes))
    context = pool // (settings.concurrency or USUAL_CPU_SLOTS)
    if not settings.kv_tokens:
        context = max(context // 256 * 256, MIN_USUAL_CONTEXT)
    context = settings.context or max(1, min(longest, context))
    usual = min(pool // context, USUAL_GPU_SLOTS if on_gpu else USUAL_CPU_SLOTS)
    return settings.concurrency or max(1, usual), context


def _shape(file: Path, dtype: str) -> tuple[int, int]:
    """Return the model's context, and a token's KV bytes as if no layer had a window."""
    metadata = read_metadata(file)

    def largest(name: str, default: int) -> int:
        value: Any = metadata.get(f"{metadata.get('general.architecture')}.{name}")
        values = value if isinstance(value, list) else [value]  # Some models give one a layer.
        return max((each for each in values if isinstance(each, int)), default=0) or default

    heads = largest("attention.head_count", 1)
    head_size = largest("attention.key_length", largest("embedding_length", 128) // heads)
    values = 2 * largest("block_count", 1) * largest("attention.head_count_kv", heads) * head_size
    token_bytes = max(1, values) * (4 if dtype == "float32" else 2)
    return largest("context_length", MIN_USUAL_CONTEXT), token_bytes


def _weights_bytes(file: Path) -> int:
    return sum(part.stat().st_size for part in parts_of(file))
