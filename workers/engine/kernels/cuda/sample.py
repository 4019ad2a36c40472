"""Sampling on the device, by the method and the random numbers of kernels/sampling.py."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenspool.workers.engine.kernels.sampling import NO_TOKEN, SAMPLE_BLOCK, SamplingParams
from tokenspool.workers.engine.kernels.transfer import upload

BLOCK = tl.constexpr(SAMPLE_BLOCK)
NONE = tl.constexpr(NO_TOKEN)
WORDS = tl.constexpr(len(SamplingParams._fields_))
MAX_BLOCKS_PER_LOAD = 32


@triton.jit
def _mix(seed, number):
    z = seed + (number + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _uniform(seed, number):
    return (_mix(seed, number) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _setting(params, number):
    return tl.load(params + number).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _flip(bits):
    """Turn a float's bits into an integer that sorts as the float does, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _rank(logit):
    return _flip(logit.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _of_rank(rank):
    return _flip(rank.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _kth_largest(logits, best, k, SIZE: tl.constexpr, LANES: tl.constexpr):
    """Find it by bisection over the floats. `best` has the largest logit of each lane.

    The k-th largest of those is found in registers. It is the answer unless two of the top k share
    a lane, and each such pair moves it up to the next logit. After a few of those, it bisects.
    """
    highest = _rank(tl.max(best, 0))
    low, high = _rank(tl.full([], float("-inf"), tl.float32)), highest
    while low < high:
        middle = (low + high + 1) >> 1
        is_low = tl.sum((best >= _of_rank(middle)).to(tl.int32), 0) >= k
        low, high = tl.where(is_low, middle, low), tl.where(is_low, high, middle - 1)
    high, turn = highest, tl.full([], 0, tl.int32)
    while low < high:
        probe = tl.where(turn < 4, low + 1, (low + high + 1) >> 1)
        counts, nearest = tl.zeros([LANES], tl.int32), tl.full([LANES], float("inf"), tl.float32)
        for start in range(0, SIZE, LANES):
            token = start + tl.arange(0, LANES)
            seen = tl.load(logits + token, token < SIZE, float("-inf"))
            is_above = seen >= _of_rank(probe)
            counts += is_above.to(tl.int32)
            nearest = tl.where(is_above, tl.minimum(nearest, seen), nearest)
        is_low = tl.sum(counts, 0) >= k
        # A probe of +0 also finds -0, whose rank is lower.
        low = tl.where(is_low, tl.maximum(_rank(tl.min(nearest, 0)), probe), low)
        high, turn = tl.where(is_low, high, probe - 1), turn + 1
    return _of_rank(low)


@triton.jit
def _weights(logits, token, curve, SIZE: tl.constexpr):
    least, largest, inv_temp = curve
    seen = tl.load(logits + token, token < SIZE, float("-inf"))
    return tl.where(seen >= least, tl.exp((seen - largest) * inv_temp), 0.0)


@triton.jit
def _sum_blocks(
    logits, curve, min_p, floor, SIZE: tl.constexpr, LOADS: tl.constexpr, BLOCKS: tl.constexpr
):  # fmt: skip
    """Sum each block's weights that are still in play, and also all the weights."""
    sums, everything = tl.zeros([LOADS, BLOCKS], tl.float32), tl.zeros([BLOCKS], tl.float32)
    offsets = tl.arange(0, BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    for load in range(0, tl.cdiv(SIZE, BLOCKS * BLOCK)):
        weights = _weights(logits, load * (BLOCKS * BLOCK) + offsets, curve, SIZE)
        everything += tl.sum(weights, 1)
        kept = tl.sum(tl.where((weights >= min_p) & (weights > floor), weights, 0.0), 1)
        sums = tl.where(tl.arange(0, LOADS)[:, None] == load, kept[None, :], sums)
    return tl.reshape(sums, [LOADS * BLOCKS]), tl.sum(everything, 0)


@triton.jit
def _pick(weights, fraction, COUNT: tl.constexpr):
    """Find the index at which the running sum passes that fraction of the whole.

    It is the last one with weight that starts at or before there, so rounding cannot pick a zero.
    """
    wide = weights.to(tl.float64)
    before = tl.cumsum(wide, 0) - wide
    reached = (weights > 0) & (before <= fraction * tl.sum(wide, 0))
    return tl.max(tl.where(reached, tl.arange(0, COUNT), 0), 0)


@triton.jit
def sample_kernel(
    all_logits, all_params, tokens,
    SIZE: tl.constexpr, LOADS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    logits, params = all_logits + row.to(tl.int64) * SIZE, all_params + row * WORDS
    lane = tl.arange(0, BLOCKS * BLOCK)
    best = tl.full([BLOCKS * BLOCK], float("-inf"), tl.float32)
    best_at = lane
    for start in range(0, SIZE, BLOCKS * BLOCK):
        seen = tl.load(logits + start + lane, start + lane < SIZE, float("-inf"))
        seen = tl.where(seen == seen, seen, float("inf"))  # a maximum would pass over NaN
        best_at = tl.where(seen > best, start + lane, best_at)
        best = tl.maximum(best, seen)
    largest = tl.max(best, 0)
    token = tl.min(tl.where(best == largest, best_at, SIZE), 0)
    finite = tl.abs(largest) < float("inf")

    temperature = _setting(params, 0)
    if finite & (temperature > 0):
        top_p, min_p, top_k = _setting(params, 1), _setting(params, 2), tl.load(params + 3)
        seed = _mix(tl.load(params + 4).to(tl.uint64, bitcast=True), tl.load(params + 5))
        least = tl.full([], float("-inf"), tl.float32)
        if (top_k > 0) & (top_k < SIZE):
            least = _kth_largest(logits, best, top_k, SIZE, BLOCKS * BLOCK)
        curve = (least, largest, 1.0 / temperature)
        floor = tl.full([], 0.0, tl.float32)
        sums, whole = _sum_blocks(logits, curve, min_p, floor, SIZE, LOADS, BLOCKS)
        turn, again = tl.full([], 0, tl.int32), finite
        while again:
            first = _pick(sums, _uniform(seed, turn), LOADS * BLOCKS) * BLOCK
            weights = _weights(logits, first + tl.arange(0, BLOCK), curve, SIZE)
            weights = tl.where((weights >= min_p) & (weights > floor), weights, 0.0)
            inside = _pick(weights, _uniform(seed, turn + 1), BLOCK)
            token = first + inside
            weight = tl.sum(tl.where(tl.arange(0, BLOCK) == inside, weights, 0.0), 0)
            # The floor rises every turn, so the loop ends whatever the rounding.
            again = (top_p < 1) & (weight > floor)
            floor = weight
            if again:
                sums, _ = _sum_blocks(logits, curve, min_p, floor, SIZE, LOADS, BLOCKS)
                likelier = tl.sum(sums, 0)
                again = (likelier > 0) & (likelier >= top_p * whole)
            turn += 2
    tl.store(tokens + row, tl.where(finite, token, NONE).to(tl.int64))


def sample(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    logits, device, size = logits.contiguous(), logits.device, logits.shape[1]
    words = torch.frombuffer(bytearray().join(params), dtype=torch.int64)
    tokens = torch.empty(len(params), dtype=torch.int64, device=device)
    all_blocks = triton.next_power_of_2(triton.cdiv(size, SAMPLE_BLOCK))
    blocks = min(all_blocks, MAX_BLOCKS_PER_LOAD)
    sample_kernel[(len(params),)](
        logits, upload(words, device), tokens, size, all_blocks // blocks, blocks, num_warps=16,
    )  # fmt: skip
    return tokens
