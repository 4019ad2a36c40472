"""Reading a GGUF file's tensors, with none of the file left in memory."""

import math
import mmap
import os
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy
import torch
from torch import Tensor

from tokenspool.workers.checkpoints.gguf.header import Header, damaged
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError
from tokenspool.workers.engine.loading.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, TYPE_NAMES
from tokenspool.workers.engine.quantization.weight import QuantizedRows, QuantizedWeight


class OpenFile:
    """A file that stays open while its tensors are in use, whatever happens to its name."""

    def __init__(self, path: Path):
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]  # as torch has it
    file: OpenFile
    offset: int
    # The size of a head, where the file has each head's two halves in alternate rows.
    interleaved: int = 0

    @property
    def is_quantized(self) -> bool:
        return self.type in BLOCK_TYPES

    @property
    def nbytes(self) -> int:
        if blocks := BLOCK_TYPES.get(self.type):
            return math.prod(self.shape) // blocks.format.block * blocks.size
        return math.prod(self.shape) * FLOAT_TYPES[self.type].itemsize

    def part(self, start: int, stop: int) -> "StoredTensor":
        """Return the tensor of the rows from `start` up to `stop`."""
        offset = self.offset + start * self.nbytes // self.shape[0]
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def floats(self) -> Tensor:
        """Return the values in their stored type, as a map of the file that goes when they do."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(
            self.file.descriptor,
            lead + self.nbytes,
            access=mmap.ACCESS_COPY,
            offset=self.offset - lead,
        )
        values = torch.frombuffer(mapped, dtype=FLOAT_TYPES[self.type], offset=lead)
        values = values.view(self.shape)
        return values[self._stored_rows(0, len(values))] if self.interleaved else values

    def quantized(self) -> QuantizedWeight:
        outputs, inputs = self.shape
        return QuantizedWeight(BLOCK_TYPES[self.type].format, outputs, inputs, self._read)

    def _read(self, start: int, stop: int) -> QuantizedRows:
        head = self.interleaved or 1
        first, last = start // head * head, -(-stop // head) * head
        part = self.part(first, last)
        content = os.pread(self.file.descriptor, part.nbytes, part.offset)
        if len(content) < part.nbytes:
            raise damaged(self.file.path, f"it ends within {self.name}")
        stored = numpy.frombuffer(content, numpy.uint8).reshape(last - first, -1)
        if self.interleaved:
            stored = stored[self._stored_rows(start, stop).numpy() - first]
        rows = BLOCK_TYPES[self.type].unpack(stored)
        if not all(each is None or each.isfinite().all() for each in (rows.scales, rows.offsets)):
            raise damaged(self.file.path, f"{self.name} has scales that are no numbers")
        return rows

    def _stored_rows(self, start: int, stop: int) -> Tensor:
        rows, half = torch.arange(start, stop), self.interleaved // 2
        within = rows % self.interleaved
        return rows - within + within % half * 2 + within // half


def open_tensors(path: Path, header: Header) -> dict[str, StoredTensor]:
    """Open one file's tensors, and refuse any that is of another type or is not all there."""
    file, size, tensors = OpenFile(path), path.stat().st_size, {}
    for name, (shape, number, offset) in header.tensors.items():
        kind = TYPE_NAMES.get(number, f"the unknown type {number}")
        if kind not in BLOCK_TYPES and kind not in FLOAT_TYPES:
            known = ", ".join([*FLOAT_TYPES, *BLOCK_TYPES])
            raise NeedsOtherEngineError(f"its {name} is in {kind}, and not in one of {known}")
        blocks = BLOCK_TYPES.get(kind)
        if not shape or not all(shape) or (blocks and shape[-1] % blocks.format.block):
            raise damaged(path, f"its {name} has the shape {list(shape)} in {kind}")
        tensors[name] = tensor = StoredTensor(name, kind, shape, file, offset)
        if offset + tensor.nbytes > size:
            raise damaged(path, f"it ends within {name}")
    return tensors
