"""Proving at load that a token's logits have the same bits however its step is made up.

One sequence is computed in one piece. Its twins on other pages then compute the same tokens in odd
chunks, alone, as a draft, and in a crowd that shares parts of their prefix.
"""

import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.loading.loader import LoadedModel
from tokenspool.workers.engine.memory.devices import (
    is_out_of_memory,
    return_free_blocks,
    return_freed_memory,
)
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.pages import PAGE_TOKENS, pages_for

log = logging.getLogger(__name__)


@runtime_checkable
class UsesCublas(Protocol):
    def allow_cublas(self, is_allowed: bool) -> None:
        """Decide it for all that this process runs or records from now on."""


class Trial(NamedTuple):
    prefix_pages: int
    crowd: int


# The first ends within a fourth chunk of keys, and has rows enough for a product's largest tile.
# The second is for a card that lacks the memory for it.
TRIALS = (Trial(106, 60), Trial(38, 8))


def load_exactly(load: Callable[[], LoadedModel]) -> LoadedModel:
    """Load a model, and find out whether it is exact.

    A CPU's sums are all our own code's, and the tests hold them. A GPU's also depend on its
    compiler and on cuBLASLt, so there it is tried.
    """
    loaded = load()
    kernels = loaded.model.kernels
    if loaded.model.name != "fused" or not isinstance(kernels, UsesCublas):
        return replace(loaded, is_exact=loaded.is_native)
    if fault := _prove(loaded):
        log.warning("With cuBLASLt, %s; loading it again with Triton's product", fault)
        kernels.allow_cublas(False)
        del loaded
        return_freed_memory()
        fault = _prove(loaded := load())
    if fault:
        log.warning("This worker is not exact, so a job's text may depend on its batch: %s", fault)
        kernels.allow_cublas(True)
    return replace(loaded, is_exact=not fault)


def _prove(loaded: LoadedModel) -> str | None:
    for trial in TRIALS:
        try:
            return first_fault(loaded.model, loaded.vocabulary_size, trial)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        return_free_blocks()
    return "memory ran out in the check of its bits"


@torch.inference_mode()
def first_fault(model: Model, vocabulary_size: int, trial: Trial) -> str | None:
    tokens = random.Random(0).choices(
        range(vocabulary_size), k=(trial.prefix_pages + 1) * PAGE_TOKENS
    )
    first = len(tokens) - 2 * PAGE_TOKENS
    table, compared = range(pages_for(len(tokens))), range(first, len(tokens))
    model.allocate(2 * len(table) + 2 * trial.crowd)
    expected = model.forward(StepBatch([Chunk(tokens, 0, table, False, compared)]))
    for way, chunks in _steps(tokens, trial):
        rows = [place - first for chunk in chunks for place in chunk.scored]
        if not torch.equal(model.forward(StepBatch(chunks)), expected[rows]):
            return f"a token's logits change {way}"
    return None


def _steps(tokens: list[int], trial: Trial) -> Iterator[tuple[str, list[Chunk]]]:
    """Yield steps that compute the last two pages' tokens again, on pages beyond the first's."""
    count, end = trial.prefix_pages + 1, len(tokens)
    table, first = list(reversed(range(count, 2 * count))), end - 2 * PAGE_TOKENS

    def chunk(start: int, stop: int, pages: list[int] = table) -> Chunk:
        return Chunk(tokens[start:stop], start, pages, False, range(max(start, first), stop))

    yield "in a short prompt", [chunk(0, first // 7)]
    yield "with a prompt's chunks", [chunk(first // 7, first + 3)]
    yield "in decoding", [chunk(first + 3, first + 4)]
    yield "in a draft", [chunk(first + 4, end)]
    # Half of the crowd has the twin's prefix, and the others go over to the first sequence's.
    crowd = []
    for n in range(trial.crowd):
        own = 2 * count + 2 * n
        common = count // 3 if n % 2 else count - 2
        pages = [*table[:common], *range(common, count - 2), own, own + 1]
        crowd.append((pages, first + 1 + n % 3))
    for some in (crowd[:3], crowd[3:]):
        yield (
            "beside others",
            [
                chunk(first, stop, pages)._replace(scored=range(stop - 1, stop))
                for pages, stop in some
            ],
        )
    yield "in a crowd", [chunk(stop, stop + 1, pages) for pages, stop in crowd]
