"""The step loop: schedule, run, sample, report."""

import logging
from collections.abc import Hashable

import torch
from torch import Tensor

from tasks.errors import first_line
from workers.engine.batch import Batch, Piece, pages_for
from workers.engine.generation import Failure, Generation, Output
from workers.engine.kernels.interface import NO_TOKEN, Draw
from workers.engine.models.interface import Model
from workers.engine.pages import Pages
from workers.engine.scheduler import Plan, Scheduler

log = logging.getLogger(__name__)

Result = Output | Failure


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(self, model: Model, kv_tokens: int, step_tokens: int):
        self.model = model
        self.scheduler = Scheduler(Pages(pages_for(kv_tokens)), step_tokens)
        model.allocate(self.scheduler.pages.count)
        self._generations: dict[Hashable, Generation] = {}

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence.key] = generation
        self.scheduler.add(generation.sequence)

    def remove(self, key: Hashable) -> None:
        if generation := self._generations.pop(key, None):
            self.scheduler.remove(generation.sequence)

    @torch.inference_mode()
    def step(self) -> list[Result]:
        """A fault of one sequence is a Failure. An exception means that the engine is broken."""
        plan = self.scheduler.plan()
        if not plan:
            return self._fail_oversized()
        try:
            logits = self.model.forward(_pack(plan))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return self._retreat(plan, error)
        self.scheduler.advance(plan)
        ready = [self._generations[sequence.key] for sequence in plan if not sequence.uncomputed]
        results = self._sample(ready, logits) if ready else []
        for result in results:
            if isinstance(result, Failure) or result.finish_reason:
                self.remove(result.key)
        return results

    def _sample(self, ready: list[Generation], logits: Tensor) -> list[Result]:
        draws, failures = [], {}
        for row, generation in enumerate(ready):
            try:
                draws.append(generation.sampler.prepare(logits, row))
            except Exception as error:
                draws.append(Draw(0.0, 1.0, 0.0, 0))
                failures[row] = _failure(generation, "sampling", error)
        tokens = self.model.kernels.draw(logits, draws)
        return [failures.get(row) or _accept(each, tokens[row]) for row, each in enumerate(ready)]

    def _retreat(self, plan: Plan, error: Exception) -> list[Result]:
        tokens = sum(plan.values())
        if tokens == 1:
            key = next(iter(plan)).key
            self.remove(key)
            return [Failure(key, f"out of memory, even alone: {first_line(error)}")]
        log.warning("Out of memory in a step of %d tokens; going on with fewer", tokens)
        self.scheduler.shrink(plan)
        return []

    def _fail_oversized(self) -> list[Result]:
        """With nothing to run, the first in line waits for more pages than there are."""
        pool = self.scheduler.pages.count
        for first in self.scheduler.sequences[:1]:
            if pages_for(len(first.tokens)) > pool:
                self.remove(first.key)
                return [Failure(first.key, f"{len(first.tokens)} tokens do not fit the KV pool")]
        return []


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a bare RuntimeError.
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or "can't allocate memory" in str(error)


def _pack(plan: Plan) -> Batch:
    return Batch(
        Piece(s.tokens[s.computed : s.computed + count], s.computed, s.pages, count == s.uncomputed)
        for s, count in plan.items()
    )


def _accept(generation: Generation, token: int) -> Result:
    if token == NO_TOKEN:
        return Failure(generation.sequence.key, "sampling failed: the logits are not finite")
    try:
        return generation.accept(token)
    except Exception as error:
        return _failure(generation, "decoding", error)


def _failure(generation: Generation, stage: str, error: Exception) -> Failure:
    return Failure(generation.sequence.key, f"{stage} failed: {first_line(error)}")
