"""Matrix products whose result for a row has the same bits whatever the other rows are.

cuBLASLt gives that where it never splits a sum. Nothing promises it, so each shape of weight is
tried at every number of rows that it will meet. Where it fails, a Triton kernel takes over.
"""

import bisect
import logging
from collections.abc import Hashable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenspool.workers.engine.kernels.cuda.card import card_of
from tokenspool.workers.engine.memory.devices import is_out_of_memory

log = logging.getLogger(__name__)

FP8 = torch.float8_e4m3fn
# A step's rows are padded to one of these. Below 32, cuBLASLt is slow without splitting its sums.
SIZES = (32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 1024, 128))
SIZES += (1024, 1280, 1536, 1792, 2048)
# A head takes fewer rows at a time, since trying it with more would take gigabytes.
WIDE_OUTPUTS, MAX_WIDE_ROWS = 2**16, 512
# Another order of a sum changes few results in 16 bits, so a narrow weight could pass by luck.
MIN_TRIED_OUTPUTS = 512
MIN_PROGRAMS = 128
# Whether cuBLASLt holds the bits, for each shape of weight that has been tried on a device.
_holds: dict[Hashable, bool] = {}


class Rows(NamedTuple):
    """What a product takes: 16 or 32 bits, or FP8 with a scale for each row."""

    values: Tensor
    scales: Tensor | None = None


class Matrix(NamedTuple):
    """A weight of [outputs, inputs], or one for each expert. In FP8, each output has a scale."""

    values: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None


class Product(NamedTuple):
    """What a product gives. The kernel that reads it applies the scales and the bias, for free."""

    values: Tensor
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    bias: Tensor | None = None


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the most rows that an expert has on average. A sum's order is the same in all of these.
TILES = {
    4: Tile(16, 64, 128, 4, 4),
    32: Tile(32, 128, 128, 4, 3),
    96: Tile(64, 128, 64, 4, 4),
    2**31: Tile(128, 256, 64, 8, 4),
}
# In FP8, fewer rows would take another instruction, which rounds otherwise, as would another depth.
FP8_TILES = {96: Tile(64, 64, 128, 4, 4), 2**31: Tile(128, 128, 128, 8, 3)}
# Without tensor cores, a tile's sums must fit the registers.
PLAIN_TILES = {2**31: Tile(32, 64, 32, 4, 2)}


def padded(rows: int) -> int:
    """Round rows up to one of the sizes, or beyond those to a sum of them."""
    whole, rest = divmod(rows - 1, SIZES[-1])
    return whole * SIZES[-1] + SIZES[bisect.bisect_right(SIZES, rest)]


@triton.jit
def read(product, row, column, inside, WIDTH: tl.constexpr):
    """Load some of a row of a Product, in float32."""
    values, row_scales, column_scales, bias = product
    x = tl.load(values + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if row_scales is not None:
        x *= tl.load(row_scales + row) * tl.load(column_scales + column, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    x, x_scales, weights, scales, bias, out, sources, starts, count,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    expert, k = tl.program_id(2), tl.arange(0, DEPTH)[None, :]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = expert.to(tl.int64) * N + tl.minimum(column, N - 1)
    own = weights + output[:, None] * K + k
    begin, last = tl.program_id(0) * ROWS, count
    if starts is not None:
        begin, last = begin + tl.load(starts + expert), tl.load(starts + expert + 1)
    for first in range(begin, last, ROWS * tl.num_programs(0)):
        row = first + tl.arange(0, ROWS)
        source = tl.minimum(row, last - 1)
        if sources is not None:
            source = tl.load(sources + source)
        inputs = x + source.to(tl.int64)[:, None] * K + k
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, K, DEPTH):
            if K % DEPTH:
                a, b = tl.load(inputs + at, k < K - at, 0.0), tl.load(own + at, k < K - at, 0.0)
            else:
                a, b = tl.load(inputs + at), tl.load(own + at)
            if scales is not None:  # Hopper adds FP8 products in 14 bits, unless it is told.
                total = tl.dot(a, tl.trans(b), total, max_num_imprecise_acc=DEPTH)
            else:
                total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
        if scales is not None:
            factor = tl.load(x_scales + source)[:, None] * tl.load(scales + output)[None, :]
        else:
            factor = tl.full([ROWS, COLUMNS], 1.0, tl.float32)
        if bias is not None:
            total = tl.fma(total, factor, tl.load(bias + output).to(tl.float32)[None, :])
        else:
            total *= factor
        to, inside = out + row.to(tl.int64)[:, None] * N + column[None, :], column[None, :] < N
        tl.store(to, total.to(out.dtype.element_ty), (row < last)[:, None] & inside)


class Products:
    """Multiplies on one device. Every call must have a padded number of rows."""

    may_use_cublas = True  # for the whole process, as cuBLASLt's own settings are

    def __init__(self, device: torch.device, dtype: torch.dtype):
        self._dtype = dtype
        self._one = torch.ones((), device=device)

    def __call__(self, x: Rows, matrix: Matrix) -> Product:
        weight = matrix.values
        if (shape := (weight.device, weight.dtype, *weight.shape)) not in _holds:
            _holds[shape] = self._try_cublas(weight)
            if not _holds[shape]:
                log.debug("Triton multiplies the weights of %s", weight.shape)
        if not (_holds[shape] and Products.may_use_cublas):
            return self.in_triton(x, matrix, len(x.values))
        return Product(self._in_cublas(x.values, weight), x.scales, matrix.scales, matrix.bias)

    def in_triton(
        self,
        x: Rows,
        matrix: Matrix,
        count: int,
        starts: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Product:
        """Make `count` rows, of which those from starts[e] to starts[e + 1] go through expert e.

        With `sources`, row i is made from row sources[i] of x.
        """
        *stacked, outputs, inputs = matrix.values.shape
        experts = stacked[0] if stacked else 1
        tile = self._tile(count, experts, matrix.values)
        out = x.values.new_empty(count, outputs, dtype=self._dtype)
        grid = (
            triton.cdiv(count, experts * tile.rows),
            triton.cdiv(outputs, tile.columns),
            experts,
        )
        product_kernel[grid](
            *x, *matrix, out, sources, starts, count, outputs, inputs, *tile[:3],
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return Product(out)

    def _tile(self, count: int, experts: int, weight: Tensor) -> Tile:
        card = card_of(weight.device)
        tiles = {1: FP8_TILES, 2: TILES}.get(weight.itemsize) if card.capability >= 80 else {}
        tile = next(
            each for most, each in (tiles or PLAIN_TILES).items() if count <= most * experts
        )
        columns, programs = tile.columns, experts * triton.cdiv(count, experts * tile.rows)
        while columns > 32 and programs * weight.shape[-2] < MIN_PROGRAMS * columns:
            columns //= 2
        stage_bytes = (tile.rows + columns) * tile.depth * weight.itemsize
        return tile._replace(columns=columns, stages=card.stages(tile.stages, stage_bytes))

    def _in_cublas(self, x: Tensor, weight: Tensor) -> Tensor:
        if len(x) > (most := _most_rows(weight)):
            return torch.cat([self._in_cublas(part, weight) for part in x.split(most)])
        if weight.dtype != FP8:
            return torch.mm(x, weight.T)
        # Before its scales, a sum is beyond float16.
        wide = torch.float32 if self._dtype == torch.float32 else torch.bfloat16
        return torch._scaled_mm(x, weight.T, self._one, self._one, out_dtype=wide)

    def _try_cublas(self, weight: Tensor) -> bool:
        """Tell whether rows get the same bits in every size of batch, and at other places in it."""
        if len(weight) < MIN_TRIED_OUTPUTS:
            return False
        if weight.is_cuda:
            matmul = torch.backends.cuda.matmul
            torch.backends.cuda.preferred_blas_library("cublaslt")
            # The second of each pair forbids splitting a sum.
            matmul.allow_bf16_reduced_precision_reduction = (False, False)
            matmul.allow_fp16_reduced_precision_reduction = (False, False)
        most = _most_rows(weight)
        dice = torch.Generator(weight.device).manual_seed(0)
        x = torch.randn(most, weight.shape[1], generator=dice, device=weight.device).to(
            weight.dtype
        )
        try:
            expected = self._in_cublas(x, weight)
            return all(
                torch.equal(self._in_cublas(x[-size:].clone(), weight), expected[-size:])
                for size in SIZES
                if size < most
            )
        except RuntimeError as error:  # It has no such kernel for some shapes.
            if is_out_of_memory(error):
                raise
            return False


def _most_rows(weight: Tensor) -> int:
    return min(SIZES[-1], MAX_WIDE_ROWS) if len(weight) > WIDE_OUTPUTS else SIZES[-1]
