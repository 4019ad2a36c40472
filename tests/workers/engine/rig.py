"""Driving an engine in tests, and asking transformers what the answer should be."""

import getpass
import tempfile
from collections.abc import Collection, Hashable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from tests.tiny_models import EOS_ID
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.engine import Engine
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.loading.loader import LoadedModel, LoadOptions, load
from tokenspool.workers.engine.pages import PagePool
from tokenspool.workers.engine.results import Failure, Output, Result
from tokenspool.workers.engine.scheduler import Scheduler
from tokenspool.workers.engine.text import Vocabulary

# Kept between runs, since compiling is slow. A library's name holds a hash of its source.
KERNEL_DIR = Path(tempfile.gettempdir(), f"tokenspool-test-kernels-{getpass.getuser()}")
CPU = torch.device("cpu")
MAX_STEPS = 5000
NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


class Reference:
    """A checkpoint as transformers runs it."""

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager"
        )
        self._answers: dict[Any, list[int]] = {}

    def greedy(self, prompt: list[int], count: int, **options: Any) -> list[int]:
        key = (*prompt, count, repr(options))
        if key not in self._answers:
            ids = torch.tensor([prompt])
            tokens = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
                **options,
            )
            self._answers[key] = tokens[0, len(prompt) :].tolist()
        return self._answers[key]

    @torch.no_grad()
    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self.model(torch.tensor([tokens])).logits[0].float()


class Rig:
    """A loaded model. It has one KV pool, so each new engine replaces the last."""

    def __init__(self, folder: Path, kernels="auto", dtype="float32", device=CPU):
        self.folder = folder
        self.loaded = load(folder, LoadOptions(device, KERNEL_DIR, dtype, kernels))
        self.model = self.loaded.model

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.loaded.vocabulary_size)

    def engine(self, kv_tokens: int = 1024, step_tokens: int = 256, **options: Any) -> Engine:
        return Engine(self.model, kv_tokens, step_tokens, **options)

    def job(
        self,
        key: Hashable,
        spec: JobSpec,
        logged: Iterable[int] = (),
        eos_ids: Collection[int] = (EOS_ID,),
    ) -> Generation:
        return Generation(key, spec, self.vocabulary, eos_ids, logged)

    def together(self, specs: list[JobSpec], engine: Engine | None = None) -> list[list[Result]]:
        jobs = [self.job(key, spec) for key, spec in enumerate(specs)]
        return finish(engine or self.engine(), jobs)

    def alone(self, spec: JobSpec, engine: Engine | None = None, **job: Any) -> list[Result]:
        return finish(engine or self.engine(), [self.job(0, spec, **job)])[0]


def finish(engine: Engine, jobs: list[Generation]) -> list[list[Result]]:
    """Add the jobs and step until all have ended. Gives each one's results."""
    for job in jobs:
        engine.add(job)
    results = drain(engine)
    return [[each for each in results if each.key == job.sequence.key] for job in jobs]


def drain(engine: Engine) -> list[Result]:
    results: list[Result] = []
    for _ in range(MAX_STEPS):
        results += engine.step()
        if not engine.busy:
            break
    assert not engine.busy
    assert not engine.scheduler.sequences
    assert all(pages.free == pages.count for pages in pools_of(engine.scheduler))
    return results


def pools_of(scheduler: Scheduler) -> list[PagePool]:
    return [scheduler.pages, *([scheduler.windows.pages] if scheduler.windows else [])]


def tokens_of(results: list[Result]) -> list[int]:
    assert not [each for each in results if isinstance(each, Failure)]
    return [each.token for each in results]


def text_of(outputs: list[Output]) -> str:
    return "".join(each.text for each in outputs) + outputs[-1].held


def logits_of(loaded: LoadedModel, tokens: list[int]) -> torch.Tensor:
    """Return the logits after each token of a page or less."""
    loaded.model.allocate(1)
    return loaded.model.forward(StepBatch([Chunk(tokens, 0, [0], False, range(len(tokens)))]))


def random_prompt(size: int, seed: int = 0) -> list[int]:
    """Tokens that every tiny model has, and none of them special."""
    return torch.randint(3, 300, (size,), generator=torch.Generator().manual_seed(seed)).tolist()
