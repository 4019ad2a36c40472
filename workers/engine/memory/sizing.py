"""Sizing an engine: measure its largest step, and give the KV pool the memory that is left."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from tokenspool.errors import StartError
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.kernels.plain_attention import MAX_GATHER_TOKENS
from tokenspool.workers.engine.kernels.sampling import SamplingParams
from tokenspool.workers.engine.loading.loader import LoadedModel
from tokenspool.workers.engine.memory import budget, devices
from tokenspool.workers.engine.memory.budget import KvCost, in_units
from tokenspool.workers.engine.memory.devices import is_out_of_memory
from tokenspool.workers.engine.pages import PAGE_TOKENS, pages_for, pages_for_window
from tokenspool.workers.engine.sampling import logprobs
from tokenspool.workers.engine.scheduler import MAX_SCORED_ROWS

# How far into a sequence the measured step lies. A whole context could take a CPU minutes.
PROBE_CONTEXT = {"cpu": 512, "cuda": 8192}


# What the largest step adds on each device, by the slots, step and context that it had.
StepPeaks = dict[tuple[int, int, int], list[int]]


@dataclass(frozen=True)
class MemorySplit:
    """How one device's bytes divide."""

    device: torch.device
    total: int
    budget: int
    crowded: bool  # other processes have left less than the fraction
    weights: int
    overhead: int
    step_peak: int
    kv: KvCost
    images: int = 0

    @property
    def left(self) -> int:
        """The bytes that remain for the KV pool."""
        return max(0, self.budget - self.weights - self.overhead - self.step_peak - self.images)

    def describe(self, kv_tokens: int, window_tokens: int) -> str:
        why = ", all that other processes leave" if self.crowded else ""
        images = f" + images {in_units(self.images)}" if self.images else ""
        return (
            f"weights {in_units(self.weights)} + process {in_units(self.overhead)}"
            f" + largest step {in_units(self.step_peak)}{images}"
            f" + KV pool {in_units(self.kv.bytes(kv_tokens, window_tokens))} on {self.device},"
            f" with a budget of {in_units(self.budget)} of {in_units(self.total)}{why}"
        )


@dataclass(frozen=True)
class Sizing:
    kv_tokens: int
    window_tokens: int  # the pool of layers with a window
    concurrency: int
    step_tokens: int
    context_length: int
    splits: tuple[MemorySplit, ...]

    @property
    def kv_bytes(self) -> int:
        return sum(split.kv.bytes(self.kv_tokens, self.window_tokens) for split in self.splits)

    def retreat(self, window: int, min_context: int) -> "Sizing | None":
        """Give up a tenth of the pool, after it did not fit. Return None if too little is left."""

        def lessen(tokens: int, least_pages: int) -> int:
            return min(tokens, max(tokens * 9 // 10 // PAGE_TOKENS, least_pages) * PAGE_TOKENS)

        tokens = lessen(self.kv_tokens, pages_for(max(min_context, budget.MIN_KV_TOKENS)))
        windowed = lessen(self.window_tokens, pages_for_window(window)) if window else tokens
        smaller = replace(
            self,
            kv_tokens=tokens,
            window_tokens=min(tokens, windowed),
            context_length=min(self.context_length, tokens),
        )
        return smaller if smaller.kv_bytes < self.kv_bytes else None

    def describe(self) -> str:
        fewer = self.window_tokens < self.kv_tokens
        windowed = f" ({self.window_tokens:,} in windowed layers)" if fewer else ""
        return (
            f"{self.concurrency} slots, {self.kv_tokens:,} KV tokens{windowed},"
            f" {self.step_tokens} tokens a step, context {self.context_length:,}: "
        ) + "; ".join(split.describe(self.kv_tokens, self.window_tokens) for split in self.splits)


def size_engine(
    loaded: LoadedModel,
    *,
    memory_fraction: float,
    kv_tokens: int | None,
    concurrency: int | None,
    step_tokens: int | None,
    min_context: int = 0,
    known_peaks: StepPeaks | None = None,
) -> Sizing:
    """Derive the sizes that are None from the memory that is left, and see that the others fit.

    Windowed layers get less, down to one job's worth, where that makes room for `min_context`.
    It measures no step that is in `known_peaks`, and adds those that it does.
    It replaces the model's KV pool, so call it before making the Engine.
    """
    kernels = loaded.model.kernels
    on_gpu = kernels.device.type == "cuda"
    context = min(loaded.context_length, kv_tokens or loaded.context_length)
    # The slots follow from the pool and the pool from the peak, so that is measured for the most.
    slots = concurrency or budget.max_slots(on_gpu)
    if kv_tokens and not concurrency:
        slots = budget.slots_for(kv_tokens, context, on_gpu)
    step_tokens = step_tokens or budget.default_step_tokens(loaded.parameters, slots, on_gpu)
    most_rows = step_tokens + loaded.mutual_rows
    splits = _measure(loaded, memory_fraction, slots, most_rows, context, known_peaks)
    pools = _Pools(splits, loaded.kv.within(context), slots, most_rows, context)

    room, needed = pools.room(lambda _: 1), kv_tokens or min(context, budget.MIN_KV_TOKENS)
    if needed > room:
        least = pools.kv.window_tokens(needed, 1, most_rows)
        tightest = min(splits, key=lambda split: split.left - split.kv.bytes(needed, least))
        raise StartError(
            f"A KV pool of {needed:,} tokens does not fit: it takes"
            f" {tightest.describe(needed, least)}."
            f" There is room for {room:,} tokens. {_advice(loaded, room)}"
        )

    def jobs(tokens: int) -> int:
        usual = budget.usual_windowed_jobs(tokens, pools.kv.window, context)
        return concurrency or min(slots, usual)

    takes_all = on_gpu and not kv_tokens
    if not kv_tokens:
        # Where every layer has a window, a longer context costs nothing.
        least = min(room, max(needed, min_context if pools.kv.full else context))
        kv_tokens = max(pools.room(jobs), least)
        if not on_gpu:
            useful = budget.useful_cpu_tokens(slots, context, loaded.kv.per_token, room)
            kv_tokens = min(kv_tokens, useful)
    window_tokens = pools.window_room(kv_tokens)
    if not takes_all:
        window_tokens = min(window_tokens, pools.kv.window_tokens(kv_tokens, slots, most_rows))
    context = min(context, kv_tokens)
    slots = budget.slots_for(kv_tokens, context, on_gpu)
    if window_tokens < kv_tokens:
        slots = min(slots, budget.slots_for_windows(window_tokens, pools.kv.window))
    slots = concurrency or slots
    return Sizing(kv_tokens, window_tokens, slots, step_tokens, context, tuple(splits))


@dataclass(frozen=True)
class _Pools:
    """Which sizes of the two pools fit on every device."""

    splits: list[MemorySplit]
    kv: KvCost  # of the whole model
    slots: int
    step_tokens: int
    context: int

    def room(self, jobs: Callable[[int], int]) -> int:
        """Return the most KV tokens that fit, with windows for `jobs` of that many tokens."""

        def fits(tokens: int) -> bool:
            return self._fit(tokens, self.kv.window_tokens(tokens, jobs(tokens), self.step_tokens))

        limit = sum(split.left for split in self.splits) // (self.kv.full or self.kv.per_token)
        return budget.largest(fits, max(limit, self.slots * self.context), PAGE_TOKENS)

    def window_room(self, kv_tokens: int) -> int:
        """Return the most tokens that windowed layers can have beside that many in the others."""
        if self._fit(kv_tokens, kv_tokens):
            return kv_tokens
        return budget.largest(partial(self._fit, kv_tokens), kv_tokens, PAGE_TOKENS)

    def _fit(self, kv_tokens: int, window_tokens: int) -> bool:
        return all(each.kv.bytes(kv_tokens, window_tokens) <= each.left for each in self.splits)


def _measure(
    loaded: LoadedModel,
    fraction: float,
    slots: int,
    step_tokens: int,
    context: int,
    known: StepPeaks | None,
) -> list[MemorySplit]:
    meters = [devices.meter_for(share.device) for share in loaded.shards]
    sizes = (slots, step_tokens, context)
    if known and sizes in known:
        before, peaks = [meter.held() for meter in meters], known[sizes]
    else:
        before, peaks = _step_peaks(loaded, meters, *sizes)
        if known is not None:
            known[sizes] = peaks
    splits: list[MemorySplit] = []
    for shard, meter, held, peak in zip(loaded.shards, meters, before, peaks, strict=True):
        allowed, left = int(fraction * meter.total()), meter.held() + meter.free()
        splits.append(
            MemorySplit(
                device=shard.device,
                total=meter.total(),
                budget=min(allowed, left),
                crowded=left < allowed,
                weights=shard.weights_bytes,
                overhead=max(0, held - shard.weights_bytes),
                step_peak=peak + _gather_bytes(loaded, context),
                kv=shard.kv,
                images=0 if splits else loaded.image_bytes,
            )
        )
    return splits


def _step_peaks(
    loaded: LoadedModel, meters: list[devices.Meter], slots: int, step_tokens: int, context: int
) -> tuple[list[int], list[int]]:
    """Return what is held of each device before the largest step, and what that step adds."""
    chunks = _largest_step(loaded, slots, step_tokens, context)
    try:
        _drop_pools(loaded)
        before = [meter.held() for meter in meters]
        peaks = devices.peaks(meters, lambda: _run(loaded, chunks))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise StartError(
            f"A step of {step_tokens:,} tokens for {slots} slots does not fit beside"
            f" {in_units(loaded.weights_bytes)} of weights. {_advice(loaded, 0)}"
        ) from error
    _drop_pools(loaded)
    pools = [len(chunks) * PAGE_TOKENS * shard.kv.per_token for shard in loaded.shards]
    return before, [max(0, a - b - c) for a, b, c in zip(peaks, before, pools, strict=True)]


def _drop_pools(loaded: LoadedModel) -> None:
    for model in filter(None, (loaded.model, loaded.draft)):
        model.allocate(1)
    devices.return_freed_memory()


def _largest_step(loaded: LoadedModel, slots: int, step_tokens: int, context: int) -> list[Chunk]:
    """Build the costliest step: every slot samples, and a scored prompt fills the rest.

    Each sequence has one page over and over. What it computes is nonsense, at the true cost.
    """
    context = min(context, max(step_tokens, PROBE_CONTEXT[loaded.model.kernels.device.type]))
    sizes = [1] * (min(slots, step_tokens) - 1)
    while left := step_tokens - sum(sizes):
        sizes.append(min(left, context))
    chunks = [
        Chunk([0] * size, context - size, [page] * pages_for(context), True)
        for page, size in enumerate(sizes)
    ]
    chunks[-1] = chunks[-1]._replace(scored=range(chunks[-1].position, context)[:MAX_SCORED_ROWS])
    return chunks


@torch.inference_mode()
def _run(loaded: LoadedModel, chunks: list[Chunk]) -> None:
    model = loaded.model
    # A draft model's CUDA graphs keep their own memory, beside whatever the step takes.
    if loaded.draft:
        loaded.draft.allocate(len(chunks))
        loaded.draft.forward(StepBatch(chunks))
    model.allocate(len(chunks))
    logits = model.forward(StepBatch(chunks)).nan_to_num_(0, 0, 0)
    # Sampling works on a copy where a job also wants the model's own probabilities.
    adjusted = logits[: len(chunks)].clone()
    model.kernels.sample(adjusted, [SamplingParams(1.0, 0.9)] * len(chunks))
    logprobs.score(logits, [0] * len(logits), [1] * len(logits))


def _gather_bytes(loaded: LoadedModel, context: int) -> int:
    """Allow for plain attention's copy of a layer's KV, at contexts beyond the measured one."""
    if type(loaded.model.kernels) is not PlainKernels:
        return 0
    return max(context, MAX_GATHER_TOKENS) * loaded.kv.per_token // len(loaded.model.kv_shapes)


def _advice(loaded: LoadedModel, room: int) -> str:
    kernels = loaded.model.kernels
    ways = [f"--kv-tokens {room}"] if room else []
    ways += ["a higher --memory-fraction", "a lower --concurrency or --step-tokens"]
    if kernels.dtype == torch.float32:
        ways.append("--dtype bfloat16")
    if kernels.device.type == "cuda":
        ways.append("more GPUs (--device 0+1)")
    return f"Try {', '.join(ways)}, or a smaller model."
