"""The integer kernels against the same weights in float32."""

from dataclasses import replace

import pytest
import torch

from tests.workers.engine.kernels.cpu.random_weights import (
    FORMATS,
    random_weight,
    whole_activations,
)
from tests.workers.engine.rig import CPU, KERNEL_DIR
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.interface import Activation
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.quantization.weight import Format, Offset

PLAIN = PlainKernels(CPU, torch.float32)
Q4_K, Q6_K = Format(4, 256, Offset.MINIMUM, 32), Format(6, 256, Offset.CENTRE, 16)


@pytest.fixture
def native(instructions):
    torch.manual_seed(0)
    return NativeKernels(instructions, torch.float32, 3, KERNEL_DIR)


def error(ours, expected):
    assert ours.shape == expected.shape
    return float((ours - expected).abs().max() / expected.abs().max())


def test_every_format_multiplies_exactly_and_gives_its_rows_back(native):
    for form in FORMATS:
        weight, x = random_weight(form, 37, 512), whole_activations(7, 512)
        layer, indices = native.quantized_linear([weight], None), torch.tensor([36, 0, 15, 16])
        assert error(layer(x), weight.multiply(x)) < 2e-5, form
        assert error(layer.rows(indices), weight.rows(indices)) < 1e-6, form


def test_the_largest_codes_and_activations_do_not_overflow(native):
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    for form in FORMATS:
        for code in (0, 2**form.bits - 1):
            weight = random_weight(form, 5, 256, code=code)
            layer = native.quantized_linear([weight], None)
            # Where two neighbours share the range of a byte, each is rounded from 63.5 to 64.
            assert error(layer(x), weight.multiply(x)) < (0.008 if form.bits == 8 else 2e-5), form


def test_activations_of_one_sign_do_not_overflow_the_8_bit_part_of_a_layer(native):
    parts = [random_weight(form, 9, 256, code=2**form.bits - 1) for form in (Q4_K, Format(8, 32))]
    x = torch.rand(7, 256) * torch.tensor([1, -1, 1, -1, 1, -1, 1])[:, None]
    for order in (parts, parts[::-1]):
        found = native.quantized_linear(order, None)(x).split(9, 1)
        for ours, part in zip(found, order, strict=True):
            assert error(ours, part.multiply(x)) < 0.02


@pytest.mark.parametrize(
    "fields",
    [(4, 256, Offset.CENTRE, 16), (6, 256, Offset.MINIMUM, 16), (4, 256, Offset.CENTRE, 32)],
)
def test_a_format_that_has_no_kernel_cannot_be_made(fields):
    with pytest.raises(ValueError, match="the kernels have no"):
        Format(*fields)


@pytest.mark.parametrize("activation", Activation)
def test_parts_of_different_formats_and_orders_make_one_layer(native, activation):
    order = torch.randperm(256)
    sizes = [45, 45] if activation else [70, 3, 33]
    # Far beyond the clamp, the inputs' rounding would be large beside what is left of the outputs.
    scale = 0.001 if activation == Activation.CLAMPED_SILU else 1
    for orders in ([None] * 3, [order, order.clone(), None], [None, order, order.flip(0)]):
        given = zip([Q4_K, Q6_K, Format(8, 32)], sizes, orders, strict=False)
        parts = [random_weight(form, size, 256, own) for form, size, own in given]
        bias = torch.randn(sum(sizes)) * 100 * scale
        ours, plain = (each.quantized_linear(parts, bias, activation) for each in (native, PLAIN))
        for rows in (1, 6, 67, 131):
            x = torch.randn(rows, 256) * scale
            assert error(ours(x), plain(x)) < 0.02
        assert ours(x[:0]).shape == plain(x[:0]).shape
        assert error(ours.rows(torch.tensor([2])), parts[0].rows(torch.tensor([2]))) < 1e-6


def test_a_rows_result_is_the_same_to_the_bit_in_any_batch(native):
    x = torch.randn(150, 256) * torch.rand(150, 1) * 1000
    for form in FORMATS:
        parts = [random_weight(form, 19, 256) for _ in range(2)]
        layer = native.quantized_linear(parts, torch.randn(38), Activation.SILU)
        assert torch.equal(layer(x), torch.cat([layer(p) for p in x.split([1, 2, 3, 13, 131])]))


def test_a_row_of_zeros_nan_or_infinity_keeps_that_to_itself(native):
    layer, x = native.quantized_linear([random_weight(Q4_K, 9, 256)], None), torch.randn(4, 256)
    x[0], x[1, 77], x[2, 200] = 0, torch.nan, -torch.inf
    out = layer(x)
    assert not out[0].any()
    assert not out[1:3].isfinite().any()
    assert torch.equal(out[3:], layer(x[3:]))


def test_rows_that_are_not_what_their_format_says_never_reach_the_kernels(native):
    weight = random_weight(Q4_K, 9, 256)
    for wrong in (replace(weight, inputs=512), replace(weight, outputs=10)):
        with pytest.raises(ValueError, match="cannot be"):
            native.quantized_linear([wrong], None)
