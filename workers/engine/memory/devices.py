"""What this process holds of a device's memory, and what is left of it."""

import gc
import re
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from tokenspool.workers.engine.memory.budget import CUDA_CONTEXT_BYTES, CUDA_MARGIN_BYTES
from tokenspool.workers.engine.memory.host import HostMeter, trim_heap

# What torch's CPU allocator, the driver, Triton and cuBLAS say, each in a bare RuntimeError.
OUT_OF_MEMORY = re.compile(
    "can't allocate memory|out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    "|CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate"
)


class Meter(Protocol):
    def total(self) -> int: ...

    def free(self) -> int:
        """Return the bytes that no process holds, less any that must stay free."""

    def held(self) -> int:
        """Return the bytes that this process holds, whatever others on the device do."""

    def peak(self, work: Callable[[], object]) -> int:
        """Run `work`, and return the most bytes that this process held meanwhile."""


class CudaMeter:
    def __init__(self, device: torch.device):
        self._device = device

    def total(self) -> int:
        return torch.cuda.mem_get_info(self._device)[1]

    def free(self) -> int:
        return max(0, torch.cuda.mem_get_info(self._device)[0] - CUDA_MARGIN_BYTES)

    def held(self) -> int:
        return torch.cuda.memory_reserved(self._device) + CUDA_CONTEXT_BYTES

    def peak(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        return torch.cuda.max_memory_reserved(self._device) + CUDA_CONTEXT_BYTES


def meter_for(device: torch.device) -> Meter:
    return CudaMeter(device) if device.type == "cuda" else HostMeter()


def peaks(meters: Sequence[Meter], work: Callable[[], object]) -> list[int]:
    """Run `work` once, and return each meter's peak."""
    if not meters:
        work()
        return []
    rest: list[int] = []
    return [meters[0].peak(lambda: rest.extend(peaks(meters[1:], work))), *rest]


def is_out_of_memory(error: Exception) -> bool:
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or bool(OUT_OF_MEMORY.search(str(error)))


def return_freed_memory() -> None:
    gc.collect()
    return_free_blocks()


def return_free_blocks() -> None:
    """Give the system what the allocators keep for reuse."""
    trim_heap()
    torch.cuda.empty_cache()
