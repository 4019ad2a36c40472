import random
import re

import numpy
import psutil
import pytest
import torch

from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, Reference, random_prompt
from tokenspool.errors import StartError
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.gguf.blocks import BLOCK_TYPES
from tokenspool.workers.engine.loading.gguf.config import MIXTURE_TYPES, MODEL_TYPES
from tokenspool.workers.engine.loading.loader import LoadOptions, load, open_checkpoint
from tokenspool.workers.engine.models import families
from tokenspool.workers.engine.models.config import context_length
from tokenspool.workers.engine.quantization import weight

PROMPT = random_prompt(40)
ORIGINAL = {"rope_theta": 5000.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2, 3], "long_factor": [9.0] * 4}
LINEAR = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 16}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 32.0} | ORIGINAL}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_parameters": {"full_attention": LINEAR}},
    ),
    "granite": ("granite", GRANITE | {"logits_scaling": 2.0}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "mixtral": ("mixtral", {}),
    "qwen2moe": ("qwen2_moe", {}),
    "qwen3moe": ("qwen3_moe", {"head_dim": 32}),
    "granitemoe": ("granitemoe", GRANITE | {"logits_scaling": 2.0, "tie_word_embeddings": True}),
    "olmoe": ("olmoe", {}),
    "gpt-oss": ("gpt_oss", {"sliding_window": 8, "context": 131072}),
    "phi3": ("phi3", {"sliding_window": 8}),
    "phi4": (
        "phi3",
        {
            "rope_parameters": LONGROPE | ORIGINAL | {"partial_rotary_factor": 0.5},
            "original_max_position_embeddings": 64,
        },
    ),
}


def tiny(folder, type_of=lambda name: "Q8_0", family="llama", config=None, **how):
    save_tiny_model(folder, family, **config or {})
    return save_as_gguf(folder, folder / "m.gguf", type_of, **how)


def loaded(file, kernels="plain", dtype="float32", device=CPU):
    return load(file, LoadOptions(device, KERNEL_DIR, dtype, kernels))


def error_of(model, folder):
    """Compare a model's logits with those of the checkpoint in `folder`."""
    model.allocate(3)
    logits = model.forward(StepBatch([Chunk(PROMPT, 0, [0, 1, 2], True)]))[0]
    expected = Reference(folder).logits(PROMPT)[-1]
    return float((logits - expected).norm() / (expected - expected.mean()).norm())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_is_the_model_that_it_was_made_from(tmp_path, name):
    checkpoint = open_checkpoint(tiny(tmp_path, lambda _: "F32", *FAMILIES[name]))
    original = Reference(tmp_path)
    logits = checkpoint.read(torch.float32, CPU)(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(logits, original.logits(PROMPT), atol=2e-3, rtol=0)
    assert context_length(checkpoint.config) == context_length(original.model.config)
    assert not checkpoint.quantization


@pytest.mark.parametrize(("key", "factor"), [("yarn_attn_factor", 1), ("attn_factor", 0.878)])
def test_yarn_s_own_scale_is_never_replaced(tmp_path, key, factor):
    def add_key(writer, _):
        writer.add_float32(f"qwen3.rope.scaling.{key}", 0.878)

    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}
    source = open_checkpoint(tiny(tmp_path, lambda _: "F32", "qwen3", yarn, change=add_key))
    scale = source.read(torch.float32, CPU).model.rotary_emb.attention_scaling
    assert scale == pytest.approx(factor * (1 + 0.1 * numpy.log(4)))


def test_every_fused_family_has_its_files_read():
    read = {*MODEL_TYPES.values(), *MIXTURE_TYPES.values(), "mistral"}
    assert families.FAMILIES.keys() - read == {"granitemoeshared"}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_native_kernels_run_each_family_from_its_file(tmp_path, name):
    model = loaded(tiny(tmp_path, lambda _: "Q4_0", *FAMILIES[name]), "auto", "auto").model
    assert isinstance(model.kernels, NativeKernels)
    assert error_of(model, tmp_path) < 0.15


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_tells_a_wrong_forward_from_rounded_activations(
    tmp_path, monkeypatch, caplog, dtype
):
    file, pack = tiny(tmp_path), NativeKernels.quantized_linear
    assert isinstance(loaded(file, "auto", dtype).model.kernels, NativeKernels)
    assert not caplog.text

    def swap_gate_and_up(self, parts, *more):
        return pack(self, parts[::-1] if len(parts) == 2 else parts, *more)

    monkeypatch.setattr(NativeKernels, "quantized_linear", swap_gate_and_up)
    assert loaded(file, "auto", dtype).model.kernels.name == "plain torch"
    assert "its layer 0 differs from transformers'" in caplog.text


def test_every_type_may_be_in_one_file_and_be_read_in_any_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(weight, "WEIGHTS_PER_READ", 48 * 256)  # a head and a half
    kinds = iter([*BLOCK_TYPES, "F16", "BF16", "F32"] * 2)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32, "num_attention_heads": 8}
    file = tiny(tmp_path, lambda _: next(kinds), config=sizes)
    assert set(open_checkpoint(file).quantization.split("+")) == set(BLOCK_TYPES)
    assert error_of(loaded(file).model, tmp_path) < 1e-3
    assert error_of(loaded(file, "auto").model, tmp_path) < 0.1


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_floats_load_as_a_checkpoint_s_do(tmp_path, kind):
    model = loaded(tiny(tmp_path, lambda _: kind), "auto", "auto").model
    assert (model.name, model.kernels.dtype) == ("fused", torch.bfloat16)
    assert error_of(model, tmp_path) < 0.1


def test_a_split_file_loads_from_any_part_and_only_with_all(tmp_path):
    first = tiny(tmp_path, tensors_per_file=8)
    assert first.name == "m-00001-of-00003.gguf"
    assert error_of(loaded(first.with_name("m-00002-of-00003.gguf")).model, tmp_path) < 1e-3
    with pytest.raises(UnsupportedModelError, match="one of 3 files"):
        loaded(first.rename(tmp_path / "alone.gguf"))


def test_q_k_and_v_may_be_one_tensor(tmp_path):
    def join(_, tensors):
        for layer in (0, 1):
            parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight") for part in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.weight"] = numpy.concatenate(parts)

    assert error_of(loaded(tiny(tmp_path, lambda _: "F32", change=join)).model, tmp_path) < 1e-3


def test_the_experts_gate_and_up_may_be_one_tensor(tmp_path):
    def join(_, tensors):
        parts = [tensors.pop(f"blk.1.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors["blk.1.ffn_gate_up_exps.weight"] = numpy.concatenate(parts, axis=1)

    assert (
        error_of(loaded(tiny(tmp_path, lambda _: "F32", "olmoe", change=join)).model, tmp_path)
        < 1e-3
    )


def test_experts_in_floats_take_no_descriptor_each(tmp_path):
    source = open_checkpoint(tiny(tmp_path, lambda _: "F32", "olmoe", {"num_experts": 40}))
    before = psutil.Process().num_fds()
    model = source.read(torch.float32, CPU)
    assert psutil.Process().num_fds() - before < len(model.model.layers[0].mlp.experts)


def test_gpt_oss_runs_from_mxfp4(tmp_path):
    file = tiny(tmp_path, lambda name: "MXFP4" if "_exps" in name else "F32", *FAMILIES["gpt-oss"])
    assert open_checkpoint(file).quantization == "MXFP4"
    assert error_of(loaded(file).model, tmp_path) < 1e-3
    assert isinstance((native := loaded(file, "auto").model).kernels, NativeKernels)
    assert error_of(native, tmp_path) < 0.1


def test_quantized_weights_count_with_their_own_size(tmp_path):
    model = loaded(tiny(tmp_path, lambda _: "Q4_0", config={"tie_word_embeddings": True}))
    parameters = [*Reference(tmp_path).model.parameters()]
    assert model.parameters == sum(each.numel() for each in parameters)
    sizes = (each.numel() * (18 / 32 if each.ndim == 2 else 4) for each in parameters)
    assert model.weights_bytes == sum(sizes)


def test_a_file_that_is_replaced_does_not_change_a_loaded_model(tmp_path):
    file = tiny(tmp_path / "first")
    model = loaded(file).model
    tiny(tmp_path / "second", config={"seed": 1}).replace(file)
    assert error_of(model, tmp_path / "first") < 1e-3


def entry(key, value):
    return lambda writer, _: writer.add_uint32(key, value)


def tensor(name, values):
    return lambda _, tensors: tensors.update({name: numpy.float32(values)})


def poison(_, tensors):
    tensors["blk.1.ffn_down.weight"][5, :2] = 0xFF


@pytest.mark.parametrize(
    ("how", "error", "cause"),
    [
        (
            {"type_of": lambda _: "TQ2_0", "config": WIDE},
            NeedsOtherEngineError,
            "is in TQ2_0, and not",
        ),
        (
            {"family": "qwen3", "change": entry("qwen3.expert_count", 8)},
            NeedsOtherEngineError,
            "it is a 'qwen3' with 8 experts",
        ),
        ({"family": "olmoe", "change": entry("olmoe.expert_count", 7)}, StartError, "not .7, 64."),
        (
            {"family": "olmoe", "change": entry("olmoe.expert_used_count", 7)},
            StartError,
            "chooses 7 of 6",
        ),
        ({"change": entry("llama.rope.dimension_count_swa", 8)}, NeedsOtherEngineError, "own"),
        ({"change": tensor("blk.0.odd", [1])}, NeedsOtherEngineError, "has blk.0.odd, which is"),
        (
            {"change": lambda writer, _: writer.add_string("general.architecture", "mamba")},
            NeedsOtherEngineError,
            "its architecture is 'mamba'",
        ),
        (
            {"change": lambda writer, _: writer.add_type("adapter")},
            UnsupportedModelError,
            "gives its type as 'adapter'",
        ),
        ({"change": entry("llama.block_count", 2**31)}, StartError, "block_count is 2147483648"),
        ({"change": entry("llama.block_count", 3)}, StartError, "is damaged: it lacks blk.2."),
        ({"change": tensor("output_norm.weight", [1])}, StartError, r"shape \[1\], not \[64\]"),
        ({"change": poison}, StartError, "blk.1.ffn_down.weight has scales that are no numbers"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_with_the_cause(tmp_path, how, error, cause):
    with pytest.raises(error, match=cause):
        loaded(tiny(tmp_path, **how))


def test_quantized_weights_are_refused_on_a_gpu(tmp_path):
    with pytest.raises(NeedsOtherEngineError, match=r"\(Q8_0\), which run here only on a CPU"):
        loaded(tiny(tmp_path), device=torch.device("cuda"))


def test_a_file_that_lacks_its_last_bytes_is_refused_before_it_is_read(tmp_path):
    file = tiny(tmp_path)
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(StartError, match="is damaged: it ends within"):
        open_checkpoint(file)


def test_damage_to_the_sizes_or_the_list_of_tensors_ends_in_one_line(tmp_path):
    file = tiny(tmp_path, config={"num_hidden_layers": 1})
    sound, draw, refused = file.read_bytes(), random.Random(0), 0
    listed = [found.start() for found in re.finditer(rb"\.weight", sound)]
    places = [*range(sound.index(b"tokenizer.")), *range(listed[0], listed[-1] + 32)]
    for at in draw.sample(places, 150):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ draw.randrange(1, 256)]) + sound[at + 1 :])
        try:
            open_checkpoint(file).read(torch.float32, CPU)
        except (StartError, UnsupportedModelError) as error:
            refused += "\n" not in str(error) or pytest.fail(str(error))
    assert refused > 100
