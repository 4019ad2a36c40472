"""A merged LoRA adapter gives what peft gives with the adapter unmerged."""

import pytest
import torch

from tests.tiny_models import save_tiny_adapter, save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, Reference, random_prompt
from tokenspool.commands.server.plan import footprint
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load

OPTIONS = LoadOptions(CPU, KERNEL_DIR)
ALL = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}
COPIED = {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}
# The model, the adapter's options, and how many tokens its training added.
CASES = {
    "q and v": ("llama", {}, 0),
    "every linear layer": ("qwen3", ALL, 0),
    "rslora and patterns": (
        "llama",
        ALL | {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        0,
    ),
    "dora": ("llama", ENDS | {"use_dora": True}, 0),
    "biases": ("llama3", ALL | {"bias": "all", "lora_bias": True}, 0),
    "a tied embedding and head": ("llama3", ENDS, 0),
    "only the head of the two": ("llama3", {"target_modules": ["lm_head"]}, 0),
    "whole modules": ("llama3", COPIED, 0),
    "added tokens": ("llama", COPIED, 7),
    "added tokens, tied": ("llama3", {}, 7),
    "transposed weights": ("gpt2", ALL | {"fan_in_fan_out": True, "use_dora": True}, 0),
    "a scaled embedding": ("gemma2", ENDS, 0),
    "projections that are stored merged": ("phi3", ALL, 0),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "options", "added"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_the_logits_are_peft_s_and_the_plan_has_the_size(
    tmp_path, checkpoint, name, options, added
):
    import peft

    torch.manual_seed(0)
    model, tokens = Reference(checkpoint(name)).model, random_prompt(16)
    before = model(torch.tensor([tokens])).logits[0]
    model.resize_token_embeddings(before.shape[1] + added, mean_resizing=False)
    trained = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    for weight in trained.parameters():
        weight += torch.randn_like(weight) * 0.1 * weight.requires_grad
    trained.save_pretrained(tmp_path, save_embedding_layers=bool(added) or "auto")
    expected = trained(torch.tensor([tokens])).logits[0]
    assert (expected[:, : before.shape[1]] - before).abs().max() > 0.1

    loaded = load(checkpoint(name), OPTIONS, Adapter(tmp_path))
    loaded.model.allocate(1)
    ours = loaded.model.forward(StepBatch([Chunk(tokens, 0, [0], False, range(16))]))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)
    assert loaded.vocabulary_size == before.shape[1] + added
    assert footprint.of_model(str(tmp_path), None, "auto").weights_bytes == loaded.weights_bytes


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"peft_type": "IA3"}, "of the type IA3, and only LoRA"),
        ({"init_lora_weights": "pissa"}, "pissa, changed the base"),
        ({"layer_replication": [[0, 2]]}, "uses layer_replication"),
        ({"module": "model.layers.7.mlp.up_proj"}, r"does not fit .* has no model\.layers\.7"),
        ({"module": "model.layers.0.mlp.up_proj"}, r"has another shape for model\.layers\.0"),
        ({"module": "model.norm"}, r"model\.norm .* cannot be merged"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_before_the_base_is_read(
    tmp_path, changes, reason
):
    base = save_tiny_model(tmp_path / "base")
    (base / "model.safetensors").unlink()
    with pytest.raises(UnsupportedModelError, match=reason):
        load(base, OPTIONS, Adapter(save_tiny_adapter(tmp_path / "lora", base, **changes)))


def test_damaged_weights_are_refused_by_their_name(tmp_path):
    (save_tiny_adapter(tmp_path, "base") / "adapter_model.safetensors").write_text("{")
    with pytest.raises(UnsupportedModelError, match=r"adapter_model\.safetensors does not load"):
        Adapter(tmp_path)
