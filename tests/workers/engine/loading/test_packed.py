"""AWQ, GPTQ and compressed-tensors checkpoints give what the floats that they mean give."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.packed_models import describe, save_packed
from tests.tiny_models import save_tiny_adapter
from tests.workers.engine.rig import CPU, KERNEL_DIR, Reference, logits_of, random_prompt
from tokenspool.commands.server.plan import footprint
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load

OPTIONS = LoadOptions(CPU, KERNEL_DIR)
PLAIN = LoadOptions(CPU, KERNEL_DIR, kernels="plain")
TOKENS = random_prompt(12)
COMPRESSED = describe("compressed")


def group_with(**changes):
    return COMPRESSED | {"config_groups": {"a": COMPRESSED["config_groups"]["group_0"] | changes}}


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "kind", "how"),
    [
        ("qwen2", "awq", {"shards": 3}),
        ("llama3", "gptq", {"desc_act": True, "sym": True}),
        ("phi3", "gptq_v2", {"bits": 8, "group_size": 64, "desc_act": True}),
        ("gemma2", "compressed", {"group_size": -1, "sym": True}),
    ],
)
def test_the_logits_are_those_of_the_floats_and_the_plan_has_the_size(
    tmp_path, checkpoint, name, kind, how
):
    packed, dense = save_packed(checkpoint(name), tmp_path, kind, **how)
    expected = Reference(dense).logits(TOKENS)
    torch.testing.assert_close(logits_of(load(packed, PLAIN), TOKENS), expected, atol=1e-3, rtol=0)
    native = load(packed, OPTIONS)
    assert native.model.kernels.name.startswith("native")
    assert (logits_of(native, TOKENS) - expected).norm() < 0.08 * expected.norm()
    for file in packed.glob("*.safetensors*"):
        file.unlink()
    assert footprint.of_model(str(packed), None, "auto").weights_bytes == native.weights_bytes


def test_any_module_may_be_quantized_or_not_and_a_bias_of_zeros_is_none(tmp_path, checkpoint):
    wanted = ("lm_head.weight", "q_proj.weight", "o_proj.weight")
    packed, dense = save_packed(checkpoint("padded"), tmp_path, "gptq", wanted=wanted)
    rewrite(packed, lambda tensors: tensors.update({"lm_head.bias": torch.zeros(400)}))
    (packed / "model.safetensors").rename(packed / "gptq_model-4bit-32g.safetensors")
    found = logits_of(load(packed, PLAIN), TOKENS)
    torch.testing.assert_close(found, Reference(dense).logits(TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes, not with one of awq, gptq"),
        (describe("awq") | {"version": "GEMV"}, "with awq as gemv, not as gemm"),
        (describe("marlin"), "as marlin, not as gptq or gptq_v2"),
        (describe("gptq", bits=3), "to 3 bits, not to 4 or 8"),
        (describe("gptq", group_size=16), "in groups of 16"),
        (COMPRESSED | {"format": "float-quantized"}, "as float-quantized"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "rotated"),
        (group_with(input_activations={"num_bits": 8}), "so are its activations"),
        (group_with(weights={"num_bits": 4, "type": "float"}), "not to integers"),
    ],
)
def test_another_kind_is_left_to_another_engine_before_any_download(tmp_path, given, reason):
    AutoConfig.for_model("llama", quantization_config=given).save_pretrained(tmp_path)
    with pytest.raises(NeedsOtherEngineError, match=reason):
        load(tmp_path, OPTIONS)


def test_so_is_another_family_a_gpu_or_an_adapter(tmp_path, checkpoint):
    AutoConfig.for_model("phimoe", quantization_config=describe("awq")).save_pretrained(tmp_path)
    with pytest.raises(NeedsOtherEngineError, match=r"\(AWQ int4\), and this 'phimoe'"):
        load(tmp_path, OPTIONS)
    packed, _ = save_packed(checkpoint("llama"), tmp_path, "awq")
    with pytest.raises(NeedsOtherEngineError, match="only on a CPU"):
        load(packed, LoadOptions(torch.device("cuda"), KERNEL_DIR))
    with pytest.raises(NeedsOtherEngineError, match="adapter cannot be merged"):
        load(packed, OPTIONS, Adapter(save_tiny_adapter(tmp_path / "lora", packed)))


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors: tensors.pop(f"{UP}.scales"), f"its {UP} lacks its scales"),
        (lambda tensors: tensors.pop(f"{UP}.qweight"), f"it has no {UP}.weight"),
        (lambda tensors: tensors.pop("lm_head.weight"), "it has no lm_head.weight"),
        (lambda tensors: tensors[f"{UP}.scales"].div_(0), f"^its {UP} has scales that are no n"),
        (None, "its model.safetensors does not load"),
    ],
)
def test_a_damaged_checkpoint_gets_one_line(tmp_path, checkpoint, change, reason):
    packed, _ = save_packed(checkpoint("llama"), tmp_path, "awq")
    if change:
        rewrite(packed, change)
    else:
        (packed / "model.safetensors").write_bytes((packed / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UnsupportedModelError, match=reason) as refusal:
        load(packed, OPTIONS)
    assert not isinstance(refusal.value, NeedsOtherEngineError)
    assert "\n" not in str(refusal.value)


def test_a_quantization_config_that_makes_no_sense_gets_one_line(tmp_path):
    given = COMPRESSED | {"config_groups": {}}
    AutoConfig.for_model("llama", quantization_config=given).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match="its quantization_config is unusable"):
        load(tmp_path, OPTIONS)
