"""Paged attention whose result for a row has the same bits however the step is laid out.

layout.py has the order of the sums. Every multiplication that meets an addition is spelled as an
fma, or the compiler would fuse different ones in each kernel.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenspool.workers.engine.kernels.cuda import layout
from tokenspool.workers.engine.kernels.cuda.card import card_of
from tokenspool.workers.engine.kernels.cuda.layout import Item, Tiling, Work
from tokenspool.workers.engine.kernels.interface import Attention
from tokenspool.workers.engine.pages import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
FIELDS = tl.constexpr(len(Item._fields))
# A running maximum starts here. From -inf, a block with no visible key would give NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
CHUNK_KEYS = 512
MIN_DOT_SIZE = 16
# A graph's grids are fixed, so each program takes every so-manyth item, and some find none.
MIN_WIDE_PROGRAMS, MIN_NARROW_PROGRAMS = 16, 128


class Tile(NamedTuple):
    queries: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    wide: Tile
    narrow: Tile
    tiling: Tiling


@triton.jit
def _empty(QUERIES: tl.constexpr, SIZE: tl.constexpr):
    """Return the state of a softmax over no keys: its largest score, its sum and its mix."""
    largest, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    return largest, total, tl.zeros([QUERIES, SIZE], tl.float32)


@triton.jit
def _fold(largest, total, mixed, own_largest, own_total, own_mixed):
    larger = tl.maximum(largest, own_largest)
    old, new = tl.exp2(largest - larger), tl.exp2(own_largest - larger)
    total = tl.fma(total, old, own_total * new)
    return larger, total, tl.fma(mixed, old[:, None], own_mixed * new[:, None])


@triton.jit
def _finish(largest, total, mixed, sinks, head):
    if sinks is not None:
        # Unlike a product, a quotient cannot be fused into the subtraction that follows.
        sink = tl.div_rn(tl.load(sinks + head).to(tl.float32), 1 / LOG2_E)
        one = tl.full(total.shape, 1.0, tl.float32)
        largest, total, mixed = _fold(largest, total, mixed, sink, one, tl.zeros_like(mixed))
    return mixed / total[:, None]


@triton.jit
def _one_chunk(
    largest, total, mixed, queries, horizon, oldest, keys, values, pages, start, stop, scale, cap,
    KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    key_dim = tl.arange(0, queries.shape[1])[None, :]
    value_dim = tl.arange(0, mixed.shape[1])[None, :]
    for block in range(start // KEYS * KEYS, stop, KEYS):
        place = block + tl.arange(0, KEYS)
        # What lies outside is never loaded: it may be a stranger's NaN, which no mask hides.
        live, visible = place < stop, place[None, :] <= horizon[:, None]
        if oldest is not None:
            live &= place >= start
            visible &= place[None, :] >= oldest[:, None]
        page = tl.load(pages + place // PAGE, live, 0)
        cell = ((page.to(tl.int64) * PAGE + place % PAGE) * KV_HEADS + tl.program_id(0))[:, None]
        k = tl.load(keys + cell * KEY_SIZE + key_dim, live[:, None] & (key_dim < KEY_SIZE), 0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if cap is not None:
            scores = tl.fma(1.0 / (tl.exp2(scores * cap) + 1.0), -2.0, 1.0)  # tanh
        scores = tl.where(visible, scores, float("-inf"))
        larger = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(tl.fma(scores, scale, -larger[:, None])), tl.exp2(largest - larger)
        total = tl.fma(total, fade, tl.sum(weights, 1))
        inside = live[:, None] & (value_dim < VALUE_SIZE)
        v = tl.load(values + cell * VALUE_SIZE + value_dim, inside, 0.0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        largest = larger
    return largest, total, mixed


@triton.jit(do_not_specialize=["window"])
def attend_kernel(
    q, keys, values, sinks, words, positions, horizons, first_partials, out, partials, sums,
    scale, cap, window,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
    QUERIES: tl.constexpr, LIST: tl.constexpr, FOLDS: tl.constexpr,
):  # fmt: skip
    """Attend for one KV head. The group's heads are all queries, so KV is read once."""
    first, last = tl.load(words + LIST) + tl.program_id(1) * FIELDS, tl.load(words + LIST + 1)
    query = tl.arange(0, QUERIES)
    key_dim, dim = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    head = tl.program_id(0) * GROUP + query % GROUP
    # What the compiler would hoist out of this loop would crowd the sums out of the registers.
    for offset in tl.range(first, last, tl.num_programs(1) * FIELDS, disable_licm=True):
        item = words + offset
        real, pages = query // GROUP < tl.load(item + 1), words + tl.load(item + 2)
        start, stop = tl.load(item + 3), tl.load(item + 4)
        row = tl.load(words + tl.load(item) + query // GROUP, real, 0)
        at = (row.to(tl.int64) * (KV_HEADS * GROUP) + head)[:, None]
        queries = tl.load(q + at * KEY_SIZE + key_dim, real[:, None] & (key_dim < KEY_SIZE), 0.0)
        horizon = tl.load(horizons + row, real, 0)
        oldest = None if window is None else tl.load(positions + row, real, 0) + 1 - window
        partial = tl.load(first_partials + row, real, 0) + (stop - 1) // CHUNK
        slot = partial.to(tl.int64) * (KV_HEADS * GROUP) + head
        if FOLDS:
            largest, total, mixed = _empty(QUERIES, VALUE_BLOCK)
            for chunk in range(start // CHUNK * CHUNK, stop, CHUNK):
                a, b, c = _empty(QUERIES, VALUE_BLOCK)
                a, b, c = _one_chunk(
                    a, b, c, queries, horizon, oldest, keys, values, pages,
                    tl.maximum(chunk, start), tl.minimum(chunk + CHUNK, stop), scale, cap,
                    KV_HEADS, KEY_SIZE, VALUE_SIZE, KEYS,
                )  # fmt: skip
                largest, total, mixed = _fold(largest, total, mixed, a, b, c)
        else:
            begun = query // GROUP < tl.load(item + 1) * tl.load(item + 5)
            largest = tl.load(sums + 2 * slot, begun, LOWEST)
            total = tl.load(sums + 2 * slot + 1, begun, 0.0)
            mixed = tl.load(partials + slot[:, None] * VALUE_BLOCK + dim, begun[:, None], 0.0)
            largest, total, mixed = _one_chunk(
                largest, total, mixed, queries, horizon, oldest, keys, values, pages,
                start, stop, scale, cap, KV_HEADS, KEY_SIZE, VALUE_SIZE, KEYS,
            )  # fmt: skip
        if tl.load(item + 6) != 0:
            result = _finish(largest, total, mixed, sinks, head).to(out.dtype.element_ty)
            tl.store(out + at * VALUE_SIZE + dim, result, real[:, None] & (dim < VALUE_SIZE))
        else:
            tl.store(partials + slot[:, None] * VALUE_BLOCK + dim, mixed, real[:, None])
            tl.store(sums + 2 * slot, largest, real)
            tl.store(sums + 2 * slot + 1, total, real)


@triton.jit
def merge_kernel(
    words, partials, sums, sinks, out,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, LIST: tl.constexpr,
):  # fmt: skip
    """Fold the partial results of rows that have several, for one head."""
    head, dim = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)[None, :]
    first, last = tl.load(words + LIST) + tl.program_id(1) * 3, tl.load(words + LIST + 1)
    for offset in range(first, last, tl.num_programs(1) * 3):
        entry = words + offset
        largest, total, mixed = _empty(1, BLOCK)
        for partial in tl.range(tl.load(entry + 1), tl.load(entry + 2), num_stages=4):
            slot = head.to(tl.int64) + partial * HEADS
            own = tl.load(partials + slot[:, None] * BLOCK + dim)
            own_largest, own_total = tl.load(sums + 2 * slot), tl.load(sums + 2 * slot + 1)
            largest, total, mixed = _fold(largest, total, mixed, own_largest, own_total, own)
        result = _finish(largest, total, mixed, sinks, head).to(out.dtype.element_ty)
        at = (tl.load(entry).to(tl.int64) * HEADS + head)[:, None] * SIZE
        tl.store(out + at + dim, result, dim < SIZE)


def choose_tiles(keys: Tensor, values: Tensor, heads: int) -> Tiles:
    """Choose the tiles for these pools, which are [slots, KV heads, size].

    Two tiles give the same bits only where each warp owns 16 whole rows, as they do on Hopper.
    Everywhere else, both kinds of item get the same tile.
    """
    group, card = heads // keys.shape[1], card_of(keys.device)
    line_bytes = _block(max(keys.shape[2], values.shape[2])) * keys.itemsize
    has_tensor_cores = keys.itemsize == 2 and card.capability >= 80
    # Without them, a block's keys pass through the registers.
    most_keys = min(64, 2**14 // line_bytes) // (1 if has_tensor_cores else 2)
    block_keys = max(MIN_DOT_SIZE, most_keys)
    if not has_tensor_cores:
        wanted = [Tile(_block(group), 4, 2)] * 2
    elif card.capability == 90 and line_bytes <= 256 and group <= 64:
        wanted = [Tile(128, 8, 5), Tile(64, 4, 3)]
    else:
        wanted = [Tile(max(_block(group), min(64, 2**15 // line_bytes)), 4, 3)] * 2
    wide, narrow = (
        Tile(queries, warps, card.stages(stages, 2 * block_keys * line_bytes, queries * line_bytes))
        for queries, warps, stages in wanted
    )
    tiling = Tiling(wide.queries // group, narrow.queries // group, block_keys, CHUNK_KEYS)
    return Tiles(wide, narrow, tiling)


def attend(q: Tensor, keys: Tensor, values: Tensor, work: Work, options: Attention) -> Tensor:
    """Attend over the pools, which already hold the batch's keys and values.

    q is [rows, heads, size], and dense. The result's rows of padding are left unwritten.
    """
    (rows, heads, key_size), (_, kv_heads, value_size) = q.shape, values.shape
    tiles = choose_tiles(keys, values, heads)
    size, block, tiling = len(work.slots), _block(value_size), tiles.tiling
    out = q.new_empty(rows, heads, value_size)
    room = (layout.partials_for(size), heads)
    partials, sums = (q.new_empty(*room, width, dtype=torch.float32) for width in (block, 2))
    # Scores are scaled for exp2. A softcap scales them before its tanh, and again after it.
    scale = (options.softcap or options.scale) * LOG2_E.value
    cap = 2 * LOG2_E.value * options.scale / options.softcap if options.softcap else None
    launches = (
        (layout.WIDE, tiles.wide, max(MIN_WIDE_PROGRAMS, 2 * size // tiling.wide_rows)),
        (layout.NARROW, tiles.narrow, max(MIN_NARROW_PROGRAMS, min(size, 512))),
    )
    for which, tile, programs in launches:
        attend_kernel[kv_heads, programs](
            q, keys, values, options.sinks, work.words, work.positions, work.horizons,
            work.first_partials, out, partials, sums, scale, cap, options.window or None,
            heads // kv_heads, kv_heads, key_size, value_size, _block(key_size), block,
            tiling.block_keys, tiling.chunk_keys, tile.queries, which, which == layout.WIDE,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    merge_kernel[heads, min(size, 128)](
        work.words, partials, sums, options.sinks, out, heads, value_size, block, layout.MERGED,
        num_warps=1,
    )  # fmt: skip
    return out


def _block(size: int) -> int:
    return max(MIN_DOT_SIZE, 1 << (size - 1).bit_length())
