"""What loads, on which kernels, and what is refused."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny_models import EOS_ID, SIZES, save_as_published, save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, Reference, Rig, random_prompt, tokens_of
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.loading import weights
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load

OPTIONS = LoadOptions(CPU, KERNEL_DIR)
HYBRID = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("lfm2", HYBRID, r"state-space or other layers \(conv\)"),
        ("mamba", {}, "state-space"),
        ("jamba", {}, "state-space"),
        ("t5", {}, "encoder-decoder"),
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("mistral3", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ("paligemma", {}, "does not run apart from the rest"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantized"),
        ("bert", {}, "'bert' is an encoder"),
        ("vit", {}, "not a causal language model"),
        ("rwkv", {}, "does not take another attention function"),
    ],
)
def test_a_refusal_names_its_reason_before_any_weight_is_read(tmp_path, family, config, reason):
    AutoConfig.for_model(family, **config).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=reason):
        load(tmp_path, OPTIONS)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("config.json", "config.json is unusable"), ("model.safetensors", "weights do not load")],
)
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_a_missing_or_damaged_file_is_refused_in_one_line(tmp_path, name, reason, damage):
    damage(save_tiny_model(tmp_path) / name)
    with pytest.raises(UnsupportedModelError, match=reason) as refusal:
        load(tmp_path, OPTIONS)
    assert "\n" not in str(refusal.value)


def test_a_missing_weight_is_named_and_not_made_up(tmp_path):
    tensors = load_file(save_tiny_model(tmp_path / "whole") / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, save_tiny_model(tmp_path / "part") / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match=r"lacks 1 weights.*layers\.1\.mlp\.up_proj"):
        load(tmp_path / "part", OPTIONS)


def test_loading_prints_nothing(checkpoint, capfd):
    load(checkpoint("gpt2"), OPTIONS)
    assert capfd.readouterr() == ("", "")


def test_the_loaded_model_knows_its_sizes(checkpoint):
    loaded = load(checkpoint("padded"), OPTIONS)
    tensors = load_file(checkpoint("padded") / "model.safetensors")
    assert (loaded.context_length, loaded.vocabulary_size) == (2048, 400)
    assert loaded.weights_bytes == sum(each.nbytes for each in tensors.values())
    layers, heads, head_size = 2, 2, 16
    assert loaded.kv.per_token == layers * heads * 2 * head_size * 4


@pytest.mark.parametrize(
    ("stored", "asked", "dtype", "kernels"),
    [
        ("float32", "auto", torch.float32, "native"),
        ("float16", "auto", torch.bfloat16, "native"),
        ("float32", "bfloat16", torch.bfloat16, "native"),
        ("float32", "float16", torch.float16, "plain"),
    ],
)
def test_the_type_and_kernels_follow_the_checkpoint(tmp_path, stored, asked, dtype, kernels):
    chosen = Rig(save_tiny_model(tmp_path, dtype=stored), dtype=asked).model.kernels
    assert (chosen.dtype, chosen.name.split()[0]) == (dtype, kernels)


def test_unknown_kernels_are_refused_with_those_that_run(checkpoint):
    with pytest.raises(UnsupportedModelError, match=r"--kernels sse9 .*portable, plain"):
        Rig(checkpoint("llama"), "sse9")


def test_without_a_compiler_plain_kernels_serve_with_a_notice(rig, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    loaded = load(rig.folder, LoadOptions(CPU, tmp_path))
    assert loaded.model.kernels.name == "plain torch"
    (notice,) = caplog.messages
    assert "slower plain torch kernels" in notice
    assert "install gcc or clang" in notice


def test_wrong_native_kernels_give_way_to_plain_ones(rig, monkeypatch, caplog):
    spec = JobSpec(random_prompt(5), 5)
    expected = tokens_of(rig.alone(spec))
    linear = NativeKernels.linear
    monkeypatch.setattr(
        NativeKernels, "linear", lambda self, w, *more: linear(self, w * 1.01, *more)
    )
    fallen_back = Rig(rig.folder)
    assert fallen_back.model.kernels.name == "plain torch"
    assert "self-check failed on the native" in caplog.text
    assert tokens_of(fallen_back.alone(spec)) == expected


LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("family", "config", "stated", "context"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, 256, 64),
        ("qwen3", {"rope_parameters": YARN}, 20, 64),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 64, 64),
    ],
    ids=["longrope", "yarn", "dynamic"],
)
def test_scaled_rope_is_served_as_far_as_its_frequencies_stay_the_same(
    tmp_path, family, config, stated, context
):
    rig = Rig(save_tiny_model(tmp_path, family, context=stated, **config))
    assert rig.loaded.context_length == context
    spec = JobSpec(random_prompt(context - 6), 6)
    assert tokens_of(rig.alone(spec)) == Reference(tmp_path).greedy(spec.prompt, 6)


@pytest.mark.parametrize(
    ("wrapper", "family", "tied", "forward"),
    [
        ("mistral3", "mistral", False, "fused"),
        ("gemma3", "gemma3_text", True, "fused"),
        pytest.param("mistral3", "mistral", True, "fused", marks=pytest.mark.slow),
        pytest.param("mistral3", "ministral3", False, "transformers", marks=pytest.mark.slow),
        pytest.param("llava", "llama", False, "fused", marks=pytest.mark.slow),
    ],
)
def test_the_text_model_inside_a_model_of_images_is_served(
    tmp_path, wrapper, family, tied, forward
):
    inner = Reference(save_tiny_model(tmp_path, family)).model
    tower = "siglip_vision_model" if wrapper == "gemma3" else "pixtral"
    vision = {"model_type": tower, "image_size": 16, "patch_size": 8} | SIZES
    config = AutoConfig.for_model(
        wrapper, text_config=inner.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.lm_head.load_state_dict(inner.lm_head.state_dict())
    whole.model.language_model.load_state_dict(inner.model.state_dict())
    whole.save_pretrained(tmp_path)
    rig, prompt = Rig(tmp_path), random_prompt(12, 1)
    assert rig.model.name == forward
    (output,) = rig.alone(JobSpec(prompt, 1, logprobs=0))
    best = whole(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max(0)
    assert output.token == best.indices
    assert output.logprobs.logprob == pytest.approx(best.values.item(), abs=1e-3)
    assert describe_model(tmp_path, "tiny", 300).identity.eos_ids == [EOS_ID]


def test_what_loading_would_copy_is_refused_with_the_numbers_if_the_host_lacks_room(
    tmp_path, checkpoint, monkeypatch
):
    mixture = save_tiny_model(
        tmp_path, "olmoe", num_experts=16, intermediate_size=128, clip_qkv=8.0
    )
    save_as_published(mixture)
    monkeypatch.setattr(weights, "HostMeter", lambda: SimpleNamespace(free=lambda: 2**20))
    with pytest.raises(NeedsOtherEngineError, match=r"copies 3 MiB of experts .* 1 MiB is free"):
        load(mixture, OPTIONS)
    monkeypatch.setattr(weights, "HostMeter", lambda: SimpleNamespace(free=lambda: 0))
    with pytest.raises(NeedsOtherEngineError, match="weights that change their type"):
        Rig(checkpoint("gpt2"), dtype="bfloat16")
    assert load(checkpoint("gpt2"), OPTIONS), "it stays a map of its file"
