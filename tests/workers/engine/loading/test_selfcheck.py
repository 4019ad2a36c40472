"""The self-check passes rounding, and fails planted faults."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny_models import save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR
from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.loading import loader, selfcheck
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load
from tokenspool.workers.engine.models import fused, general

WEIGHTS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
    "int4": {"dtype": "bfloat16", "quantize": "int4"},
}


def kernels_for(folder, weights="bfloat16", kernels="auto"):
    options = LoadOptions(CPU, KERNEL_DIR, kernels=kernels, **WEIGHTS[weights])
    return load(folder, options).model.kernels


def assert_every_set_fails(folder, weights="bfloat16", words="differs? from transformers'"):
    with pytest.raises(UnsupportedModelError, match=f"failed on the plain torch .*{words}"):
        kernels_for(folder, weights)


def in_layers(change):
    def plant(monkeypatch, sound=fused._convert):
        monkeypatch.setattr(fused, "_convert", lambda *given: change(sound(*given)))

    return plant


def in_attention(**changes):
    def change(layer):
        own = {name: how(getattr(layer.attention, name)) for name, how in changes.items()}
        return replace(layer, attention=replace(layer.attention, **own))

    return in_layers(change)


def in_forward(wrong):
    def plant(monkeypatch, sound=fused.FusedModel.forward):
        def forward(model, batch):
            return wrong(lambda batch: sound(model, batch), batch)

        monkeypatch.setattr(fused.FusedModel, "forward", forward)

    return plant


def is_decode(batch):
    return len(batch.tokens) == len(batch.spans)


def positions_by_row(forward, batch):
    batch.positions.copy_(torch.arange(len(batch.tokens)))
    return forward(batch)


def decode_one_place_on(forward, batch):
    batch.positions.add_(int(is_decode(batch)))
    return forward(batch)


def pages_of_the_first_sequence(forward, batch):
    first, *others = batch._chunks
    shared = [each._replace(pages=first.pages, window_pages=first.window_pages) for each in others]
    return forward(StepBatch([first, *shared]))


def one_row_of_logits(forward, batch):
    logits = forward(batch)
    logits[0] *= 1.3 if is_decode(batch) else 1
    return logits


def in_embedding(monkeypatch, sound=fused.DecoderEnds):
    monkeypatch.setattr(fused, "DecoderEnds", lambda **e: sound(**e | {"embedding_scale": 1.1}))


FAULTS = {
    "positions by row": in_forward(positions_by_row),
    "a decode's position": in_forward(decode_one_place_on),
    "no RoPE": in_layers(lambda layer: replace(layer, rope=range(0))),
    "no window": in_attention(window=lambda _: 0),
    "a window in every layer": in_attention(window=lambda _: 4096),
    "another sequence's pages": in_forward(pages_of_the_first_sequence),
    "the attention's scale": in_attention(scale=lambda scale: scale * 1.15),
    "the residual's scale": in_layers(lambda layer: replace(layer, residual_scale=1.1)),
    "the embedding's scale": in_embedding,
    "the logits' scale": in_forward(lambda forward, batch: forward(batch) * 1.1),
    "one row of logits": in_forward(one_row_of_logits),
}


def in_mixture(**changes):
    def change(layer):
        own = {name: how(layer.mlp) for name, how in changes.items()}
        return replace(layer, mlp=replace(layer.mlp, **own))

    return in_layers(change)


MIXTURE_FAULTS = {
    "an expert too few": in_mixture(chosen=lambda mixture: mixture.chosen - 1),
    "experts out of order": in_mixture(experts=lambda mixture: mixture.experts[::-1]),
    "weights that are renormalized": in_mixture(renormalizes=lambda _: True),
    "no shared expert": in_mixture(shared=lambda _: None, shared_gate=lambda _: None),
    "no gate on the shared expert": in_mixture(shared_gate=lambda _: None),
}


def save_qwen2(folder, bias=None, layers=3):
    """A third layer has a window beyond any test's length. The first may have huge biases."""
    sizes = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": layers}
    window = {"use_sliding_window": True, "max_window_layers": 2, "sliding_window": 4096}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    save_tiny_model(folder, "qwen2", rope_parameters=rope, **sizes | window)
    tensors = load_file(folder / "model.safetensors")
    for part in "qk" if bias else "":
        biases = tensors[f"model.layers.0.self_attn.{part}_proj.bias"]
        biases.view(-1, 128)[:, [61, 63, 126, 127]] = bias
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return save_qwen2(tmp_path_factory.mktemp("usual"))


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory):
    """As in real ones, the first layer's biases make the last bits of q and k count."""
    return save_qwen2(tmp_path_factory.mktemp("sensitive"), bias=100)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its attention is soft, so that it leaves the experts a fair share of each layer's change."""
    folder = tmp_path_factory.mktemp("mixture")
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    tensors = load_file(save_tiny_model(folder, "qwen2_moe", **sizes) / "model.safetensors")
    for name in (name for name in tensors if "q_proj" in name or "o_proj" in name):
        tensors[name] *= 0.3
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("weights", ["bfloat16", "int4"])
@pytest.mark.parametrize("fault", MIXTURE_FAULTS)
@pytest.mark.slow
def test_a_planted_fault_in_a_mixture_fails(mixture, monkeypatch, weights, fault):
    MIXTURE_FAULTS[fault](monkeypatch)
    assert_every_set_fails(mixture, weights)


def test_rounding_that_often_chooses_another_expert_fails_no_kernels(tmp_path, monkeypatch):
    """The router's logits are so large that bfloat16 makes ties of them, and float32 does not."""
    sizes = {"num_local_experts": 16, "num_experts_per_tok": 1, "num_hidden_layers": 10}
    tensors = load_file(save_tiny_model(tmp_path, "gpt_oss", **sizes) / "model.safetensors")
    for bias in (each for name, each in tensors.items() if name.endswith("router.bias")):
        bias.fill_(200)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    far_off, without_ties = torch.zeros(2), selfcheck.Reference.without_ties

    def counting(reference, errors, *places):
        kept = without_ties(reference, errors, *places)
        far_off.add_((torch.stack([errors, kept]) > selfcheck.PART_ROOM).sum((1, 2)))
        return kept

    monkeypatch.setattr(selfcheck.Reference, "without_ties", counting)
    assert isinstance(kernels_for(tmp_path), NativeKernels)
    of_all_rows, of_those_judged = far_off
    assert of_all_rows > 20
    assert of_those_judged < of_all_rows / 3


@pytest.mark.parametrize("weights", WEIGHTS)
def test_sound_kernels_pass_without_a_word(usual, sensitive, mixture, caplog, weights):
    for folder in (usual, sensitive, mixture):
        assert isinstance(kernels_for(folder, weights), NativeKernels)
        assert isinstance(kernels_for(folder, weights, "plain"), PlainKernels)
    assert not caplog.text


@pytest.mark.parametrize("weights", ["bfloat16", "int4"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_planted_fault_fails(usual, monkeypatch, weights, fault):
    FAULTS[fault](monkeypatch)
    assert_every_set_fails(usual, weights)


@pytest.mark.parametrize("fault", ["no RoPE", "no window", "the attention's scale"])
def test_a_layer_that_rounding_moves_far_hides_no_fault(sensitive, monkeypatch, fault):
    FAULTS[fault](monkeypatch)
    assert_every_set_fails(sensitive)


def test_a_model_whose_every_layer_is_moved_so_far_is_refused_with_a_type_that_passes(tmp_path):
    save_qwen2(tmp_path, bias=100, layers=1)
    assert_every_set_fails(tmp_path, words="too far to check; use --dtype float32")
    assert isinstance(kernels_for(tmp_path, "float32"), NativeKernels)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
def test_a_real_model_passes_and_fails_with_its_attention_s_scale_a_sixth_off(
    checkpoint, monkeypatch, weights
):
    assert isinstance(kernels_for(checkpoint("smollm2"), weights), NativeKernels)
    in_attention(scale=lambda scale: scale * 7 / 6)(monkeypatch)
    assert_every_set_fails(checkpoint("smollm2"), weights)


def test_a_fault_in_only_the_long_sequence_of_a_gpu_fails(usual, monkeypatch):
    def one_place_on(forward, batch):
        batch.positions[-1] += is_decode(batch)
        return forward(batch)

    monkeypatch.setattr(selfcheck, "LENGTHS", selfcheck.GPU_LENGTHS)
    assert isinstance(kernels_for(usual), NativeKernels)
    in_forward(one_place_on)(monkeypatch)
    assert_every_set_fails(usual)


def test_a_layer_that_never_ran_fails(usual, monkeypatch):
    def without_the_last(kernels, ends, layers, pool, eps, sound=NativeKernels.decoder):
        return sound(kernels, ends, layers[:-1], pool[:-1], eps)

    monkeypatch.setattr(NativeKernels, "decoder", without_the_last)
    assert isinstance(kernels_for(usual), PlainKernels)


@pytest.mark.parametrize("wrong", [{"window": 0}, {"scale": 0.3}, {"sinks": None}], ids=str)
def test_a_fault_in_the_general_pass_of_a_mixture_fails(checkpoint, monkeypatch, wrong):
    assert isinstance(kernels_for(checkpoint("unfused_gpt_oss")), NativeKernels)
    sound = general.Attention
    monkeypatch.setattr(general, "Attention", lambda **given: sound(**given | wrong))
    assert_every_set_fails(checkpoint("unfused_gpt_oss"))


def test_values_that_are_no_numbers_fail(checkpoint, monkeypatch):
    forward = general.GeneralModel.forward
    monkeypatch.setattr(general.GeneralModel, "forward", lambda *given: forward(*given) * torch.nan)
    assert_every_set_fails(checkpoint("gpt2"), "float32", "no numbers")


def test_a_hybrid_that_its_config_hides_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "unsupported_reason", lambda config: None)
    save_tiny_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    assert_every_set_fails(tmp_path, "float32")
