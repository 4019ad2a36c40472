"""The engine on a GPU, against transformers' continuous batching and the memory's bandwidth.

The weights are random, so it needs no network, and there is no server or Redis around the engine.
A rate counts from a run's first token to its last, so it includes reading the other prompts.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.engine import Engine
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.loading.loader import LoadedModel, LoadOptions, load_from
from tokenspool.workers.engine.memory.budget import DEFAULT_MEMORY_FRACTION
from tokenspool.workers.engine.memory.devices import return_freed_memory
from tokenspool.workers.engine.memory.sizing import size_engine
from tokenspool.workers.engine.models.meta import meta_model
from tokenspool.workers.engine.results import Failure
from tokenspool.workers.engine.text import Vocabulary

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
# Those of Qwen3-0.6B and Qwen3-8B.
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, 8, 128, 151_936, True),
    "8B": (4096, 12_288, 36, 32, 8, 128, 151_936, False),
    "tiny": (64, 96, 2, 4, 2, 16, 300, False),
}
# By shape and sequences, for an H100 in bfloat16.
SHARE_TARGETS = {("8B", 1): 0.7}
RATE_TARGETS = {("8B", 256): 10_000}


@dataclass(frozen=True)
class Workload:
    device: torch.device
    dtype: str
    shapes: tuple[str, ...]
    sequences: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int
    bandwidth_bytes: int  # far more than any cache


ON_GPU = Workload(torch.device("cuda:0"), "bfloat16", ("0.6B", "8B"), (1, 256), 128, 256, 2**31)
TINY = Workload(torch.device("cpu"), "float32", ("tiny",), (1, 4), 8, 6, 2**22)


@dataclass(frozen=True)
class Row:
    """One shape and batch size, with its rates in tokens a second."""

    shape: str
    sequences: int
    kernels: str
    engine: float
    transformers: float | None
    limit: float

    @property
    def verdict(self) -> str:
        if share := SHARE_TARGETS.get((self.shape, self.sequences)):
            target, met = f"{share:.0%} of the limit", self.engine >= share * self.limit
        elif rate := RATE_TARGETS.get((self.shape, self.sequences)):
            target, met = f"{rate:,} tokens/s", self.engine >= rate
        else:
            return ""
        return f"{target}: {'met' if met else 'MISSED'}"

    def __str__(self) -> str:
        theirs = f"{self.transformers:,.0f}" if self.transformers else "failed"
        return (
            f"{self.shape:>5} {self.sequences:>9} {self.engine:>9,.0f} {theirs:>12}"
            f" {self.limit:>9,.0f} {self.engine / self.limit:>8.0%}  {self.verdict}"
        )


def bandwidth(work: Workload) -> float:
    """Measure bytes a second: the better of reading memory and of copying it."""
    source = torch.ones(work.bandwidth_bytes // 4, device=work.device)
    target = torch.empty_like(source)

    def rate(run: Callable[[], torch.Tensor], moved: int, repeats: int = 20) -> float:
        run().view(-1)[0].item()  # reading a result waits for the device
        start = time.perf_counter()
        results = [run() for _ in range(repeats)]
        results[-1].view(-1)[0].item()
        return repeats * moved / (time.perf_counter() - start)

    copy = partial(target.copy_, source)
    return max(rate(source.sum, source.nbytes), rate(copy, 2 * source.nbytes))


def random_model(config: Any, work: Workload, attention: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with work.device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class RandomCheckpoint:
    config: Any
    work: Workload
    quantization = ""

    def outline(self, dtype: torch.dtype) -> Any:
        return meta_model(self.config, dtype)

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        return random_model(deepcopy(self.config), self.work, "eager", dtype)


def random_prompts(config: Any, work: Workload, count: int) -> list[list[int]]:
    """Make prompts that differ in every call, so that no prefix cache helps."""
    return [random.choices(range(config.vocab_size), k=work.prompt_tokens) for _ in range(count)]


def rate_of(times: list[float], expected: int) -> float:
    if len(times) != expected:
        raise RuntimeError(f"it gave {len(times)} tokens of {expected}")
    return (len(times) - times.count(min(times))) / (max(times) - min(times))


def engine_rate(engine: Engine, words: Vocabulary, prompts: list[list[int]], tokens: int) -> float:
    for key, prompt in enumerate(prompts):
        engine.add(Generation(key, JobSpec(prompt, tokens), words, ()))
    times: list[float] = []
    while engine.busy:
        outputs = [each for each in engine.step() if not isinstance(each, Failure)]
        times += [time.perf_counter()] * len(outputs)
    return rate_of(times, len(prompts) * tokens)


def transformers_rate(model: Any, prompts: list[list[int]], work: Workload) -> float | None:
    # On a CPU its default pool would take most of the machine's memory.
    small = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    try:
        outputs = model.generate_batch(
            prompts,
            GenerationConfig(max_new_tokens=work.new_tokens, do_sample=False, eos_token_id=-1),
            small if work.device.type == "cpu" else ContinuousBatchingConfig(),
            record_timestamps=True,
        )
        times = [at for output in outputs.values() for at in output.timestamps]
        return rate_of(times, len(prompts) * work.new_tokens)
    except Exception as error:
        print(f"transformers failed with {len(prompts)} sequences: {first_line(error)}")
        return None
    finally:
        return_freed_memory()


def step_bytes(loaded: LoadedModel, config: Any, work: Workload, sequences: int) -> float:
    """Count what an average decode step reads: its KV, and the weights but for a lookup table."""
    table = config.vocab_size * config.hidden_size * loaded.model.kernels.dtype.itemsize
    weights = loaded.weights_bytes - (0 if config.tie_word_embeddings else table)
    context = work.prompt_tokens + work.new_tokens / 2
    return weights + sequences * context * loaded.kv.per_token


def measure(shape: str, work: Workload, bytes_per_s: float, kernel_dir: Path) -> list[Row]:
    settings = partial(
        AutoConfig.for_model, "qwen3", **dict(zip(FIELDS, SHAPES[shape], strict=True))
    )
    config = settings()
    prompts = partial(random_prompts, config, work)
    model = random_model(settings(), work, "sdpa", getattr(torch, work.dtype))
    theirs = {count: transformers_rate(model, prompts(count), work) for count in work.sequences}
    del model
    return_freed_memory()

    options = LoadOptions(work.device, kernel_dir, work.dtype)
    loaded = load_from(RandomCheckpoint(config, work), options)
    sizing = size_engine(
        loaded,
        memory_fraction=DEFAULT_MEMORY_FRACTION,
        kv_tokens=None,
        concurrency=max(work.sequences),
        step_tokens=None,
    )
    kernels = loaded.model.kernels.name
    print(f"{shape} on the {kernels} kernels: {sizing.describe()}")
    engine = Engine(
        loaded.model, sizing.kv_tokens, sizing.step_tokens, window_tokens=sizing.window_tokens
    )
    names = {"a": 0} | {f"word{token}": token for token in range(1, config.vocab_size)}
    words = Vocabulary(Tokenizer(models.WordLevel(names, "a")), config.vocab_size)
    rows = []
    for count in work.sequences:
        engine_rate(engine, words, prompts(count), 4)  # a warm-up
        ours = engine_rate(engine, words, prompts(count), work.new_tokens)
        limit = count * bytes_per_s / step_bytes(loaded, config, work, count)
        rows.append(Row(shape, count, kernels, ours, theirs[count], limit))
    return rows


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only try this program out, on the CPU")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: 0.6B and 8B")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args(arguments)
    work = TINY if args.tiny else ON_GPU
    if not args.tiny and not torch.cuda.is_available():
        parser.exit(1, "There is no CUDA device here. --tiny tries the benchmark on the CPU.\n")
    name = "the CPU" if args.tiny else torch.cuda.get_device_name(work.device)
    bytes_per_s = bandwidth(work)
    print(
        f"On {name}: {bytes_per_s / 1e9:,.0f} GB/s measured; {work.dtype}, greedy,"
        f" {work.prompt_tokens} prompt and {work.new_tokens} new tokens a sequence"
    )
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as kernel_dir:
        for shape in args.shape or work.shapes:
            return_freed_memory()
            try:
                rows += measure(shape, work, bytes_per_s, Path(kernel_dir))
            except (StartError, torch.OutOfMemoryError) as error:
                print(f"{shape} was not measured: {first_line(error)}")
    print("\nIn tokens/s:")
    print("shape sequences    engine transformers     limit of limit  target on an H100")
    print(*rows, sep="\n")
    if args.json:
        figures = {"device": name, "bytes_per_s": bytes_per_s, "rows": [*map(asdict, rows)]}
        args.json.write_text(json.dumps(figures, indent=2))
    return 0 if rows else 1


if __name__ == "__main__":
    raise SystemExit(main())
