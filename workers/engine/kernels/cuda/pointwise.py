"""The work between matrix products, one pass each: the residual with its norm, and the gate.

Each finishes the product that it reads, and rounds its result to FP8 if the next one takes that.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenspool.workers.engine.kernels.cuda.products import FP8, Product, Rows, read
from tokenspool.workers.engine.kernels.interface import Activation

GATE_BLOCK = 1024
FP8_MAX = tl.constexpr(torch.finfo(FP8).max)
GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
CLAMPED_SILU = tl.constexpr(Activation.CLAMPED_SILU.value)


class Change(NamedTuple):
    """What attention or the MLP adds to the hidden state: scale * norm(values)."""

    values: Product
    norm: Tensor | None = None
    scale: float = 1.0


@triton.jit
def _norm(x, weight, column, eps, WIDTH: tl.constexpr):
    x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    return x * tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _write(x, out, scales, row, column, WIDTH: tl.constexpr):
    """Store some of a row of Rows. With `scales` it must be the whole row."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 0), 1e-12) / FP8_MAX
        tl.store(scales + row, scale)
        x /= scale
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), column < WIDTH)


@triton.jit
def add_and_norm_kernel(
    hidden, change, row_scales, column_scales, bias, change_norm, scale, weight, out, out_scales,
    eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = hidden + row * WIDTH + column, column < WIDTH
    x = tl.load(at, inside, 0.0)
    if change is not None:
        added = read((change, row_scales, column_scales, bias), row, column, inside, WIDTH)
        if change_norm is not None:
            added = _norm(added, change_norm, column, eps, WIDTH)
        x = (x.to(tl.float32) + added * scale).to(x.dtype)
        tl.store(at, x, inside)
    if weight is not None:
        normed = _norm(x.to(tl.float32), weight, column, eps, WIDTH)
        _write(normed, out, out_scales, row, column, WIDTH)


@triton.jit
def activate_kernel(
    values, row_scales, column_scales, bias, out, out_scales,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    product, inside = (values, row_scales, column_scales, bias), column < WIDTH
    if ACTIVATION:
        gate = read(product, row, column, inside, 2 * WIDTH)
        up = read(product, row, WIDTH + column, inside, 2 * WIDTH)
        z = gate
        if ACTIVATION == GELU_TANH:  # (1 + tanh z) / 2 is the sigmoid of 2z
            z = gate * (1.59576912 + 0.0713548163 * gate * gate)
        if ACTIVATION == CLAMPED_SILU:
            gate, up = tl.minimum(gate, 7.0), tl.clamp(up, -7.0, 7.0) + 1.0
            z = 1.702 * gate
        x = gate * tl.sigmoid(z) * up
    else:
        x = read(product, row, column, inside, WIDTH)
    _write(x, out, out_scales, row, column, WIDTH)


def add_and_norm(
    hidden: Tensor, change: Change | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> Rows:
    """Add `change` to `hidden` in place, and return the sum's RMS norm in `dtype`."""
    out = _empty_rows(hidden, hidden.shape[1], dtype)
    _launch(hidden, change, weight, out, eps)
    return out


def add(hidden: Tensor, change: Change, eps: float) -> None:
    """Add `change` to `hidden` in place."""
    _launch(hidden, change, None, None, eps)


def _launch(
    hidden: Tensor, change: Change | None, weight: Tensor | None, out: Rows | None, eps: float
) -> None:
    rows, width = hidden.shape
    added, norm, scale = change or ([None] * len(Product._fields), None, 1.0)
    block = triton.next_power_of_2(width)
    add_and_norm_kernel[(rows,)](
        hidden, *added, norm, float(scale), weight, *out or (None, None), eps, width, block,
        num_warps=min(16, max(1, block // 512)),
    )  # fmt: skip


def activate(product: Product, activation: Activation, dtype: torch.dtype) -> Rows:
    """Finish a product, in `dtype`. With an activation f, a row's halves give f(gate) * up."""
    values, *unfinished = product
    if not activation and values.dtype == dtype and all(each is None for each in unfinished):
        return Rows(values)
    width = values.shape[1] // (2 if activation else 1)
    out = _empty_rows(values, width, dtype)
    block = triton.next_power_of_2(width) if dtype == FP8 else GATE_BLOCK
    activate_kernel[len(values), triton.cdiv(width, block)](
        *product, *out, width, block, activation.value, num_warps=min(16, max(4, block // 512))
    )
    return out


def _empty_rows(like: Tensor, width: int, dtype: torch.dtype) -> Rows:
    scales = like.new_empty(len(like), dtype=torch.float32) if dtype == FP8 else None
    return Rows(like.new_empty(len(like), width, dtype=dtype), scales)
