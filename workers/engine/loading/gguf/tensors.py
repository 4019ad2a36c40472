"""Reading a GGUF file's tensors, with none of the file left in memory."""

import math
import mmap
import os
import re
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

STACK = re.compile(r"(blk\.\d+)\.ffn_(gate|up|gate_up|down)_exps\.(weight|bias)")
MAX_EXPERTS = 1024


class OpenFile:
    """A file that stays open while its tensors are in use, whatever happens to its name."""

    def __init__(self, path: Path):
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._maps: weakref.WeakValueDictionary[range, mmap.mmap] = weakref.WeakValueDictionary()

    def map(self, span: range) -> mmap.mmap:
        """Map some bytes, or return their map if it is still in use: each takes a descriptor."""
        if (mapped := self._maps.get(span)) is None:
            mapped = self._maps[span] = mmap.mmap(
                self.descriptor, len(span), access=mmap.ACCESS_COPY, offset=span.start
            )
        return mapped


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]  # as torch has it
    file: OpenFile
    offset: int
    # The size of a head, where the file has each head's two halves in alternate rows.
    interleaved: int = 0
    stack: "StoredTensor | None" = None  # of all the experts, if this is one's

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

    def unstacked(self) -> list["StoredTensor"]:
        """Return each expert's tensor from a stack of them."""
        parts = (self.part(number, number + 1) for number in range(self.shape[0]))
        return [replace(part, shape=self.shape[1:], stack=self) for part in parts]

    def floats(self) -> Tensor:
        """Return the values in their stored type, as a map of the file that goes when they do."""
        whole = self.stack or self
        start = whole.offset - whole.offset % mmap.ALLOCATIONGRANULARITY
        values = torch.frombuffer(
            self.file.map(range(start, whole.offset + whole.nbytes)),
            dtype=FLOAT_TYPES[self.type],
            count=math.prod(self.shape),
            offset=self.offset - start,
        ).view(self.shape)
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


def unstack_experts(tensors: dict[str, StoredTensor]) -> None:
    """Give each expert tensors of its own, named as in the first files of Mixtral."""
    for name, stack in list(tensors.items()):
        if not (found := STACK.fullmatch(name)) or len(stack.shape) < 2:
            continue
        if stack.shape[0] > MAX_EXPERTS:
            raise NeedsOtherEngineError(f"its {name} has over {MAX_EXPERTS:,} experts")
        layer, matrices, part = found[1], found[2].split("_"), found[3]
        for number, expert in enumerate(tensors.pop(name).unstacked()):
            size = expert.shape[0] // len(matrices)
            for place, matrix in enumerate(matrices):
                own = expert.part(place * size, (place + 1) * size)
                tensors[f"{layer}.ffn_{matrix}.{number}.{part}"] = own
