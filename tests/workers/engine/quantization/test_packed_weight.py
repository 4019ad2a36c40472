"""AWQ's, GPTQ's and compressed-tensors' words are read as the floats that they mean, exactly."""

import pytest
import torch

from tests.packed_models import pack, quantize
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.quantization.packed import Packing, packed_weight

PACKINGS = {
    "awq": Packing.AWQ,
    "gptq": Packing.GPTQ,
    "gptq_v2": Packing.GPTQ_V2,
    "compressed": Packing.COMPRESSED,
}
OUTPUTS = 24
DAMAGED, UNUSUAL = UnsupportedModelError, NeedsOtherEngineError


def packed(kind, inputs=256, **how):
    weight = torch.randn(OUTPUTS, inputs, generator=torch.Generator().manual_seed(0))
    weight[1], weight[2] = weight[1].abs(), -weight[2].abs()  # the first and the last zero point
    parts, meant = quantize(weight, **how)
    return pack(kind, *parts, how.get("bits", 4)), meant


@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
@pytest.mark.parametrize("kind", PACKINGS)
def test_any_run_of_rows_is_exact(kind, group_size):
    ways = [{}, {"sym": True}]
    if kind != "awq":
        ways += [{"bits": 8}, {"bits": 8, "sym": True, "desc_act": True}, {"desc_act": True}]
    # With 288 inputs the last group is short.
    for how, inputs in [(how, inputs) for how in ways for inputs in (256, 288)]:
        tensors, meant = packed(kind, inputs, group_size=group_size, **how)
        weight = packed_weight(PACKINGS[kind], tensors, OUTPUTS, inputs, group_size)
        assert (weight.order is not None) == (how.get("desc_act", False) and group_size > 0)
        for start, stop in ((0, OUTPUTS), (3, 4), (5, 19)):
            weight.read(start, stop).check(weight.format, stop - start, inputs)
            assert torch.equal(weight.floats(start, stop), meant[start:stop])


def test_the_words_are_those_that_the_libraries_write():
    """AutoAWQ 0.2.7, AutoGPTQ 0.7.1 and compressed-tensors 0.21 make these of such codes."""
    codes = (torch.arange(8)[:, None] * 2 + torch.arange(32)) % 16
    parts = (codes, torch.ones(8, 1).half(), torch.arange(1, 9)[:, None], torch.zeros(32).int())
    expected = {
        "awq": {"qweight": 0xEA62C840, "qzeros": 0x86427531},
        "gptq": {"qweight": 0x76543210, "qzeros": 0x76543210},
        "compressed": {"weight_packed": 0x76543210, "weight_zero_point": 0x87654321},
    }
    for kind, words in expected.items():
        tensors = pack(kind, *parts, 4)
        assert {name: int(tensors[name][0, 0]) % 2**32 for name in words} == words


def test_a_module_s_own_shapes_outrank_the_config_s_group_size():
    tensors, meant = packed("awq", group_size=32)
    assert torch.equal(packed_weight(Packing.AWQ, tensors, OUTPUTS, 256, 128).floats(0, 24), meant)


def test_early_compressed_tensors_have_signed_zero_points_and_unset_groups():
    parts, meant = quantize(torch.randn(OUTPUTS, 64, generator=torch.Generator().manual_seed(0)))
    early = {"weight_zero_point": (parts[2] - 8).char(), "weight_g_idx": torch.full((64,), -1)}
    weight = packed_weight(Packing.COMPRESSED, pack("compressed", *parts, 4) | early, 24, 64, 32)
    assert torch.equal(weight.floats(0, OUTPUTS), meant)


@pytest.mark.parametrize(
    ("name", "change", "error", "reason"),
    [
        ("qzeros", lambda each: None, DAMAGED, "lacks its qzeros"),
        ("scales", lambda each: each[:, :8], DAMAGED, r"scales that does not fit .* \[8, 8\]"),
        ("scales", lambda each: each / 0, DAMAGED, "scales that are no numbers"),
        ("g_idx", lambda each: each + 1, DAMAGED, "a group beyond its 8"),
        ("g_idx", lambda each: each.clamp(max=6).roll(1) * (each > 0), UNUSUAL, "multiple"),
        ("qweight", lambda each: each[:24], UNUSUAL, "has 3 bits"),
        ("qweight", lambda each: each.short(), UNUSUAL, "in torch.int16"),
    ],
)
def test_tensors_that_make_no_matrix_are_refused(name, change, error, reason):
    tensors, _ = packed("gptq")
    tensors[name] = change(tensors[name])
    with pytest.raises(error, match=reason) as refusal:
        packed_weight(Packing.GPTQ, tensors, OUTPUTS, 256, 32).read(0, OUTPUTS)
    assert refusal.type is error
