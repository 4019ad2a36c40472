"""In bfloat16, the logits are about as near to float32's as transformers' own are, or nearer."""

from functools import cache

import pytest
import torch

from tests.workers.engine.rig import NEEDS_GPU, Reference, Rig, random_prompt
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.pages import pages_for

TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote in his log "
    "the names of all the ships that he could see."
)
# Two roundings of one computation differ by chance, so equal quality needs some room.
ROOM = 1.1
CASES = [
    pytest.param(name, kernels, device, marks=marks)
    for name in [
        "llama",
        "qwen2",
        "qwen3",
        "mistral",
        "gpt2",
        "gemma",
        "gemma3_text",
        "phi3",
        "smollm2",
    ]
    for kernels, device, marks in [
        ("auto", "cpu", [pytest.mark.slow] if name == "smollm2" else []),
        ("plain", "cpu", [pytest.mark.slow] if name == "smollm2" else []),
        ("plain", "cuda", NEEDS_GPU),
    ]
    if (name, device) != ("smollm2", "cuda")  # The GPU's tests need no network.
]


@pytest.fixture(scope="module")
def yardstick(checkpoint):
    """The float32 logits, and how far transformers' bfloat16 ones are from them."""

    @cache
    def measure(name, tokens):
        exact = Reference(checkpoint(name)).logits(list(tokens))
        rounded = Reference(checkpoint(name), torch.bfloat16).logits(list(tokens))
        return exact, error(rounded, exact)

    return measure


def error(logits, exact):
    return float((logits - exact).square().mean().sqrt())


@pytest.mark.parametrize(("name", "kernels", "device"), CASES)
def test_the_error_is_bounded_by_transformers_own(checkpoint, yardstick, name, kernels, device):
    rig = Rig(checkpoint(name), kernels, "bfloat16", torch.device(device))
    assert rig.model.kernels.name.startswith("native" if kernels == "auto" else "plain")
    tokens = rig.tokenizer.encode(TEXT).ids if name == "smollm2" else random_prompt(200)
    pages = list(range(pages_for(len(tokens))))
    rig.model.allocate(len(pages))
    ours = []
    for start, stop in [(0, len(tokens) - 1), (len(tokens) - 1, len(tokens))]:
        piece = Chunk(tokens[start:stop], start, pages, False, range(start, stop))
        with torch.inference_mode():
            ours.append(rig.model.forward(StepBatch([piece])).cpu())
    exact, theirs = yardstick(name, tuple(tokens))
    print(f"{name} on {kernels}: {error(torch.cat(ours), exact):.4f}, transformers {theirs:.4f}")
    assert 0 < error(torch.cat(ours), exact) <= ROOM * theirs
