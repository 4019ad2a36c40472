"""The matrices of AWQ, GPTQ and compressed-tensors, whose codes are packed into int32 words.

All three mean scale * (code - zero point), with a scale and a zero point for each group of inputs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.quantization.weight import (
    GROUP,
    Format,
    Offset,
    QuantizedRows,
    QuantizedWeight,
)

# Which nibble of one of AWQ's words each of its eight outputs has.
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
WIDTHS = (4, 8)


class Packing(Enum):
    AWQ = "AWQ"
    GPTQ = "GPTQ"  # which stores each zero point less one
    GPTQ_V2 = "GPTQ v2"
    COMPRESSED = "compressed-tensors"

    @property
    def codes_name(self) -> str:
        return "weight_packed" if self == Packing.COMPRESSED else "qweight"


@dataclass(frozen=True)
class _Stored:
    """A matrix's parts. Each function reads the rows from a first up to a last, outputs first."""

    bits: int
    codes: Callable[[int, int], Tensor]
    scales: Tensor  # [outputs, groups]
    zero_points: Callable[[int, int], Tensor] | None
    groups: Tensor | None  # of each input, where they are not simply in order


def packed_weight(
    packing: Packing, tensors: Mapping[str, Tensor], outputs: int, inputs: int, group_size: int
) -> QuantizedWeight:
    """Read a module's tensors as a matrix. A refusal's message is a clause to follow its name.

    The shapes tell its bits and its group size, which may differ from module to module. Only where
    the last group is short does it take `group_size` to say how long the others are.
    """
    read = {Packing.AWQ: _awq, Packing.COMPRESSED: _compressed}.get(packing, _gptq)
    stored = read(packing, tensors, outputs, inputs)
    count, groups = stored.scales.shape[1], stored.groups
    if groups is None:
        fits = group_size > 0 and math.ceil(inputs / group_size) == count
        groups = torch.arange(inputs) // (group_size if fits else math.ceil(inputs / count))
    if groups.min() < 0 or groups.max() >= count:
        raise UnsupportedModelError(f"puts an input into a group beyond its {count}")
    in_order, order = groups.long().sort(stable=True)
    block = math.gcd(*in_order.bincount().tolist())
    if block % GROUP:
        raise NeedsOtherEngineError(f"has groups of inputs that are no multiple of {GROUP}")
    of_block = in_order[::block].clone()
    is_sorted = torch.equal(in_order, groups.long())
    form = Format(stored.bits, block, Offset.ZERO_POINT if stored.zero_points else Offset.CENTRE)

    def rows(start: int, stop: int) -> QuantizedRows:
        codes, scales = stored.codes(start, stop), stored.scales[start:stop, of_block].half()
        if not scales.isfinite().all():
            raise UnsupportedModelError("has scales that are no numbers")
        zeros = stored.zero_points(start, stop)[:, of_block].half() if stored.zero_points else None
        return QuantizedRows(
            form,
            (codes if is_sorted else codes.index_select(1, order)).contiguous(),
            scales.contiguous(),
            None if zeros is None else zeros.contiguous(),
        )

    return QuantizedWeight(form, outputs, inputs, rows, None if is_sorted else order)


def _awq(_: Packing, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> _Stored:
    """AWQ has a row of words for each input, and eight outputs in a word."""
    words = _part(tensors, "qweight", inputs, outputs / 8)
    scales = _part(tensors, "scales", None, outputs, kind=float)
    zeros = _part(tensors, "qzeros", len(scales), outputs / 8)

    def columns(packed: Tensor) -> Callable[[int, int], Tensor]:
        return lambda start, stop: _outputs_across(packed.T, 4, start, stop, AWQ_NIBBLES)

    return _Stored(4, columns(words), scales.T, columns(zeros), None)


def _gptq(packing: Packing, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> _Stored:
    """GPTQ has a column of words for each output, but packs its zero points across outputs."""
    words = _part(tensors, "qweight", None, outputs)
    bits = _bits(len(words), inputs)
    scales = _part(tensors, "scales", None, outputs, kind=float)
    zeros = _part(tensors, "qzeros", len(scales), outputs * bits / 32)

    def codes(start: int, stop: int) -> Tensor:
        return _fields(words[:, start:stop].T, bits)

    def zero_points(start: int, stop: int) -> Tensor:
        found = _outputs_across(zeros.T, bits, start, stop)
        return (found + 1) & (2**bits - 1) if packing == Packing.GPTQ else found

    groups = _part(tensors, "g_idx", inputs, kind=int) if "g_idx" in tensors else None
    return _Stored(bits, codes, scales.T, zero_points, groups)


def _compressed(_: Packing, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> _Stored:
    """compressed-tensors has a row of words for each output, and no zero points if symmetric."""
    words = _part(tensors, "weight_packed", outputs, None)
    bits = _bits(words.shape[1], inputs)
    scales = _part(tensors, "weight_scale", outputs, None, kind=float)
    count = scales.shape[1]

    def codes(start: int, stop: int) -> Tensor:
        return _fields(words[start:stop], bits)

    def zero_points(start: int, stop: int) -> Tensor:
        name = "weight_zero_point"
        if tensors[name].dtype == torch.int8:  # Early versions left them unpacked and signed.
            signed = _part(tensors, name, outputs, count, kind=int)
            return signed[start:stop].int() + (1 << bits - 1)
        zeros = _part(tensors, name, math.ceil(outputs * bits / 32), count)
        return _outputs_across(zeros, bits, start, stop)

    groups = _part(tensors, "weight_g_idx", inputs, kind=int) if "weight_g_idx" in tensors else None
    is_unset = groups is not None and bool((groups == -1).all())
    has_zeros = "weight_zero_point" in tensors
    return _Stored(
        bits, codes, scales, zero_points if has_zeros else None, None if is_unset else groups
    )


def _part(
    tensors: Mapping[str, Tensor], name: str, *shape: float | None, kind: type | None = None
) -> Tensor:
    """Return a tensor of this shape, where None is any size. Without a `kind` it holds words."""
    if (tensor := tensors.get(name)) is None:
        raise UnsupportedModelError(f"lacks its {name}")
    if not kind and tensor.dtype != torch.int32:
        raise NeedsOtherEngineError(f"has its {name} in {tensor.dtype}, and not in torch.int32")
    sizes = zip(tensor.shape, shape, strict=False)
    fits = tensor.ndim == len(shape) and all(size and want in (size, None) for size, want in sizes)
    if not fits or tensor.is_floating_point() != (kind is float):
        found = f"{list(tensor.shape)} in {tensor.dtype}"
        raise UnsupportedModelError(f"has a {name} that does not fit its config.json: {found}")
    return tensor


def _bits(words: int, inputs: int) -> int:
    if (bits := 32 * words / inputs) not in WIDTHS:
        raise NeedsOtherEngineError(f"has {bits:.3g} bits a weight, and not 4 or 8")
    return int(bits)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Give each field of each row's words a byte, lowest first."""
    packed = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    if bits == 8:
        return packed
    pairs = packed.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def _outputs_across(
    words: Tensor, bits: int, start: int, stop: int, places: list[int] | None = None
) -> Tensor:
    """Unpack some outputs' rows, where a row of words holds those of several outputs."""
    count = 32 // bits
    first, last = start // count, math.ceil(stop / count)
    shifts = torch.tensor(places or range(count), dtype=torch.int32)[:, None] * bits
    fields = (words[first:last].contiguous()[:, None] >> shifts).to(torch.uint8) & (1 << bits) - 1
    return fields.flatten(0, 1)[start - first * count : stop - first * count]
