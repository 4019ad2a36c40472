"""The step loop: schedule, run, sample, report."""

import logging
from collections.abc import Hashable
from concurrent import futures

import torch
from torch import Tensor

from tasks.errors import first_line
from workers.engine.batch import Batch, Piece, pages_for
from workers.engine.generation import Failure, Generation, Output
from workers.engine.grammar import GrammarError
from workers.engine.kernels.interface import NO_TOKEN, Draw
from workers.engine.logprobs import Logprobs, score
from workers.engine.models.interface import Model
from workers.engine.pages import Pages
from workers.engine.scheduler import Plan, Scheduler
from workers.engine.sequence import Sequence

log = logging.getLogger(__name__)

Result = Output | Failure

MASK_WAIT = 0.005  # seconds


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(self, model: Model, kv_tokens: int, step_tokens: int):
        self.model = model
        self.scheduler = Scheduler(Pages(pages_for(kv_tokens)), step_tokens)
        model.allocate(self.scheduler.pages.count)
        self._generations: dict[Hashable, Generation] = {}
        self._refused: dict[Hashable, Failure] = {}
        # Logits that wait for their grammar's mask, while the other sequences go on.
        self._parked: dict[Generation, Tensor] = {}

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def add(self, generation: Generation) -> None:
        key = generation.sequence.key
        self._generations[key] = generation
        if generation.fault:
            self._refused[key] = Failure(key, generation.fault)
        else:
            self.scheduler.add(generation.sequence)

    def remove(self, key: Hashable) -> None:
        generation = self._generations.pop(key, None)
        if generation and not self._refused.pop(key, None):
            self.scheduler.remove(generation.sequence)
            self._parked.pop(generation, None)

    @torch.inference_mode()
    def step(self) -> list[Result]:
        """A fault of one sequence is a Failure. An exception means that the engine is broken."""
        results: list[Result] = list(self._refused.values()) or self._run(self.scheduler.plan())
        for result in results:
            if isinstance(result, Failure) or result.finish_reason:
                self.remove(result.key)
        return results

    def _run(self, plan: Plan) -> list[Result]:
        if self._parked:
            # One that was preempted gets its logits again when it is recomputed.
            self._parked = {g: row for g, row in self._parked.items() if not g.sequence.uncomputed}
        if not plan:
            return self._fail_oversized() or self._wait_for_masks()
        pieces = [_piece(sequence, count) for sequence, count in plan.items()]
        try:
            logits = self.model.forward(Batch(pieces))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return self._retreat(plan, error)
        self.scheduler.advance(plan)
        ready = [self._generations[sequence.key] for sequence in plan if not sequence.uncomputed]
        if len(logits) > len(ready):
            self._score_prompts(plan, pieces, logits[len(ready) :])
        if not self._parked and all(generation.can_sample for generation in ready):
            return self._sample(ready, logits[: len(ready)]) if ready else []
        self._parked.update((each, logits[row].clone()) for row, each in enumerate(ready))
        return self._sample_parked()

    def _score_prompts(self, plan: Plan, pieces: list[Piece], logits: Tensor) -> None:
        parts = logits.split([len(piece.scored) for piece in pieces])
        for sequence, piece, rows in zip(plan, pieces, parts, strict=True):
            generation = self._generations[sequence.key]
            try:
                generation.score_prompt(rows, piece.scored)
            except Exception as error:
                generation.fault = f"scoring failed: {first_line(error)}"

    def _wait_for_masks(self) -> list[Result]:
        """Only briefly, since the caller may have new jobs to add."""
        masks = [generation.grammar.mask for generation in self._parked if generation.grammar]
        futures.wait(masks, MASK_WAIT, futures.FIRST_COMPLETED)
        return self._sample_parked()

    def _sample_parked(self) -> list[Result]:
        ready = [generation for generation in self._parked if generation.can_sample]
        rows = [self._parked.pop(generation) for generation in ready]
        return self._sample(ready, torch.stack(rows)) if ready else []

    def _sample(self, ready: list[Generation], logits: Tensor) -> list[Result]:
        asked = {row: n for row, each in enumerate(ready) if (n := each.spec.logprobs) is not None}
        raw = logits[list(asked)] if asked else None
        draws, failures = [], {}
        for row, generation in enumerate(ready):
            try:
                draws.append(generation.sampler.prepare(logits, row))
            except Exception as error:
                draws.append(Draw(0.0, 1.0, 0.0, 0))
                stage = "the grammar" if isinstance(error, GrammarError) else "sampling"
                failures[row] = _failure(generation, stage, error)
        tokens = self.model.kernels.draw(logits, draws)
        scores: dict[int, Logprobs] = {}
        if raw is not None:
            scored = score(raw, [tokens[row] for row in asked], list(asked.values()))
            scores.update(zip(asked, scored, strict=True))
        return [
            failures.get(row) or _accept(generation, tokens[row], scores.get(row))
            for row, generation in enumerate(ready)
        ]

    def _retreat(self, plan: Plan, error: Exception) -> list[Result]:
        tokens = sum(plan.values())
        if tokens == 1:
            key = next(iter(plan)).key
            return [Failure(key, f"out of memory, even alone: {first_line(error)}")]
        log.warning("Out of memory in a step of %d tokens; going on with fewer", tokens)
        self.scheduler.shrink(plan)
        return []

    def _fail_oversized(self) -> list[Result]:
        """With nothing to run, the first in line waits for more pages than there are."""
        pool = self.scheduler.pages.count
        for first in self.scheduler.sequences[:1]:
            if pages_for(len(first.tokens)) > pool:
                return [Failure(first.key, f"{len(first.tokens)} tokens do not fit the KV pool")]
        return []


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a bare RuntimeError.
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or "can't allocate memory" in str(error)


def _piece(sequence: Sequence, count: int) -> Piece:
    start, is_last = sequence.computed, count == sequence.uncomputed
    tokens = sequence.tokens[start : start + count]
    return Piece(tokens, start, sequence.pages, is_last, sequence.scored_by(count))


def _accept(generation: Generation, token: int, logprobs: Logprobs | None) -> Result:
    if generation.fault:
        return Failure(generation.sequence.key, generation.fault)
    if token == NO_TOKEN:
        return Failure(generation.sequence.key, "sampling failed: the logits are not finite")
    try:
        return generation.accept(token, logprobs)
    except Exception as error:
        return _failure(generation, "decoding", error)


def _failure(generation: Generation, stage: str, error: Exception) -> Failure:
    return Failure(generation.sequence.key, f"{stage} failed: {first_line(error)}")
