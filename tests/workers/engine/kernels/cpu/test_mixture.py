"""Mixtures of experts in the native decoder, against the plain kernels' and in any batch."""

from dataclasses import replace

import pytest
import torch

from tests.workers.engine.kernels.cpu.random_weights import random_weight
from tests.workers.engine.rig import CPU, KERNEL_DIR
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderEnds,
    DecoderLayer,
    KvShape,
    Mixture,
    Mlp,
    Rope,
    Tap,
    rms_norm,
)
from tokenspool.workers.engine.kernels.plain import PlainKernels, run_mlp
from tokenspool.workers.engine.quantization.weight import Format, Offset

PLAIN = PlainKernels(CPU, torch.float32)
EPS = 1e-5
FORMATS = [Format(4, 32), Format(6, 64, Offset.CENTRE, 16), None, Format(8, 32), Format(5, 32)]
CASES = {
    "one of one": {"experts": 1, "chosen": 1},
    "all": {"experts": 3, "chosen": 3, "renormalizes": True},
    "many": {"experts": 67, "chosen": 8},
    "shared": {"shared": 91},
    "gated shared": {"shared": 13, "has_gate": True},
    "clamped": {"renormalizes": True, "activation": Activation.CLAMPED_SILU},
    "quantized": {"formats": FORMATS, "width": 64, "wide": 64, "shared": 128},
}


def make_mixture(
    kernels,
    experts=7,
    chosen=2,
    renormalizes=False,
    shared=0,
    has_gate=False,
    activation=Activation.SILU,
    formats=(None,),
    width=37,
    wide=21,
):
    torch.manual_seed(0)

    def linear(outputs, inputs, activation=Activation.NONE, form=None):
        parts, bias = 1 + bool(activation), torch.randn(outputs * (1 + bool(activation)))
        if form:
            weights = [random_weight(form, outputs, inputs) for _ in range(parts)]
            return kernels.quantized_linear(weights, bias, activation)
        return kernels.linear(torch.randn(len(bias), inputs).bfloat16(), bias, activation)

    def mlp(wide, form):
        return Mlp(linear(wide, width, activation, form), linear(width, wide, form=form))

    return Mixture(
        linear(experts, width),
        [mlp(wide, formats[expert % len(formats)]) for expert in range(experts)],
        chosen,
        renormalizes,
        mlp(shared, formats[0]) if shared else None,
        linear(1, width) if has_gate else None,
    )


def as_function(native, mixture):
    """Return what a layer with no attention adds to rows of the hidden state."""
    width = mixture.router.struct.inputs
    ones, nothing = torch.ones(width), native.linear(torch.zeros(3, width), None)
    before, after = (Tap(*torch.zeros(2, 200, width)) for _ in range(2))
    shape, output = KvShape(1, 1, 1), native.linear(torch.zeros(width, 1), None)
    layer = DecoderLayer(
        nothing, output, mixture, ones, ones, None, None, shape, Attention(1, 1.0), range(0)
    )
    ends = DecoderEnds(nothing, Rope(ones, ones), ones, nothing, tap=before)
    run = native.decoder(ends, [replace(layer, tap=after)], [native.kv_layer(shape, 200)], EPS)

    def change(x):
        before.given[: len(x)] = x
        run(StepBatch([Chunk([0], 0, [row], True) for row in range(len(x))]))
        return after.made[: len(x)] - x

    return change


def normed(x):
    return rms_norm(x, torch.ones(x.shape[1]), EPS)


@pytest.fixture
def native(instructions):
    return NativeKernels(instructions, torch.float32, 3, KERNEL_DIR)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_mixture_matches_the_plain_one(native, case):
    ours, plain = as_function(native, make_mixture(native, **case)), make_mixture(PLAIN, **case)
    for rows in (1, 5, 150):
        x = torch.randn(rows, plain.router.weight.shape[1])
        expected = run_mlp(plain, normed(x))
        tolerance = 0.03 if "formats" in case else 2e-5
        assert (ours(x) - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rows_result_is_the_same_to_the_bit_in_any_batch(instructions, dtype):
    native = NativeKernels(instructions, dtype, 3, KERNEL_DIR)
    for case in CASES.values():
        mixture = make_mixture(native, **case)
        ours, x = as_function(native, mixture), torch.randn(200, mixture.router.struct.inputs)
        assert torch.equal(ours(x), torch.cat([ours(part) for part in x.split([1, 2, 3, 13, 181])]))


def test_the_lower_expert_wins_a_tie(native):
    router = native.linear(torch.zeros(7, 37), torch.tensor([0.0, 1, 0, 2, 1, 1, 0]))
    ours = as_function(native, replace(make_mixture(native, renormalizes=True), router=router))
    experts, x = make_mixture(PLAIN).experts, torch.randn(3, 37)
    first, second = torch.tensor([2.0, 1]).softmax(0)
    expected = first * run_mlp(experts[3], normed(x)) + second * run_mlp(experts[1], normed(x))
    assert (ours(x) - expected).abs().max() < 2e-5 * expected.abs().max()


def test_a_row_of_nan_keeps_that_to_itself(native):
    ours, x = as_function(native, make_mixture(native)), torch.randn(3, 37)
    x[1, 5] = torch.nan
    out = ours(x)
    assert out[1].isnan().all()
    assert torch.equal(out[::2], ours(x[::2]))


def test_a_router_that_does_not_fit_its_experts_is_refused(native):
    mixture = make_mixture(native)
    for wrong in ({"chosen": 8}, {"chosen": 0}, {"experts": mixture.experts[1:]}):
        with pytest.raises(ValueError, match="a router with 7 outputs cannot choose"):
            as_function(native, replace(mixture, **wrong))
