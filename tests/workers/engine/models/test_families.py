"""Each family's description gives transformers' logits, on every set of kernels for a CPU."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.tiny_models import MIXTURES, save_tiny_adapter, save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, random_prompt
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cpu.build import runnable_sets
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, choose_dtype, load
from tokenspool.workers.engine.loading.weights import read_weights
from tokenspool.workers.engine.models.families import FAMILIES
from tokenspool.workers.engine.models.fused import FusedModel, can_fuse

SETS = {each.name: each for each in runnable_sets()}
# Longer than the tiny models' window.
TOKENS, PAGES = random_prompt(45), [2, 0, 1]


@cache
def kernels_named(name, dtype=torch.float32):
    if name == "plain":
        return PlainKernels(CPU, dtype)
    return NativeKernels(SETS[name], dtype, 3, KERNEL_DIR)


@torch.no_grad()
def logits_of(model, stops, mate=()):
    """Compute TOKENS in steps that end at `stops`, each after a stranger's chunk if given."""
    model.allocate(len(PAGES) + 1)
    others, rows = [Chunk(mate, 0, [len(PAGES)], True)] if mate else [], []
    for start, stop in zip([0, *stops], [*stops, len(TOKENS)], strict=True):
        chunk = Chunk(TOKENS[start:stop], start, PAGES, False, range(start, stop))
        rows.append(model.forward(StepBatch([*others, chunk]))[len(others) :])
    return torch.cat(rows)


@pytest.mark.parametrize("kernels", [*SETS, "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_logit_is_transformers_own(checkpoint, reference_of, family, kernels):
    model = FusedModel(read_weights(checkpoint(family), torch.float32), kernels_named(kernels))
    expected = reference_of(family).logits(TOKENS)
    torch.testing.assert_close(logits_of(model, [30, 43, 44]), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "phi3", "granite", *MIXTURES])
def test_no_bit_of_a_logit_depends_on_chunks_or_batch_mates(checkpoint, family):
    kernels = kernels_named(next(iter(SETS)), torch.bfloat16)
    model = FusedModel(read_weights(checkpoint(family), torch.bfloat16), kernels)
    alone = logits_of(model, [])
    assert torch.equal(logits_of(model, [1, 2, 21, 44], mate=random_prompt(13, 1)), alone)
    assert torch.equal(logits_of(model, range(1, len(TOKENS))), alone)


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("gemma2", {"hidden_activation": "gelu"}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("olmoe", {"clip_qkv": 8.0}),
        ("gpt_oss", {"swiglu_limit": 6.0}),
    ],
)
def test_a_variant_that_no_kernel_computes_is_left_to_the_general_pass(family, variant):
    assert can_fuse(AutoConfig.for_model(family))
    assert not can_fuse(AutoConfig.for_model(family, **variant))


def test_an_adapter_may_give_a_bias_to_one_part_of_a_merged_layer(tmp_path, checkpoint):
    base, module = checkpoint("gemma"), "model.layers.0.self_attn.q_proj"
    file = save_tiny_adapter(tmp_path, base, module=module) / "adapter_model.safetensors"
    bias = {f"base_model.model.{module}.lora_B.bias": torch.ones(64)}
    save_file(load_file(file) | bias, file)
    merged = read_weights(base, torch.float32)
    Adapter(tmp_path).merge_into(merged)
    model = load(base, LoadOptions(CPU, KERNEL_DIR), Adapter(tmp_path)).model
    assert model.name == "fused"
    expected = merged(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits_of(model, []), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "stored", "has_bfloat16", "chosen"),
    [
        ("gemma3_text", "bfloat16", False, torch.float32),
        ("gemma3_text", "float16", True, torch.bfloat16),
        ("gemma2", "bfloat16", False, torch.float16),
    ],
)
def test_gemma_3_is_kept_out_of_float16(monkeypatch, family, stored, has_bfloat16, chosen):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    config = AutoConfig.for_model(family, dtype=stored)
    assert choose_dtype(config, "auto", torch.device("cuda")) == chosen


def test_a_model_that_overflows_float16_is_refused_with_the_type_that_serves_it(tmp_path):
    file = save_tiny_model(tmp_path, "gemma2") / "model.safetensors"
    huge = {"model.layers.0.post_feedforward_layernorm.weight": torch.full((64,), 6e4)}
    save_file(load_file(file) | huge, file, {"format": "pt"})
    with pytest.raises(UnsupportedModelError, match=r"overflow float16.*--dtype float32"):
        load(tmp_path, LoadOptions(CPU, KERNEL_DIR, "float16"))
    assert load(tmp_path, LoadOptions(CPU, KERNEL_DIR, "float32", "plain")).model.name == "fused"
