"""Packing weights for the native linear layers: dense ones in panels, quantized ones in strips."""

import ctypes
from collections.abc import Sequence
from ctypes import byref
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenspool.workers.engine.kernels.cpu import structs
from tokenspool.workers.engine.kernels.cpu.memory import Arena, address, check, floats
from tokenspool.workers.engine.kernels.interface import Activation
from tokenspool.workers.engine.quantization.weight import QuantizedWeight


class Strips(NamedTuple):
    """A packed quantized matrix."""

    words: Tensor
    order: Tensor | None
    numbers: tuple[int, ...]

    def struct(self) -> structs.Quantized:
        return structs.Quantized(address(self.words), address(self.order), *self.numbers)


@dataclass(frozen=True)
class NativeLinear:
    library: ctypes.CDLL
    dtype: torch.dtype
    inputs: int
    outputs: int
    activation: Activation
    bias: Tensor | None
    panels: Tensor | None = None  # of a dense weight
    parts: Sequence[Strips] = ()

    @cached_property
    def struct(self) -> structs.Linear:
        """Describe it for the library. That is good for as long as this object lives."""
        is_bf16 = self.panels is not None and self.dtype == torch.bfloat16
        numbers = self.inputs, self.outputs, is_bf16, self.activation
        parts = ctypes.addressof(self._described) if self.parts else None
        return structs.Linear(
            address(self.panels), address(self.bias), *numbers, parts, len(self.parts)
        )

    @cached_property
    def _described(self) -> "ctypes.Array[structs.Quantized]":
        return (structs.Quantized * len(self.parts))(*map(Strips.struct, self.parts))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the addresses, which hold only in this process."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __call__(self, x: Tensor) -> Tensor:
        rows = floats(x.reshape(-1, self.struct.inputs))
        out = rows.new_empty(*x.shape[:-1], self.struct.outputs)
        check(self.library.linear(byref(self.struct), rows.data_ptr(), len(rows), out.data_ptr()))
        return out.to(x.dtype)

    def rows(self, indices: Tensor) -> Tensor:
        out = torch.empty(indices.numel(), self.struct.inputs, dtype=torch.float32)
        for index, row in zip(indices.flatten().tolist(), out, strict=True):
            if not 0 <= index < self.struct.outputs:
                raise IndexError(f"a token is outside the vocabulary of {self.struct.outputs}")
            self.library.look_up(byref(self.struct), index, row.data_ptr())
        return out.view(*indices.shape, -1).to(self.dtype)


def dense_linear(
    library: ctypes.CDLL, arena: Arena, weight: Tensor, bias: Tensor | None, activation: Activation
) -> NativeLinear:
    """Pack a weight in the panels that csrc/dense_linear.h describes."""
    lanes, (outputs, inputs) = library.lanes(), weight.shape
    bf16, gated = weight.dtype == torch.bfloat16, bool(activation)
    if bf16 and inputs % 2:
        weight = pad(weight, (0, 1))
    words = _in_panels(weight.contiguous().view(torch.int32), lanes, gated).transpose(1, 2)
    words = arena.take(words.numel()).view(words.shape).copy_(words)
    bias = None if bias is None else _in_panels(bias[:, None].float(), lanes, gated).clone()
    outputs //= 2 if gated else 1
    return NativeLinear(library, weight.dtype, inputs, outputs, activation, bias, words)


def quantized_linear(
    library: ctypes.CDLL,
    arena: Arena,
    parts: Sequence[QuantizedWeight],
    bias: Tensor | None,
    activation: Activation,
    dtype: torch.dtype,
) -> NativeLinear:
    """Pack weights in the strips that csrc/strips.h describes."""
    orders: list[Tensor | None] = []
    for part in parts:
        order = None if part.order is None else part.order.to(torch.int32, copy=True)
        # Parts that have one order by address quantize their activations once.
        last = orders[-1] if orders else None
        is_same = order is not None and last is not None and last.equal(order)
        orders.append(last if is_same else order)
    packed = [_pack(library, arena, *each) for each in zip(parts, orders, strict=True)]
    bias = None if bias is None else bias.to(torch.float32, copy=True)
    sizes = parts[0].inputs, parts[0].outputs if activation else sum(p.outputs for p in parts)
    return NativeLinear(library, dtype, *sizes, activation, bias, parts=packed)


def _pack(
    library: ctypes.CDLL, arena: Arena, weight: QuantizedWeight, order: Tensor | None
) -> Strips:
    form, lanes = weight.format, library.lanes()
    strip_bytes = weight.nbytes // weight.outputs * lanes
    strips = arena.take(-(-weight.outputs // lanes) * strip_bytes // 4)
    sizes = weight.inputs, weight.outputs, strip_bytes
    layout = form.bits, form.block, form.offset, form.sub_block
    packed = Strips(strips, order, (*sizes, *layout))
    matrix = packed.struct()
    for first, rows in weight.runs():
        arrays = [None if each is None else each.contiguous() for each in rows.arrays()]
        given = structs.QuantizedRows(*map(address, arrays), first, len(rows.codes))
        library.pack_rows(byref(matrix), byref(given))
    return packed


def _in_panels(rows: Tensor, lanes: int, gated: bool) -> Tensor:
    width = rows.shape[1]
    if gated:
        halves = [_pad_rows(half, lanes).view(-1, lanes, width) for half in rows.chunk(2)]
        rows = torch.cat(halves, dim=1).flatten(0, 1)
    return _pad_rows(rows, 4 * lanes).view(-1, 2 * lanes, width)


def _pad_rows(rows: Tensor, multiple: int) -> Tensor:
    missing = -len(rows) % multiple
    return pad(rows, (0, 0, 0, missing)) if missing else rows
