"""Writing keys and values to their pages: as they are, or with the head norms and RoPE fused in."""

import triton
import triton.language as tl
from torch import Tensor

from tokenspool.workers.engine.kernels.cuda.products import Product, read
from tokenspool.workers.engine.kernels.interface import DecoderLayer


@triton.jit
def store_kernel(
    k, v, keys, values, slots,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_key, in_value = at < KEY_WIDTH, at < VALUE_WIDTH
    tl.store(keys + slot * KEY_WIDTH + at, tl.load(k + row * KEY_WIDTH + at, in_key), in_key)
    value = tl.load(v + row * VALUE_WIDTH + at, in_value)
    tl.store(values + slot * VALUE_WIDTH + at, value, in_value)


@triton.jit
def _rotate(
    product, row, first, head, target, cos, sin, norm, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    REST_BLOCK: tl.constexpr, NORM_BLOCK: tl.constexpr, live,
):  # fmt: skip
    """Apply the head norm, if any, and RoPE, which turns the first HALF values with the next HALF.

    `head`, `target` and `live` are [heads, 1]. The HEADS start at the product's column `first`, and
    with a NORM_BLOCK they have one norm together.
    """
    dim, column = tl.arange(0, cos.shape[1])[None, :], first + head * SIZE
    mask = live & (dim < HALF)
    a = read(product, row, column + dim, mask, WIDTH)
    b = read(product, row, column + HALF + dim, mask, WIDTH)
    squares = tl.sum(a * a + b * b, 1)
    if SIZE > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
        unturned = read(product, row, column + rest, live & (rest < SIZE), WIDTH)
        squares += tl.sum(unturned * unturned, 1)
    if norm is not None:
        if NORM_BLOCK:
            every = tl.arange(0, NORM_BLOCK)
            whole = read(product, row, first + every, every < HEADS * SIZE, WIDTH)
            factor, own = tl.rsqrt(tl.sum(whole * whole, 0) / (HEADS * SIZE) + eps), head * SIZE
        else:
            factor, own = tl.rsqrt(squares / SIZE + eps)[:, None], head * 0
        a *= factor * tl.load(norm + own + dim, mask, 0.0).to(tl.float32)
        b *= factor * tl.load(norm + own + HALF + dim, mask, 0.0).to(tl.float32)
        if SIZE > 2 * HALF:
            weight = tl.load(norm + own + rest, live & (rest < SIZE), 0.0)
            unturned *= factor * weight.to(tl.float32)
    tl.store(target + dim, (a * cos - b * sin).to(target.dtype.element_ty), mask)
    tl.store(target + HALF + dim, (b * cos + a * sin).to(target.dtype.element_ty), mask)
    if SIZE > 2 * HALF:
        tl.store(target + rest, unturned.to(target.dtype.element_ty), live & (rest < SIZE))


@triton.jit
def rotate_and_store_kernel(
    qkv, row_scales, column_scales, bias, q, keys, values, slots, cosines, sines,
    query_norm, key_norm, eps,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    ANGLES: tl.constexpr, FIRST_ANGLE: tl.constexpr, HALF: tl.constexpr, NORM_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotate and store one row's KV head, and rotate its group of query heads."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    HEADS: tl.constexpr = GROUP * KV_HEADS
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    product, angle = (qkv, row_scales, column_scales, bias), tl.arange(0, HALF_BLOCK)[None, :]
    cos = tl.load(cosines + row * ANGLES + FIRST_ANGLE + angle, angle < HALF, 0.0)
    sin = tl.load(sines + row * ANGLES + FIRST_ANGLE + angle, angle < HALF, 0.0)
    member, one = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, 1)[:, None]
    head, cell = kv_head * GROUP + member, (slot * KV_HEADS + kv_head) * SIZE
    _rotate(
        product, row, 0, head, q + (row * HEADS + head) * SIZE, cos, sin, query_norm, eps,
        HEADS, SIZE, WIDTH, HALF, REST_BLOCK, NORM_BLOCK, member < GROUP,
    )  # fmt: skip
    _rotate(
        product, row, HEADS * SIZE, kv_head + one, keys + cell + one, cos, sin, key_norm, eps,
        KV_HEADS, SIZE, WIDTH, HALF, REST_BLOCK, NORM_BLOCK, one == 0,
    )  # fmt: skip
    dim = tl.arange(0, SIZE_BLOCK)
    value = read(product, row, (HEADS + KV_HEADS + kv_head) * SIZE + dim, dim < SIZE, WIDTH)
    tl.store(values + cell + dim, value.to(values.dtype.element_ty), dim < SIZE)


def store(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    widths, block = (keys.stride(0), values.stride(0)), 1024
    store_kernel[len(k), triton.cdiv(max(widths), block)](
        k.contiguous(), v.contiguous(), keys, values, slots, *widths, block
    )


def rotate_and_store(
    qkv: Product,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    angles: tuple[Tensor, Tensor],
    layer: DecoderLayer,
    eps: float,
) -> Tensor:
    """Apply RoPE to a merged projection, store its keys and values, and return its queries.

    `angles` are the cosines and sines of the model's frequencies.
    """
    heads, kv_heads, size = layer.attention.heads, layer.shape.kv_heads, layer.shape.key_size
    q = keys.new_empty(len(slots), heads, size)
    is_one_norm = layer.query_norm is not None and len(layer.query_norm) > size
    norm_block = triton.next_power_of_2(heads * size) if is_one_norm else 0
    group, half = heads // kv_heads, len(layer.rope)
    blocks = (triton.next_power_of_2(max(1, each)) for each in (group, size, half, size - 2 * half))
    rotate_and_store_kernel[len(q), kv_heads](
        *qkv, q, keys, values, slots, *angles, layer.query_norm, layer.key_norm, eps,
        group, kv_heads, size, angles[0].stride(0), layer.rope.start, half, norm_block, *blocks,
        num_warps=1,
    )  # fmt: skip
    return q
