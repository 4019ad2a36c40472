"""GGUF's types of tensors, and unpacking their blocks into our one layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenspool.workers.engine.quantization import mxfp4
from tokenspool.workers.engine.quantization.weight import Format, Offset, QuantizedRows

Array = NDArray[Any]
Parts = dict[str, Array]

# By their number in a file.
TYPE_NAMES = {
    **{0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1"},
    **{10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS"},
    **{17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S"},
    **{23: "IQ4_XS", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4"},
}
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class BlockType(NamedTuple):
    format: Format
    layout: dict[str, int]  # the bytes of each part of a block, in order
    codes: Callable[[Parts], Array]

    @property
    def size(self) -> int:
        return sum(self.layout.values())

    def unpack(self, stored: Array) -> QuantizedRows:
        """Unpack uint8 [rows, a row's bytes]."""
        # As one opaque item, a part is copied whole, which is several times as fast.
        blocks = stored.view([(name, f"V{size}") for name, size in self.layout.items()])
        parts: Parts = {name: blocks[name].copy().view(numpy.uint8) for name in self.layout}
        if (exponents := parts.get("exponent")) is not None:
            nibbles = self.codes(parts).reshape(len(stored), -1)
            return mxfp4.mxfp4_rows(torch.from_numpy(nibbles), torch.from_numpy(exponents))
        scales, offsets = parts["scale"], parts.get("offset")
        scale_multipliers, offset_multipliers = parts.get("multipliers"), None
        if offsets is not None and scale_multipliers is not None:
            scale_multipliers, offset_multipliers = _six_bit_pairs(scale_multipliers)
        elif offsets is not None:
            offsets = -offsets.view(numpy.float16)  # Q4_1 and Q5_1 add theirs.

        def typed(part: Array | None, dtype: type) -> Tensor | None:
            if part is None:
                return None
            return torch.from_numpy(part.view(dtype).reshape(len(stored), -1))

        return QuantizedRows(
            self.format,
            torch.from_numpy(self.codes(parts).reshape(len(stored), -1)),
            torch.from_numpy(scales.view(numpy.float16)),
            typed(offsets, numpy.float16),
            typed(scale_multipliers, numpy.int8),
            typed(offset_multipliers, numpy.int8),
        )


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Give each field of `bits` a byte: first the lowest fields of `run` bytes, then the next."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    runs = numpy.stack([field.view(f"V{run}") for field in fields], axis=-1)
    return runs.view(numpy.uint8).ravel()


def _joined(nibbles: Array, high_bits: Array) -> Array:
    codes: Array = nibbles | high_bits << 4
    return codes


def _six_bit_pairs(packed: Array) -> tuple[Array, Array]:
    """Unpack a K block's eight scales and eight minimums from their twelve bytes.

    The first four of each have a byte, whose spare bits top up the nibbles of the last four.
    """
    scales, minimums, nibbles = packed.view("<u4").reshape(-1, 3).T

    def eight(first: Array, last: Array) -> Array:
        halves = [first & 0x3F3F3F3F, last & 0x0F0F0F0F | first >> 2 & 0x30303030]
        return numpy.stack(halves, axis=1)

    return eight(scales, nibbles), eight(minimums, nibbles >> 4)


def _q8(parts: Parts) -> Array:
    return parts["low"] ^ 0x80


def _q4(parts: Parts) -> Array:
    return _spread(parts["low"], 4, 16)


def _q5(parts: Parts) -> Array:
    return _joined(_q4(parts), numpy.unpackbits(parts["high"], bitorder="little"))


def _q4_k(parts: Parts) -> Array:
    return _spread(parts["low"], 4, 32)


def _q5_k(parts: Parts) -> Array:
    return _joined(_q4_k(parts), _spread(parts["high"], 1, 32))


def _q6_k(parts: Parts) -> Array:
    return _joined(_spread(parts["low"], 4, 64), _spread(parts["high"], 2, 32))


ONE, TWO = {"scale": 2}, {"scale": 2, "offset": 2}
BLOCK_TYPES = {
    "Q8_0": BlockType(Format(8, 32), ONE | {"low": 32}, _q8),
    "Q4_0": BlockType(Format(4, 32), ONE | {"low": 16}, _q4),
    "Q4_1": BlockType(Format(4, 32, Offset.MINIMUM), TWO | {"low": 16}, _q4),
    "Q5_0": BlockType(Format(5, 32), ONE | {"high": 4, "low": 16}, _q5),
    "Q5_1": BlockType(Format(5, 32, Offset.MINIMUM), TWO | {"high": 4, "low": 16}, _q5),
    "Q4_K": BlockType(
        Format(4, 256, Offset.MINIMUM, 32), TWO | {"multipliers": 12, "low": 128}, _q4_k
    ),
    "Q5_K": BlockType(
        Format(5, 256, Offset.MINIMUM, 32), TWO | {"multipliers": 12, "high": 32, "low": 128}, _q5_k
    ),
    "Q6_K": BlockType(
        Format(6, 256, Offset.CENTRE, 16), {"low": 128, "high": 64, "multipliers": 16} | ONE, _q6_k
    ),
    "MXFP4": BlockType(mxfp4.FORMAT, {"exponent": 1, "low": 16}, _q4),
}
