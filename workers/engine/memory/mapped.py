"""Keeping a mapped file out of the process's memory once it has been read."""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

MAPS = Path("/proc/self/maps")


def page_releaser(*tensors: Tensor) -> Callable[[], None]:
    """Return a function that drops the pages of those tensors that are unchanged maps of a file.

    The next read fetches them again from the system's cache. Any other tensor is left alone.
    """
    on_host = [each for each in tensors if each.device.type == "cpu" and each.numel()]
    files = _mapped_files() if on_host else []
    mapped = [each for each in on_host if _is_within(_addresses(each), files)]

    def release() -> None:
        for span in map(_addresses, mapped):
            start = span.start - span.start % mmap.PAGESIZE
            _madvise()(start, span.stop - start, mmap.MADV_DONTNEED)

    return release


def _addresses(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _is_within(span: range, files: list[range]) -> bool:
    return any(span.start in file and span.stop <= file.stop for file in files)


def _mapped_files() -> list[range]:
    """List the private and writable maps of files, as a checkpoint's are."""
    lines = MAPS.read_bytes().splitlines() if MAPS.exists() else []
    fields = [line.split() for line in lines if b" rw-p " in line]
    ends = [each[0].split(b"-") for each in fields if int(each[4])]
    return [range(int(start, 16), int(stop, 16)) for start, stop in ends]


@cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise
