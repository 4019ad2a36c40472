"""Measure what quantized weights cost in quality: python -m benchmarks.perplexity

Each set of weights reads the same passages of the manual that comes with Python, once through the
native kernels and once dequantized to float32 in transformers' own forward pass. FP8 goes
through the plain kernels, which round as a GPU's do.
"""

import argparse
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer

from tokenspool.options import whole
from tokenspool.tasks.config.settings import QUANTIZATIONS, WorkerSettings
from tokenspool.workers.checkpoints.files import fetch_weights, find_model
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.loading.checkpoint import Checkpoint
from tokenspool.workers.engine.loading.loader import LoadOptions, load, open_checkpoint, prepare
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.models.meta import weights_bytes
from tokenspool.workers.engine.pages import pages_for
from tokenspool.workers.engine.quantization.fp8 import FP8
from tokenspool.workers.hardware import count_cores

PASSAGE_TOKENS = 256
CPU = torch.device("cpu")


class Score(NamedTuple):
    losses: Tensor  # of each token
    divergence: float  # KL from the original's predictions, for the mean token

    @property
    def perplexity(self) -> float:
        return math.exp(self.losses.mean())

    def against(self, other: "Score") -> str:
        """Give the change in perplexity, with the standard error of the tokens' differences."""
        changes = self.losses - other.losses
        error = changes.std() / len(changes) ** 0.5
        return f"{math.expm1(changes.mean()):+.1%} ± {error:.1%}"


def passages(tokenizer: Any, tokens: int) -> Tensor:
    """Cut passages at even distances from the manual's prose, each with any leading BOS."""
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    prose = dict.fromkeys(" ".join(each.split()) for each in paragraphs if each[:1].isalpha())
    text = "\n\n".join(each for each in prose if each.endswith((".", ":")))
    count, size = math.ceil(tokens / PASSAGE_TOKENS), min(tokens, PASSAGE_TOKENS)
    starts = [len(text) * number // count for number in range(count)]
    parts = [(text + text)[start : start + 16 * size] for start in starts]
    return torch.tensor([tokenizer(part).input_ids[:size] for part in parts])


def in_float32(checkpoint: Checkpoint, tokens: Tensor) -> Iterator[Tensor]:
    """Yield each passage's logits from transformers."""
    model = checkpoint.read(torch.float32, CPU).float()
    # Each pass dequantizes every weight.
    for some in tokens.split(4):
        yield from model(some, use_cache=False).logits


def in_kernels(model: Model, tokens: Tensor) -> Iterator[Tensor]:
    """Yield each passage's logits from the engine's forward pass."""
    size = tokens.shape[1]
    pages = list(range(pages_for(size)))
    model.allocate(len(pages))
    for passage in tokens.tolist():
        yield model.forward(StepBatch([Chunk(passage, 0, pages, False, range(size))]))


def score(logits: Iterable[Tensor], original: list[Tensor], tokens: Tensor) -> Score:
    losses, divergences = [], []
    for found, expected, passage in zip(logits, original, tokens, strict=True):
        ours, theirs = found[:-1].log_softmax(1), expected[:-1].log_softmax(1)
        losses.append(-ours.gather(1, passage[1:, None]))
        divergences.append((theirs.exp() * (theirs - ours)).sum(1))
    return Score(torch.cat(losses).double(), float(torch.cat(divergences).mean()))


def fetched(model: str) -> Path:
    fetch_weights(model, files := find_model(model))
    return files


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the original")
    add("--tokens", type=whole(16, 32768), default=2048, help="how many to read")
    add("--quantize", nargs="*", choices=QUANTIZATIONS, default=QUANTIZATIONS)
    add("--against", nargs="*", default=[], help="GGUF files or checkpoints of the same model")
    add("--no-float32", action="store_true", help="run quantized weights only in the kernels")
    add("--kernel-dir", default=WorkerSettings.kernel_dir)
    return parser.parse_args(words)


@torch.no_grad()
def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    files = fetched(arguments.model)
    tokens = passages(AutoTokenizer.from_pretrained(files), arguments.tokens)
    options = LoadOptions(CPU, Path(arguments.kernel_dir).expanduser(), threads=count_cores())
    stored = open_checkpoint(files)
    original = list(in_float32(stored, tokens))
    base, size = score(original, original, tokens), weights_bytes(stored.outline(torch.bfloat16))
    print(f"{arguments.model}, {len(tokens)} passages of {tokens.shape[1]} tokens\n")
    print("| Weights | MB | Perplexity | Against the original | KL | Against float32 |")
    print("|---|--:|--:|--:|--:|--:|")
    print(f"| Original | {size / 1e6:,.0f} | {base.perplexity:.2f} | | | |", flush=True)
    rows = [(f"--quantize {each}", files, each) for each in arguments.quantize]
    rows += [(Path(each).name, fetched(each), "") for each in arguments.against]
    for name, source, quantize in rows:
        is_fp8 = FP8 in (quantize, open_checkpoint(source).quantization)
        own = replace(options, quantize=quantize, kernels="plain" if is_fp8 else "auto")
        loaded = load(source, own)
        ours = score(in_kernels(loaded.model, tokens), original, tokens)
        cells = [f"{loaded.weights_bytes / 1e6:,.0f}", f"{ours.perplexity:.2f}", ours.against(base)]
        cells += [f"{ours.divergence:.4f}", ""]
        del loaded
        if not arguments.no_float32:
            checkpoint = prepare(open_checkpoint(source), own)[0]
            cells[-1] = ours.against(score(in_float32(checkpoint, tokens), original, tokens))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
