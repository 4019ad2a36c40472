"""`--quantize` converts any source of weights as it is loaded."""

import hashlib
import re
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.packed_models import save_packed
from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_adapter, save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, logits_of, random_prompt
from tokenspool.commands.server.plan import footprint
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load, open_checkpoint, prepare
from tokenspool.workers.engine.quantization.modules import QuantizedLinear
from tokenspool.workers.engine.quantization.recipes import LABELS
from tokenspool.workers.engine.quantization.weight import QuantizedWeight

TOKENS = random_prompt(12)
INT8 = LoadOptions(CPU, KERNEL_DIR, quantize="int8")
INT4 = replace(INT8, quantize="int4")


def converted(files, options=INT4, adapter=None, dtype=torch.float32):
    return prepare(open_checkpoint(files), options, adapter)[0].read(dtype, CPU)


def matrices(model):
    weights = {path: getattr(module, "weight", None) for path, module in model.named_modules()}
    return {path: each for path, each in weights.items() if isinstance(each, QuantizedWeight)}


def digest(model):
    found = hashlib.sha256()
    for weight in matrices(model).values():
        for array in weight.read(0, weight.outputs).arrays():
            found.update(b"" if array is None else array.numpy().tobytes())
    return found.hexdigest()[:16]


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: change(name, each).clone() for name, each in sorted(tensors.items())}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def exact(name, tensor):
    """Make up weights without torch's generator, whose floats depend on the machine."""
    numbers = torch.arange(tensor.numel()).view(tensor.shape) + sum(name.encode())
    return (numbers**2 * 7919 % 1009 - 504) * (numbers % 7 + 1) * 2.0**-13


@pytest.mark.parametrize(
    ("name", "options"), [("llama3", INT8), ("qwen2", INT4), ("gemma2", INT4), ("phi3", INT4)]
)
def test_the_weights_stay_close_and_the_plan_has_the_size(checkpoint, reference_of, name, options):
    loaded, model = load(checkpoint(name), options), converted(checkpoint(name), options)
    originals = deepcopy(reference_of(name).model).requires_grad_(False)
    assert loaded.model.kernels.name.startswith("native")
    assert all(each.ndim == 1 for each in model.parameters())
    for path, weight in matrices(model).items():
        original = originals.get_submodule(path).weight
        error = (weight.floats(0, weight.outputs) - original).norm() / original.norm()
        assert error < 1.5 / 2**weight.format.bits
    for path, weight in matrices(model).items():
        originals.get_submodule(path).weight.copy_(weight.floats(0, weight.outputs))
    expected = originals(torch.tensor([TOKENS])).logits[0]
    assert (logits_of(loaded, TOKENS) - expected).norm() < 0.08 * expected.norm()
    plan = footprint.of_model(str(checkpoint(name)), None, "auto", quantize=options.quantize)
    assert (plan.weights_bytes, plan.quantization) == (loaded.weights_bytes, options.quantize)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (
        originals.config.tie_word_embeddings
    )


def test_a_label_stands_for_one_set_of_codes(tmp_path, monkeypatch):
    """Jobs are bound to the label, so other codes need another label."""
    folder = rewrite(save_tiny_model(tmp_path, num_hidden_layers=8), exact)
    expected = {"int8-1": "4caa93321b75721b", "int4-1": "1544e4530dcdb167"}
    assert {LABELS[o.quantize]: digest(converted(folder, o)) for o in (INT8, INT4)} == expected
    monkeypatch.setattr("tokenspool.workers.engine.quantization.weight.WEIGHTS_PER_READ", 1)
    otherwise = converted(folder, replace(INT4, threads=3), dtype=torch.bfloat16)
    assert digest(otherwise) == expected[LABELS["int4"]]


def test_so_it_does_for_a_mixture_and_for_fp8(tmp_path):
    folder = rewrite(save_tiny_model(tmp_path, "qwen2_moe"), exact)
    model, codes = (
        converted(folder, replace(INT8, quantize="fp8", kernels="plain")),
        hashlib.sha256(),
    )
    for weight in (each.weight for each in model.modules() if isinstance(each, QuantizedLinear)):
        for array in weight.read(CPU):
            codes.update(array.view(torch.uint8).numpy().tobytes())
    found = {LABELS["int4"]: digest(converted(folder)), LABELS["fp8"]: codes.hexdigest()[:16]}
    assert found == {"int4-1": "6c0275ae6e8b0b6a", "fp8-1": "01bd007ef5579894"}


def test_a_gguf_file_of_floats_gets_the_codes_that_its_folder_gets(tmp_path):
    folder = rewrite(save_tiny_model(tmp_path / "model"), lambda _, each: each.half().float())
    file = save_as_gguf(folder, tmp_path / "model.gguf", lambda name: "F16")
    assert digest(converted(file)) == digest(converted(folder))


def test_only_matrices_with_more_bits_are_converted_again(tmp_path, checkpoint):
    packed, _ = save_packed(checkpoint("llama"), tmp_path / "4", "gptq", desc_act=True)
    found = matrices(converted(packed, INT8))
    assert {path for path, each in found.items() if each.format.bits == 8} == {
        "lm_head",
        "model.embed_tokens",
    }
    packed, dense = save_packed(checkpoint("llama"), tmp_path / "8", "gptq", bits=8, desc_act=True)
    assert digest(converted(packed)) == digest(converted(dense))


def test_an_adapter_is_merged_before_the_conversion(tmp_path, checkpoint):
    adapter = Adapter(save_tiny_adapter(tmp_path / "lora", checkpoint("llama")))
    merged = open_checkpoint(checkpoint("llama")).read(torch.float32, CPU)
    for merge in adapter.merges(merged, torch.float64).values():
        merge()
    merged.save_pretrained(tmp_path / "merged")
    found = digest(converted(checkpoint("llama"), adapter=adapter))
    assert found == digest(converted(tmp_path / "merged")) != digest(converted(checkpoint("llama")))
    plan = footprint.of_model(str(tmp_path / "lora"), None, "auto", quantize="int4")
    assert plan.weights_bytes == load(checkpoint("llama"), INT4, adapter).weights_bytes


def test_a_matrix_whose_inputs_are_no_multiple_of_32_stays_in_floats(tmp_path):
    folder = save_tiny_model(tmp_path, intermediate_size=80)
    floats = {name for name, each in converted(folder).named_parameters() if each.ndim == 2}
    assert floats == {f"model.layers.{layer}.mlp.down_proj.weight" for layer in (0, 1)}
    assert load(folder, INT4).model.kernels.name.startswith("native")


def test_the_source_file_does_not_stay_in_memory(tmp_path):
    folder = save_tiny_model(tmp_path, intermediate_size=8192)
    model = converted(folder, INT8)
    maps = Path("/proc/self/smaps").read_text()
    resident = re.findall(rf"{re.escape(str(folder))}/model.*?\nRss: +(\d+)", maps, re.DOTALL)
    assert resident, f"the norms of {type(model)} should keep the file mapped"
    assert 1024 * sum(map(int, resident)) < (folder / "model.safetensors").stat().st_size / 2


def test_what_cannot_be_converted_is_refused(tmp_path, checkpoint, monkeypatch):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=r"--quantize int8 .* 'gpt2' has no fused"):
        load(tmp_path, INT8)
    with pytest.raises(UnsupportedModelError, match=r"--quantize int4 .* only on a CPU"):
        load(checkpoint("llama"), replace(INT4, device=torch.device("cuda")))
    broken = save_tiny_model(tmp_path / "broken")
    rewrite(broken, lambda name, each: each * torch.nan if "1.mlp.up" in name else each)
    with pytest.raises(UnsupportedModelError, match=r"1\.mlp\.up_proj has weights that are no n"):
        load(broken, INT4)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(UnsupportedModelError, match="needs the native kernels: no C compiler"):
        load(checkpoint("llama"), replace(INT4, kernel_dir=tmp_path))
