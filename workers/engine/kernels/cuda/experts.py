"""A mixture of experts with no wait for the host, so that a graph can hold it.

Each row is paired with its experts, and the pairs are sorted by expert. One product then reads each
chosen expert once, for all of its rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenspool.workers.engine.kernels.cuda import pointwise
from tokenspool.workers.engine.kernels.cuda.linear import TritonLinear
from tokenspool.workers.engine.kernels.cuda.products import Matrix, Product, Rows, read
from tokenspool.workers.engine.kernels.interface import Activation, Mixture, Mlp

SORT_BLOCK, COMBINE_BLOCK = 2048, 512


class StackedExperts(list[Mlp]):
    """The experts as views of two stacks of matrices."""

    def __init__(self, experts: Sequence[Mlp]):
        parts = cast(list[Sequence[TritonLinear]], list(zip(*experts, strict=True)))
        self.gate_up, self.down = map(_stack, parts)
        super().__init__(
            Mlp(_one(self.gate_up, n), _one(self.down, n)) for n in range(len(experts))
        )


def _stack(linears: Sequence[TritonLinear]) -> TritonLinear:
    fields = zip(*(each.matrix for each in linears), strict=True)
    values, *others = (None if each[0] is None else torch.stack(each) for each in fields)
    return replace(linears[0], matrix=Matrix(cast(Tensor, values), *others))


def _one(stack: TritonLinear, expert: int) -> TritonLinear:
    values, *others = (None if each is None else each[expert] for each in stack.matrix)
    return replace(stack, matrix=Matrix(cast(Tensor, values), *others))


@triton.jit
def route_kernel(
    values, row_scales, column_scales, bias, slots, chosen, weights,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, CHOSEN: tl.constexpr, RENORMALIZES: tl.constexpr,
):  # fmt: skip
    """Choose one row's experts. A row of padding gets a number beyond the last, and costs none."""
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    left = expert < EXPERTS
    logits = read((values, row_scales, column_scales, bias), row, expert, left, EXPERTS)
    # Even a row of NaN must name experts that exist.
    logits = tl.where(left & (logits == logits), logits, float("-inf"))
    odds = tl.exp(logits - tl.max(logits, 0))
    turn = tl.full([BLOCK], CHOSEN, tl.int32)
    for nth in range(CHOSEN):
        best = tl.max(tl.where(left, logits, float("-inf")), 0)
        winner = tl.min(tl.where(left & (logits == best), expert, BLOCK), 0)
        turn, left = tl.where(expert == winner, nth, turn), left & (expert != winner)
    is_chosen = turn < CHOSEN
    if RENORMALIZES:
        odds = tl.where(is_chosen, odds, 0.0)
    pair = row * CHOSEN + turn
    tl.store(chosen + pair, tl.where(tl.load(slots + row) < 0, EXPERTS, expert), is_chosen)
    tl.store(weights + pair, odds / tl.sum(odds, 0), is_chosen)


@triton.jit(do_not_specialize=["pairs"])
def sort_kernel(
    chosen, starts, sources, places, pairs, CHOSEN: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Put one expert's pairs behind those of the experts before it."""
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        own = tl.load(chosen + first + lane, first + lane < pairs, expert)
        earlier += (own < expert).to(tl.int32)
    start = tl.sum(earlier, 0)
    tl.store(starts + expert, start)
    for first in range(0, pairs, BLOCK):
        pair = first + lane
        is_own = tl.load(chosen + pair, pair < pairs, -1) == expert
        place = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(sources + place, pair // CHOSEN, is_own)
        tl.store(places + pair, place, is_own)
        start += tl.sum(is_own.to(tl.int32), 0)


@triton.jit
def combine_kernel(
    results, places, weights, shared, shared_gate, out,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHOSEN: tl.constexpr,
):  # fmt: skip
    """Add up what one row's experts give, from its best on."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = column < WIDTH, tl.zeros([BLOCK], tl.float32)
    for nth in tl.static_range(CHOSEN):
        place = tl.load(places + row * CHOSEN + nth).to(tl.int64)
        result = tl.load(results + place * WIDTH + column, inside, 0.0).to(tl.float32)
        total += tl.load(weights + row * CHOSEN + nth) * result
    if shared is not None:
        result = tl.load(shared + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if shared_gate is not None:
            result *= tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
        total += result
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), inside)


def run_mlp(mlp: Mlp, x: Rows) -> Product:
    gate_up, down = cast(tuple[TritonLinear, TritonLinear], mlp)
    return down.multiply(pointwise.activate(gate_up.multiply(x), gate_up.activation, down.takes))


def run_mixture(mixture: Mixture, x: Tensor, slots: Tensor) -> Product:
    stack, router = cast(StackedExperts, mixture.experts), cast(TritonLinear, mixture.router)
    (rows, width), experts, pairs = x.shape, len(stack), len(x) * mixture.chosen
    chosen, sources, places = (slots.new_empty(pairs) for _ in range(3))
    weights, starts = x.new_empty(pairs, dtype=torch.float32), slots.new_empty(experts + 1)
    route_kernel[(rows,)](
        *router.multiply(router.take(x)), slots, chosen, weights,
        experts, triton.next_power_of_2(experts), mixture.chosen, mixture.renormalizes, num_warps=1,
    )  # fmt: skip
    # The last program takes the padding, and its start is where the last expert ends.
    sort_kernel[(experts + 1,)](
        chosen, starts, sources, places, pairs, mixture.chosen, SORT_BLOCK, num_warps=8
    )
    gate_up, down, multiply = stack.gate_up, stack.down, router.products.in_triton
    wide = multiply(gate_up.take(x), gate_up.matrix, pairs, starts, sources)
    gated = pointwise.activate(wide, gate_up.activation, down.takes)
    results, out = multiply(gated, down.matrix, pairs, starts).values, torch.empty_like(x)
    shared = None
    if mixture.shared:
        product = run_mlp(mixture.shared, cast(TritonLinear, mixture.shared.gate_up).take(x))
        shared = pointwise.activate(product, Activation.NONE, x.dtype).values
    combine_kernel[rows, triton.cdiv(width, COMBINE_BLOCK)](
        results, places, weights, shared, mixture.shared_gate and mixture.shared_gate(x), out,
        width, COMBINE_BLOCK, mixture.chosen,
    )  # fmt: skip
    return Product(out)
