"""FP8 from `--quantize` and from checkpoints, computed by the plain kernels as a GPU would."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.tiny_models import save_as_published, save_tiny_adapter, save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, Reference, logits_of, random_prompt
from tokenspool.commands.server.plan import footprint
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load, open_checkpoint, prepare
from tokenspool.workers.engine.quantization import fp8

PLAIN = LoadOptions(CPU, KERNEL_DIR, kernels="plain")
FP8 = replace(PLAIN, quantize="fp8")
GPU = torch.device("cuda")
TOKENS = random_prompt(12)
E4M3 = torch.float8_e4m3fn


def compressed(strategy, kind="float-quantized", **weights):
    described = {"num_bits": 8, "type": "float", "strategy": strategy} | weights
    group = {"weights": described, "input_activations": described | {"strategy": "token"}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"a": group}}


def save_fp8(original, folder, described, scale_shape, left_out=()):
    """Write `folder`/packed, and the floats that it means as `folder`/dense. Return both."""
    packed, dense = (shutil.copytree(original, folder / name) for name in ("packed", "dense"))
    tensors, floats = (load_file(original / "model.safetensors") for _ in range(2))
    for name in floats:
        if name.endswith("_proj.weight") and not any(each in name for each in left_out):
            largest = floats[name].abs().amax(1 if -1 in scale_shape else (0, 1), keepdim=True)
            tensors[name] = (floats[name] / (largest / 448)).clamp(-448, 448).to(E4M3)
            tensors[f"{name}_scale"] = (largest / 448).view(scale_shape)
            tensors[name.replace("weight", "input_scale")] = torch.ones(())
            floats[name] = tensors[name].float() * (largest / 448)
    save_file(tensors, packed / "model.safetensors", {"format": "pt"})
    save_file(floats, dense / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    return packed, dense


def matrices(model):
    weights = {path: getattr(module, "weight", None) for path, module in model.named_modules()}
    return {path: each for path, each in weights.items() if isinstance(each, fp8.Fp8Weight)}


def usual_error(loaded, expected):
    return ((logits_of(loaded, TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)).median()


def test_the_plain_product_rounds_each_row_of_inputs_with_its_own_scale():
    codes = torch.tensor([[1.0, 0, 0], [0, 2, 0], [0, 0, -3]]).to(E4M3)
    linear = PlainKernels(CPU, torch.float32).fp8_linear(
        codes, torch.tensor([1, 1, 0.5]), torch.ones(3)
    )
    # With three bits after the first, 17.2 is 18 and 100.5 is 104.
    x = torch.tensor([[448, 17.2, 100.5], [448 / 64, 17.2 / 64, 100.5 / 64], [0, 0, 0]])
    expected = torch.tensor([448, 36, -156]) * torch.tensor([1, 1 / 64, 0])[:, None] + 1
    torch.testing.assert_close(linear(x), expected)


@pytest.mark.parametrize("name", ["llama3", "phi3", "qwen2_moe", "granitemoe", "gpt_oss"])
def test_quantizing_keeps_the_logits_close_and_the_plan_has_the_size(
    checkpoint, reference_of, name
):
    loaded = load(checkpoint(name), FP8)
    assert loaded.quantization == "fp8"
    assert 0.01 < usual_error(loaded, reference_of(name).logits(TOKENS)) < 0.3
    plan = footprint.of_model(str(checkpoint(name)), None, "auto", None, "fp8")
    assert (plan.weights_bytes, plan.quantization) == (loaded.weights_bytes, "fp8")


def test_the_embedding_the_head_and_routers_stay_in_floats(tmp_path):
    save_tiny_model(tmp_path, "qwen2_moe", vocab_size=400)
    model = prepare(open_checkpoint(tmp_path), FP8)[0].read(torch.float32, CPU)
    floats = {name.split(".")[-2] for name, each in model.named_parameters() if each.ndim > 1}
    assert floats == {"embed_tokens", "lm_head", "gate", "shared_expert_gate"}


def test_a_matrix_is_rounded_once_and_only_when_a_device_asks(checkpoint, monkeypatch):
    rounded, sound = [], fp8.to_fp8
    monkeypatch.setattr(fp8, "to_fp8", lambda rows: rounded.append(rows) or sound(rows))
    source = prepare(open_checkpoint(checkpoint("llama")), FP8)[0].read(torch.float32, CPU)
    assert not rounded
    weight = source.model.layers[0].mlp.up_proj.weight
    assert weight.read(CPU) is weight.read(CPU)
    assert [each.shape for each in rounded] == [(96, 64)]


def test_an_adapter_is_merged_before_the_rounding(tmp_path, checkpoint):
    adapter, path = (
        Adapter(save_tiny_adapter(tmp_path, checkpoint("llama"))),
        "model.layers.0.self_attn.o_proj",
    )
    merged = open_checkpoint(checkpoint("llama")).read(torch.float32, CPU)
    adapter.merge_into(merged)
    model = prepare(open_checkpoint(checkpoint("llama")), FP8, adapter)[0].read(torch.float32, CPU)
    found, expected = matrices(model)[path].read(CPU).floats(), merged.get_submodule(path).weight
    assert (found - expected).norm() < 0.04 * expected.norm()
    assert (
        load(checkpoint("llama"), FP8, adapter).weights_bytes
        == load(checkpoint("llama"), FP8).weights_bytes
    )


@pytest.mark.parametrize(
    ("name", "described", "scale_shape", "left_out"),
    [
        ("llama3", {"quant_method": "fp8", "activation_scheme": "static"}, (), ()),
        ("phi3", compressed("tensor", "naive-quantized"), (1,), ()),
        ("qwen2_moe", compressed("channel") | {"ignore": ["re:.*down_proj"]}, (-1, 1), ["down"]),
        (
            "llama",
            {
                "quant_method": "fbgemm_fp8",
                "modules_to_not_convert": ["model.layers.0.mlp.down_proj"],
            },
            (-1, 1),
            ["0.mlp.down"],
        ),
    ],
)
def test_a_checkpoint_s_codes_and_scales_are_kept_and_the_plan_has_the_size(
    tmp_path, checkpoint, name, described, scale_shape, left_out
):
    original = save_as_published(shutil.copytree(checkpoint(name), tmp_path / "original"))
    packed, dense = save_fp8(original, tmp_path, described, scale_shape, left_out)
    source, expected = (
        open_checkpoint(packed).read(torch.float32, CPU),
        Reference(dense).logits(TOKENS),
    )
    torch.testing.assert_close(
        source(torch.tensor([TOKENS])).logits[0], expected, atol=1e-3, rtol=0
    )
    loaded = load(packed, PLAIN)
    assert loaded.quantization == "fp8"
    assert 0.01 < usual_error(loaded, expected) < 0.2
    stored = sum(
        each.numel() * (1 if each.dtype == E4M3 else 4)
        for key, each in load_file(packed / "model.safetensors").items()
        if "scale" not in key
    )
    scales = 4 * sum(each.outputs for each in matrices(source).values())
    (packed / "model.safetensors").unlink()
    plan = footprint.of_model(str(packed), None, "auto", None)
    assert plan.weights_bytes == loaded.weights_bytes == stored + scales


@pytest.mark.parametrize(
    ("described", "reason"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "a scale for each block"),
        (compressed("block"), "a scale for each block"),
        (compressed("channel", "naive-quantized", type="int"), "but not to FP8"),
    ],
)
def test_other_scales_are_left_to_another_engine_before_any_download(tmp_path, described, reason):
    AutoConfig.for_model("llama", quantization_config=described).save_pretrained(tmp_path)
    with pytest.raises(NeedsOtherEngineError, match=reason):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda scale: None, "lacks its weight_scale"),
        (lambda scale: scale / 0, "has scales that are no numbers"),
        (lambda scale: torch.ones(2, 2), "has neither one scale nor one for each output"),
    ],
)
def test_a_matrix_with_wrong_scales_is_named(tmp_path, checkpoint, change, reason):
    packed, _ = save_fp8(checkpoint("llama"), tmp_path, {"quant_method": "fp8"}, ())
    tensors = {name: each.clone() for name, each in load_file(packed / "model.safetensors").items()}
    name = "model.layers.1.mlp.up_proj.weight_scale"
    if (scale := change(tensors.pop(name))) is not None:
        tensors[name] = scale
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match=f"1.mlp.up_proj {reason}"):
        load(packed, PLAIN)


def test_a_device_without_fp8_is_refused_before_any_download(tmp_path, monkeypatch):
    AutoConfig.for_model("llama").save_pretrained(tmp_path / "floats")
    AutoConfig.for_model("llama", quantization_config=compressed("channel")).save_pretrained(
        tmp_path
    )
    floats, stored = open_checkpoint(tmp_path / "floats"), open_checkpoint(tmp_path)
    capabilities = [(8, 9), (8, 6)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    new = LoadOptions(GPU, KERNEL_DIR)
    assert prepare(floats, replace(new, quantize="fp8"))[0].quantization == "fp8"
    assert prepare(stored, new)[0] is stored
    for options, words in [
        (replace(new, device=CPU), "only on a GPU of compute capability 8.9"),
        (replace(new, more_devices=(torch.device("cuda:1"),)), "GPU 1 has 8.6"),
    ]:
        with pytest.raises(NeedsOtherEngineError, match=words):
            prepare(stored, options)
        with pytest.raises(UnsupportedModelError, match=f"--quantize fp8 .*{words}") as refusal:
            prepare(floats, replace(options, quantize="fp8"))
        assert not isinstance(refusal.value, NeedsOtherEngineError)


@pytest.mark.parametrize("fault", [lambda scales: scales * 1.3, lambda scales: scales.flip(0)])
def test_the_self_check_allows_for_the_rounding_and_for_no_wrong_scales(
    checkpoint, monkeypatch, fault
):
    options, sound = replace(FP8, dtype="bfloat16"), PlainKernels.fp8_linear
    assert load(checkpoint("qwen3"), options)
    monkeypatch.setattr(
        PlainKernels,
        "fp8_linear",
        lambda own, codes, scales, *more: sound(own, codes, fault(scales), *more),
    )
    with pytest.raises(UnsupportedModelError, match="from transformers'"):
        load(checkpoint("qwen3"), options)


@pytest.mark.parametrize("name", ["llama", "qwen2_moe"])
def test_codes_that_config_json_does_not_describe_are_not_read_as_weights(
    tmp_path, checkpoint, name
):
    # NVIDIA's checkpoints describe theirs in hf_quant_config.json.
    packed, dense = save_fp8(checkpoint(name), tmp_path, {}, ())
    shutil.copy(dense / "config.json", packed)
    with pytest.raises(NeedsOtherEngineError, match=r"_proj.weight is quantized \(float8_e4m3fn"):
        load(packed, PLAIN)
