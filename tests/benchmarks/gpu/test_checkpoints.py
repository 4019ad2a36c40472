import random

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu import checkpoints
from benchmarks.gpu.checkpoints import QWEN3_1_7B, QWEN3_8B, QWEN3_30B_A3B, Shape
from benchmarks.gpu.workloads import EDIT
from tokenspool.workers.engine.models.meta import meta_model, weights_bytes

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("shape", "billions"), [(QWEN3_8B, 8.19), (QWEN3_1_7B, 2.03), (QWEN3_30B_A3B, 8.1)]
)
def test_a_shape_has_as_many_weights_as_transformers_builds_for_it(shape, billions):
    built = weights_bytes(meta_model(AutoConfig.for_model(**shape.config()), torch.bfloat16))
    assert (shape.weights_bytes, round(built / 2e9, 2)) == (built, billions)


@pytest.mark.parametrize("shape", [QWEN3_8B, QWEN3_30B_A3B], ids=["dense", "experts"])
def test_transformers_finds_every_weight_in_a_checkpoint(shape, tmp_path):
    folder = checkpoints.write(shape.shrunk(), tmp_path, CPU)
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.slow
def test_a_model_as_deep_as_the_8b_counts_out_the_answer_to_an_edit(tmp_path):
    # Its deviation makes each layer add as much to the state as the 8B shape's do.
    deviation = QWEN3_8B.deviation * (QWEN3_8B.hidden / 256) ** 0.5
    deep = Shape("deep", 256, 768, QWEN3_8B.layers, 4, 1, 0, 0, 64, 1024, deviation)
    folder = checkpoints.write(deep.counting(), tmp_path, CPU)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    body, text = EDIT.shrunk().draw("deep", deep.vocabulary, random.Random(0))[0]
    answer = [tokenizer.token_to_id(f"Ġ{word}") for word in text.split()]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    logits = model(torch.tensor([body["prompt"] + answer[:-1]])).logits[0, -len(answer) :]
    assert len(answer) == body["max_tokens"]
    assert tokenizer.decode(logits.argmax(1).tolist()) == text
