"""The arithmetic of sizing an engine, shared by a starting worker and `tokenspool plan`."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from tokenspool.workers.engine.pages import PAGE_TOKENS, pages_for, pages_for_window

MIB, GIB = 2**20, 2**30
DEFAULT_MEMORY_FRACTION = 0.9

MAX_CPU_SLOTS, MAX_GPU_SLOTS = 16, 256
# Jobs seldom fill their context, and preemption covers the times when many do.
KV_TOKENS_PER_SLOT = 1024
# Unless the slots are given, memory is divided between the two pools for jobs this long.
WINDOWS_PER_JOB = 4
# A pool below this could serve next to nothing, so it is refused unless it is asked for.
MIN_KV_TOKENS = 256
USEFUL_CPU_POOL_BYTES = 2 * GIB
# The CUDA context, loaded kernels and graph objects, which torch's allocator does not see. It is
# an allowance: the driver reports only the whole device, which a second worker may be filling.
CUDA_CONTEXT_BYTES = 768 * MIB
# Left free on a GPU whatever the fraction: cuBLAS and new kernels load late, and others grow.
CUDA_MARGIN_BYTES = 512 * MIB


@dataclass(frozen=True)
class KvCost:
    """The bytes of KV that a token takes, in layers that keep all and in those with a window."""

    full: int
    windowed: int = 0
    window: int = 0  # the model's widest

    def __add__(self, other: "KvCost") -> "KvCost":
        window = max(self.window, other.window)
        return KvCost(self.full + other.full, self.windowed + other.windowed, window)

    @property
    def per_token(self) -> int:
        return self.full + self.windowed

    def with_draft(self, draft: "KvCost") -> "KvCost":
        """Add a draft model's KV, all of which is kept in the pool of the full layers."""
        return self + KvCost(draft.per_token)

    def within(self, context: int) -> "KvCost":
        """Count windowed layers as full ones if no job outgrows the window."""
        return self if self.window < context else KvCost(self.per_token)

    def window_tokens(self, kv_tokens: int, jobs: int, step_tokens: int) -> int:
        """Size the windowed layers' pool: a window for each job, and one step's new tokens."""
        pages = jobs * pages_for_window(self.window) + pages_for(step_tokens)
        return min(kv_tokens, pages * PAGE_TOKENS) if self.window else kv_tokens

    def bytes(self, kv_tokens: int, window_tokens: int) -> int:
        return kv_tokens * self.full + window_tokens * self.windowed


def largest(fits: Callable[[int], bool], limit: int, step: int = 1) -> int:
    """Find the largest multiple of `step` up to `limit` that fits, or 0."""
    sizes = range(step, limit + 1, step)
    return step * bisect.bisect_left(sizes, True, key=lambda size: not fits(size))


def max_slots(on_gpu: bool) -> int:
    return MAX_GPU_SLOTS if on_gpu else MAX_CPU_SLOTS


def slots_for(kv_tokens: int, context: int, on_gpu: bool) -> int:
    return max(1, min(max_slots(on_gpu), kv_tokens // min(context, KV_TOKENS_PER_SLOT)))


def slots_for_windows(window_tokens: int, window: int) -> int:
    """Count the jobs of a usual length that the windowed layers' pool holds."""
    return max(1, window_tokens // min(pages_for_window(window) * PAGE_TOKENS, KV_TOKENS_PER_SLOT))


def usual_windowed_jobs(kv_tokens: int, window: int, context: int) -> int:
    return -(-kv_tokens // min(context, max(WINDOWS_PER_JOB * window, KV_TOKENS_PER_SLOT)))


def default_step_tokens(parameters: int, slots: int, on_gpu: bool) -> int:
    """Choose a step's token budget: enough to keep the device busy, too few to stall streams.

    `parameters` are those that a token goes through, which in a mixture are far from all.
    """
    tokens = 2048 if on_gpu else 64 if parameters > 1.5e9 else 256
    return max(tokens, slots + 16)


def useful_cpu_tokens(slots: int, context: int, kv_bytes_per_token: int, room: int) -> int:
    """Cap a CPU's pool at what the slots can use, since its memory is the whole machine's.

    Where a token's KV is large, up to half of the `room` in tokens keeps all the slots open.
    """
    for_slots = min(slots * KV_TOKENS_PER_SLOT, room // 2)
    usual = USEFUL_CPU_POOL_BYTES // kv_bytes_per_token
    return min(slots * context, max(usual, context, for_slots))


def in_units(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if abs(size) >= GIB else f"{size / MIB:.0f} MiB"
