"""Starting an engine on a loaded model, with a KV pool that fits its device."""

import logging
import math
from functools import partial

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.engine import Engine
from tokenspool.workers.engine.loading.loader import (
    LoadedModel,
)
from tokenspool.workers.engine.memory.budget import in_units
from tokenspool.workers.engine.memory.devices import (
    is_out_of_memory,
)
from tokenspool.workers.engine.memory.sizing import Sizing, StepPeaks, size_engine

log = logging.getLogger(__name__)

MIN_PREFILL_TOKENS = 16
# At about this depth, a small model's attention takes as long as the rest of a prompt's token.
CPU_DOUBLING_CONTEXT = 3072


def start_engine(
    loaded: LoadedModel, settings: WorkerSettings, speculation: Speculation | None, peaks: StepPeaks
) -> tuple[Engine, Sizing]:
    """Size the engine and allocate its pool, a smaller one if memory has gone in the meantime."""
    measure = partial(
        size_engine,
        loaded,
        memory_fraction=settings.memory_fraction,
        kv_tokens=settings.kv_tokens,
        concurrency=settings.concurrency,
        step_tokens=settings.step_tokens,
        min_context=settings.context or 0,
    )
    sizing = measure(known_peaks=peaks)
    # On a CPU, a full step of prompt would stop every stream for ten tokens' time.
    on_gpu = loaded.model.kernels.device.type == "cuda"
    beside = None if on_gpu else max(MIN_PREFILL_TOKENS, sizing.step_tokens * 3 // 32)
    while True:
        try:
            engine = Engine(
                loaded.model,
                sizing.kv_tokens,
                sizing.step_tokens,
                max_prefill_tokens=beside,
                window_tokens=sizing.window_tokens,
                doubling_context=math.inf if on_gpu else CPU_DOUBLING_CONTEXT,
                speculation=speculation,
                warms_up=on_gpu and loaded.model.name == "fused",
                mutual_rows=loaded.mutual_rows,
            )
            return engine, sizing
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        problem = f"Memory ran out for a KV pool of {sizing.kv_tokens:,} tokens"
        smaller = sizing.retreat(loaded.kv.window, settings.context or 0)
        if not smaller or settings.kv_tokens:
            raise StartError(
                f"{problem} ({in_units(sizing.kv_bytes)}). Stop other programs on the device, or"
                " give a lower --kv-tokens or --context."
            )
        # Measuring again leaves room for a step beside whatever has taken the memory.
        sizing = min(smaller, measure(), key=lambda each: each.kv_bytes)
        log.warning("%s; trying %s", problem, f"{sizing.kv_tokens:,}")


def check_context(fits: int, loaded: LoadedModel, settings: WorkerSettings) -> None:
    """Refuse a --context that the KV pool cannot hold, and warn if memory cut the model's own."""
    if fits < loaded.context_length and settings.context:
        raise StartError(f"--context {settings.context} is beyond the KV pool's {fits} tokens")
    if fits < loaded.context_length and not settings.kv_tokens:
        log.warning("The KV pool is short of the model's context; jobs may have %d tokens", fits)
