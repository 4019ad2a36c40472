"""A mixture's experts load one by one, from every layout and in every kind of weights."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.packed_models import save_packed
from tests.tiny_models import MIXTURES, save_as_published, save_tiny_adapter, save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, Reference, logits_of, random_prompt
from tokenspool.commands.server.plan import footprint
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.loading import weights
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load, open_checkpoint, prepare
from tokenspool.workers.engine.models import fused
from tokenspool.workers.engine.models.meta import META

OPTIONS = LoadOptions(CPU, KERNEL_DIR)
PLAIN = replace(OPTIONS, kernels="plain")
TOKENS = random_prompt(12)


@pytest.fixture
def published(checkpoint, tmp_path):
    return lambda name: save_as_published(shutil.copytree(checkpoint(name), tmp_path / name))


def assert_same_logits(loaded, expected):
    torch.testing.assert_close(logits_of(loaded, TOKENS), expected, atol=1e-3, rtol=0)


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", MIXTURES)
def test_a_published_checkpoint_loads_with_no_room_for_a_copy(
    published, reference_of, monkeypatch, family
):
    folder = published(family)
    monkeypatch.setattr(weights, "HostMeter", lambda: SimpleNamespace(free=lambda: 0))
    loaded = load(folder, OPTIONS)
    assert (loaded.model.name, loaded.model.kernels.name.split()[0]) == ("fused", "native")
    assert_same_logits(loaded, reference_of(family).logits(TOKENS))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
def test_on_their_way_to_a_gpu_all_weights_are_maps_of_the_file(published, family):
    folder = published(family)
    model = open_checkpoint(folder).read(torch.bfloat16, META)
    maps = re.findall(
        rf"(\w+)-(\w+) .*{re.escape(str(folder))}", Path("/proc/self/maps").read_text()
    )
    spans = [range(int(start, 16), int(stop, 16)) for start, stop in maps]
    assert all(any(each.data_ptr() in span for span in spans) for each in model.parameters())


def test_kernels_that_stack_experts_get_each_layer_s_once(checkpoint, reference_of, monkeypatch):
    counts = []

    def stack(_, experts):
        counts.append(len(experts))
        return tuple(experts)

    monkeypatch.setattr(PlainKernels, "stack", stack, raising=False)
    monkeypatch.setattr(fused, "StacksExperts", PlainKernels)
    assert_same_logits(load(checkpoint("olmoe"), PLAIN), reference_of("olmoe").logits(TOKENS))
    assert counts == [6, 6]


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("olmoe", lambda all: all.pop("model.layers.1.mlp.experts.4.up_proj.weight"), "4.up_proj"),
        (
            "granitemoe",
            lambda all: all["model.layers.0.block_sparse_moe.input_linear.weight"].resize_(9),
            "experts are no stacks of matrices",
        ),
    ],
)
def test_a_missing_or_misshapen_expert_is_named(published, family, change, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        load(rewrite(published(family), change), OPTIONS)


def test_a_step_is_sized_by_the_experts_that_a_token_goes_through(checkpoint, reference_of):
    folder, original = checkpoint("mixtral"), reference_of("mixtral").model
    idle = 2 * (6 - 2) * 3 * 64 * 96
    active = sum(each.numel() for each in original.parameters()) - idle
    assert load(folder, PLAIN).parameters == active
    assert footprint.of_model(str(folder), None, "auto").parameters == active


def test_an_adapter_for_an_expert_is_merged_and_one_for_a_router_refused(tmp_path):
    base = save_as_published(save_tiny_model(tmp_path / "base", "mixtral", intermediate_size=64))
    module = "model.layers.1.block_sparse_moe.experts.2.w3"
    lora = save_tiny_adapter(tmp_path / "lora", base, module=module)
    b, a = (
        load_file(lora / "adapter_model.safetensors")[
            f"base_model.model.{module}.lora_{part}.weight"
        ]
        for part in "BA"
    )
    loaded = load(base, OPTIONS, Adapter(lora))
    before = Reference(base).logits(TOKENS)
    rewrite(base, lambda tensors: tensors[f"{module}.weight"].add_(2 * b @ a))
    after = Reference(base).logits(TOKENS)
    assert not torch.allclose(after, before, atol=0.01)
    assert_same_logits(loaded, after)
    router = save_tiny_adapter(lora, base, module="model.layers.0.block_sparse_moe.gate")
    with pytest.raises(UnsupportedModelError, match=r"adapter for .*\.gate .* cannot be merged"):
        load(base, OPTIONS, Adapter(router))


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("qwen2_moe", "int4"),
        ("qwen3_moe", "int8"),
        ("granitemoeshared", "int4"),
        ("gpt_oss", "int8"),
    ],
)
def test_quantizing_leaves_only_routers_in_floats_and_the_plan_has_the_size(
    checkpoint, reference_of, family, quantize
):
    folder, options = checkpoint(family), replace(OPTIONS, quantize=quantize)
    model = prepare(open_checkpoint(folder), options)[0].read(torch.float32, CPU)
    floats = {name.split(".")[-2] for name, each in model.named_parameters() if each.ndim > 1}
    assert floats in ({"gate", "shared_expert_gate"}, {"gate"}, {"router"})
    loaded, expected = load(folder, options), reference_of(family).logits(TOKENS)
    assert loaded.model.kernels.name.startswith("native")
    errors = (logits_of(loaded, TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < {"int8": 0.1, "int4": 0.4}[quantize]
    plan = footprint.of_model(str(folder), None, "auto", quantize=quantize)
    assert plan.weights_bytes == loaded.weights_bytes


@pytest.mark.parametrize(
    ("family", "kind", "wanted"),
    [
        ("qwen2_moe", "awq", "_proj.weight"),
        (
            "mixtral",
            "compressed",
            ("_proj.weight", "w1.weight", "w2.weight", "w3.weight", "gate.weight"),
        ),
    ],
)
def test_packed_experts_give_the_logits_of_the_floats(published, tmp_path, family, kind, wanted):
    packed, dense = save_packed(published(family), tmp_path, kind, wanted=wanted, sym=kind != "awq")
    assert_same_logits(load(packed, PLAIN), Reference(dense).logits(TOKENS))
    native = load(packed, OPTIONS)
    assert native.model.kernels.name.startswith("native")


def save_mxfp4(original, folder, exponents=(119, 124)):
    """Write random experts as gpt-oss has them, and the floats that transformers reads in them."""
    packed, dense = (shutil.copytree(original, folder / name) for name in ("packed", "dense"))
    tensors, floats = (load_file(original / "model.safetensors") for _ in range(2))
    dice = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=dice, dtype=torch.uint8)
        scales = torch.randint(*exponents, shape, generator=dice, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, packed / "model.safetensors", {"format": "pt"})
    save_file(floats, dense / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, dense


def test_gpt_oss_s_mxfp4_is_read_without_loss_for_every_scale_that_float16_has(
    checkpoint, tmp_path
):
    folders = save_mxfp4(checkpoint("gpt_oss"), tmp_path, (104, 144))
    packed, dense = (open_checkpoint(each).read(torch.float32, CPU) for each in folders)
    for name, floats in dense.model.layers[0].mlp.experts.named_parameters():
        if name.endswith("weight"):
            weight = packed.model.layers[0].mlp.experts.get_submodule(name[:-7]).weight
            assert torch.equal(weight.floats(0, weight.outputs), floats)


def test_gpt_oss_runs_from_mxfp4_on_a_cpu_alone(checkpoint, tmp_path):
    packed, dense = save_mxfp4(checkpoint("gpt_oss"), tmp_path)
    exact = load(packed, replace(PLAIN, dtype="float32"))
    assert_same_logits(exact, Reference(dense).logits(TOKENS))
    native = load(packed, OPTIONS)
    assert native.model.kernels.dtype == torch.bfloat16
    assert (native.quantization, native.model.kernels.name.split()[0]) == ("MXFP4", "native")
    assert footprint.of_model(str(packed), None, "auto").weights_bytes == native.weights_bytes
    with pytest.raises(NeedsOtherEngineError, match=r"\(MXFP4\), which run here only on a CPU"):
        load(packed, replace(OPTIONS, device=torch.device("cuda")))
    rewrite(packed, lambda all: all["model.layers.0.mlp.experts.down_proj_scales"].fill_(144))
    with pytest.raises(UnsupportedModelError, match="down_proj has scales that are no numbers, or"):
        load(packed, OPTIONS)


@pytest.mark.slow
def test_the_real_granite_gives_transformers_own_logits(checkpoint):
    folder = checkpoint("granite-3.1")
    expected = Reference(folder).logits(TOKENS)
    loaded = load(folder, replace(OPTIONS, dtype="float32"))
    assert (loaded.model.name, loaded.model.kernels.name.split()[0]) == ("fused", "native")
    assert_same_logits(loaded, expected)
