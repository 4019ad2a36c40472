"""The one layout of quantized weights: small integers in blocks, with a scale and an offset each.

GGUF's types, AWQ's and GPTQ's all go into it without loss.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

# The inputs that the kernels take at a time. A row's length and a block are multiples of it.
GROUP = 32
# Rows are read in runs of about this many weights, so that no matrix is ever whole in floats.
WEIGHTS_PER_READ = 2**20
ROWS_MULTIPLE = 16


class Offset(IntEnum):
    """What is taken from a code, before or after its scale."""

    CENTRE = 0  # scale * (code - 2 ** (bits - 1))
    ZERO_POINT = 1  # scale * (code - offset)
    MINIMUM = 2  # scale * code - offset


@dataclass(frozen=True)
class Format:
    """How a matrix is quantized.

    `block` inputs share a scale and an offset. With a `sub_block`, so many inputs have an integer
    that multiplies the scale. Those of 32 have another for their MINIMUM; those of 16 are Q6_K's.
    """

    bits: int  # 4, 5, 6 or 8
    block: int
    offset: Offset = Offset.CENTRE
    sub_block: int = 0

    def __post_init__(self) -> None:
        sub_blocks = {
            0: True,
            16: (self.bits, self.offset) == (6, Offset.CENTRE),
            32: self.offset == Offset.MINIMUM,
        }
        known = self.bits in (4, 5, 6, 8) and sub_blocks.get(self.sub_block)
        if not known or self.block <= 0 or self.block % GROUP:
            raise ValueError(f"the kernels have no {self}")

    def block_bytes(self) -> int:
        """Return the memory that one row's block takes in the native kernels."""
        halves = 1 if self.offset == Offset.CENTRE else 2
        multipliers = self.block // self.sub_block if self.sub_block else 0
        multipliers *= 2 if self.offset == Offset.MINIMUM else 1
        return self.block * self.bits // 8 + 2 * halves + multipliers


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows of a matrix, unpacked to a byte a weight."""

    format: Format
    codes: Tensor  # uint8 [rows, inputs], below 2 ** bits
    scales: Tensor  # float16 [rows, blocks]
    offsets: Tensor | None = None  # float16 [rows, blocks], unless they are CENTRE
    scale_multipliers: Tensor | None = None  # int8 [rows, sub-blocks]
    offset_multipliers: Tensor | None = None  # int8 [rows, sub-blocks], with a MINIMUM

    def arrays(self) -> tuple[Tensor | None, ...]:
        return (
            self.codes,
            self.scales,
            self.offsets,
            self.scale_multipliers,
            self.offset_multipliers,
        )

    def check(self, form: Format, rows: int, inputs: int) -> None:
        """Raise ValueError unless the arrays are those of such rows. C reads them unchecked."""
        blocks = (torch.float16, (rows, inputs // form.block))
        multipliers = (torch.int8, (rows, inputs // form.sub_block)) if form.sub_block else None
        wanted = [
            (torch.uint8, (rows, inputs)),
            blocks,
            None if form.offset == Offset.CENTRE else blocks,
            multipliers,
            multipliers if form.offset == Offset.MINIMUM else None,
        ]
        found = [None if each is None else (each.dtype, each.shape) for each in self.arrays()]
        if found != wanted or form != self.format or inputs % form.block:
            raise ValueError(f"{rows} rows of {inputs} in {form} cannot be {found}")

    def dense(self) -> Tensor:
        """Return the weights in float32, which holds them exactly but for a MINIMUM's last bit."""
        form, shape = self.format, (*self.scales.shape, -1, 1)
        scales = self.scales.float().view(shape)
        if self.scale_multipliers is not None:
            scales = scales * self.scale_multipliers.reshape(shape)
        weights = self.codes.float().view(*scales.shape[:3], -1)
        if self.offsets is None:
            return weights.sub_(2 ** (form.bits - 1)).mul_(scales).flatten(1)
        offsets = self.offsets.float().view(shape)
        if form.offset == Offset.ZERO_POINT:
            return weights.sub_(offsets).mul_(scales).flatten(1)
        if self.offset_multipliers is not None:
            offsets = offsets * self.offset_multipliers.reshape(shape)
        return weights.mul_(scales).sub_(offsets).flatten(1)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix that stays where it is stored, and is read a few rows at a time."""

    format: Format
    outputs: int
    inputs: int
    read: Callable[[int, int], QuantizedRows]  # the rows from a first up to a last, without it
    # Which input each column multiplies, where GPTQ has sorted them into their blocks.
    order: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.outputs * self.inputs // self.format.block * self.format.block_bytes()

    def part(self, start: int, stop: int) -> "QuantizedWeight":
        """Return the matrix of the rows from `start` up to `stop`."""

        def read(first: int, last: int) -> QuantizedRows:
            return self.read(start + first, start + last)

        return replace(self, outputs=stop - start, read=read)

    def runs(self) -> Iterator[tuple[int, QuantizedRows]]:
        """Yield all the rows in short runs, each with the number of its first."""
        count = rows_per_read(self.inputs)
        for start in range(0, self.outputs, count):
            stop = min(start + count, self.outputs)
            rows = self.read(start, stop)
            rows.check(self.format, stop - start, self.inputs)
            yield start, rows

    def multiply(self, x: Tensor) -> Tensor:
        """Return x times the transposed matrix, computed in float32."""
        inputs = (x if self.order is None else x[..., self.order]).float()
        out = x.new_empty(*x.shape[:-1], self.outputs)
        for start, rows in self.runs():
            out[..., start : start + len(rows.codes)] = inputs @ rows.dense().T
        return out

    def floats(self, start: int, stop: int) -> Tensor:
        """Return the rows from `start` up to `stop` in float32, with their inputs in order."""
        found = self.read(start, stop).dense()
        return found if self.order is None else found[:, self.order.argsort()]

    def rows(self, indices: Tensor) -> Tensor:
        """Look up rows in float32, as an embedding does."""
        found = torch.cat([self.floats(row, row + 1) for row in indices.flatten().tolist()])
        return found.view(*indices.shape, self.inputs)


def rows_per_read(inputs: int) -> int:
    return max(1, WEIGHTS_PER_READ // inputs // ROWS_MULTIPLE) * ROWS_MULTIPLE
