"""The step loop: schedule, run, sample, report.

With overlap, a step's tokens are read only once the next forward pass is queued, which takes them
straight from the device. The host then decodes, checks stops and prepares penalties and masks
while the device works. Sampling still sees every earlier token, so the output is the same.

With drafts, a step samples a job again and again, for as long as it has that job's next logits.
Those need each token at once, so steps stop overlapping for as long as drafts repay that.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Hashable
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from tokenspool.errors import first_line
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.drafts.speculator import Speculation, Speculator
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.kernels.interface import Kernels, SamplesAsync
from tokenspool.workers.engine.kernels.transfer import upload
from tokenspool.workers.engine.memory.devices import is_out_of_memory, return_free_blocks
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.pages import PagePool, pages_for, pages_for_window
from tokenspool.workers.engine.results import Failure, Result
from tokenspool.workers.engine.sampling.grammar import wait_for_fresh_masks
from tokenspool.workers.engine.sampling.pending import PendingTokens, Sample
from tokenspool.workers.engine.scheduler import Schedule, Scheduler
from tokenspool.workers.engine.sequence import Sequence
from tokenspool.workers.engine.vision.prompt import image_rows
from tokenspool.workers.engine.warm_up import warm_up
from tokenspool.workers.engine.windows import WindowPool

log = logging.getLogger(__name__)

MAX_MASK_WAIT = 0.005  # seconds


class Engine:
    """Generates tokens for many jobs at once. One thread must add, remove and step."""

    def __init__(
        self,
        model: Model,
        kv_tokens: int,
        step_tokens: int,
        overlap: bool | None = None,
        max_prefill_tokens: int | None = None,
        window_tokens: int | None = None,
        doubling_context: float = math.inf,
        speculation: Speculation | None = None,
        warms_up: bool = False,
        mutual_rows: int = 0,
    ):
        """Allocate the model's KV pool. Steps overlap by default if the kernels allow it.

        Windowed layers get a pool of `window_tokens`. Unless that is the smaller one, they just
        share the others' page tables. It has room for the `mutual_rows` of an image that must be
        computed in one step.
        """
        self.model = model
        pages, window_pages = pages_for(kv_tokens), pages_for(window_tokens or kv_tokens)
        window = max(shape.window for shape in model.kv_shapes)
        if mutual_rows:
            window_pages = max(window_pages, pages_for_window(window + mutual_rows))
        windows = WindowPool(window_pages, window) if window and window_pages < pages else None
        self.scheduler = Scheduler(
            PagePool(pages), step_tokens, max_prefill_tokens, windows, doubling_context
        )
        model.allocate(pages, window_pages if windows else None)
        self._generations: dict[Hashable, Generation] = {}
        self._refused: dict[Hashable, Failure] = {}
        self._with_images: set[Hashable] = set()
        # Logits that wait for their grammar's mask, while the other sequences go on.
        self._parked: dict[Generation, Tensor] = {}
        self._sample_tokens = _sampler(model.kernels)
        self._overlap = isinstance(model.kernels, SamplesAsync) if overlap is None else overlap
        self._pending: PendingTokens | None = None
        if warms_up:
            seconds = warm_up(model, step_tokens)
            speculation = speculation and replace(speculation, step_seconds=seconds)
        self.speculator = Speculator(speculation, self.scheduler) if speculation else None
        if warms_up and speculation and speculation.draft_model:
            warm_up(speculation.draft_model.model, step_tokens // 2 + 1)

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
            if generation.sequence.images:
                self._with_images.add(key)
            if self.speculator:
                self.speculator.add(generation)

    def remove(self, key: Hashable) -> None:
        generation = self._generations.pop(key, None)
        if generation and not self._refused.pop(key, None):
            self.scheduler.remove(generation.sequence)
            self._parked.pop(generation, None)
            self._with_images.discard(key)
            if self._pending:
                self._pending.forget(generation)
            if self.speculator:
                self.speculator.remove(key)

    @torch.inference_mode()
    def step(self) -> list[Result]:
        """Schedule, run and sample one batch, and report the tokens that are ready.

        A fault of one sequence is a Failure. An exception means that the engine is broken.
        """
        if self._refused:
            return self._report(list(self._refused.values()))
        if self.scheduler.awaiting and (failures := self._unencodable()):
            return self._report(failures)
        pending, self._pending = self._pending, None
        if pending and self.speculator and self.speculator.is_worth_waiting():
            return self._report(pending.results())
        plan, chunks = self._schedule(pending)
        if not plan:
            return self._follow_drafts(self._report(self._idle(pending)))
        try:
            logits = self._run(chunks, pending)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            # With tokens still to read, some sequences may end; the next step tries again.
            return self._report(pending.results() if pending else self._shrink(chunks, error))
        running = len(self._generations)
        earlier = self._report(pending.results()) if pending else []
        has_ended = len(self._generations) < running
        self.scheduler.advance(self._without_ended(plan) if has_ended else plan)
        sampled = self._report(self._or_redo(partial(self._sample, chunks, logits)))
        return earlier + self._follow_drafts(sampled)

    def _schedule(self, pending: PendingTokens | None) -> tuple[Schedule, dict[Sequence, Chunk]]:
        """Plan the step, with a placeholder for each token that is still on the device."""
        with pending.placeholders() if pending else contextlib.nullcontext():
            plan = self.scheduler.plan()
            chunks = _chunks(plan)
        if self._parked:
            # One that was preempted gets its logits again when it is recomputed.
            self._parked = {g: row for g, row in self._parked.items() if not g.sequence.uncomputed}
        return plan, chunks

    def _run(self, chunks: dict[Sequence, Chunk], pending: PendingTokens | None) -> Tensor:
        if self.speculator:
            self.speculator.drop_tails(chunks)
        if pending or not self.speculator:
            return self._forward(chunks, pending.tokens if pending else None)
        self.speculator.extend(chunks)
        return self.speculator.keep_tails(chunks, self._forward(chunks))

    def _forward(self, chunks: dict[Sequence, Chunk], sampled: Tensor | None = None) -> Tensor:
        batch = StepBatch(chunks.values(), sampled)
        if self._with_images:
            pairs = ((sequence.images, chunk) for sequence, chunk in chunks.items())
            batch.images = image_rows(pairs, batch.columns.positions)
        return self.model.forward(batch)

    def _unencodable(self) -> list[Result]:
        waiting = self.scheduler.awaiting
        return [Failure(s.key, s.images.fault) for s in waiting if s.images and s.images.fault]

    def _follow_drafts(self, results: list[Result]) -> list[Result]:
        """Add to the results the tokens that follow each drafted one which they confirm."""
        latest = results
        while self.speculator and (confirmed := self.speculator.verify(latest)):
            self._parked |= confirmed
            wait_for_fresh_masks(each.grammar for each in confirmed)
            latest = self._report(self._or_redo(partial(self._sample_rows, [], None)))
            results = results + latest
        return results

    def _without_ended(self, plan: Schedule) -> Schedule:
        return {each: count for each, count in plan.items() if each.key in self._generations}

    def _sample(self, chunks: dict[Sequence, Chunk], logits: Tensor) -> list[Result]:
        """Score the prompts, then sample each finished row, or park it until its mask is ready.

        A sequence that its pending token has just ended was computed in vain: its row is None.
        """
        ready = [self._generations.get(s.key) for s, chunk in chunks.items() if chunk.wants_logits]
        if logits.shape[0] > len(ready):
            self._score_prompts(chunks, logits[len(ready) :])
            logits = logits[: len(ready)]
        grammars = {row: each.grammar for row, each in enumerate(ready) if each and each.grammar}
        if grammars:
            if self._overlap:
                wait_for_fresh_masks(grammars.values())
            late = futures.wait({each.mask for each in grammars.values()}, 0).not_done
            if rows := [row for row, each in grammars.items() if each.mask in late]:
                self._park(ready, logits, rows)
        return self._sample_rows(ready, logits)

    def _park(self, ready: list[Generation | None], logits: Tensor, rows: list[int]) -> None:
        """Set rows aside until their masks are done, and take them out of `ready`."""
        kept = logits.index_select(0, upload(torch.tensor(rows), logits.device))
        for row, own in zip(rows, kept.unbind(), strict=True):
            self._parked[cast(Generation, ready[row])], ready[row] = own, None

    def _score_prompts(self, chunks: dict[Sequence, Chunk], logits: Tensor) -> None:
        parts = logits.split([len(chunk.scored) for chunk in chunks.values()])
        for (sequence, chunk), rows in zip(chunks.items(), parts, strict=True):
            if not chunk.scored:
                continue
            generation = self._generations[sequence.key]
            try:
                generation.score_prompt(rows, chunk.scored)
            except Exception as error:
                generation.fault = f"scoring failed: {first_line(error)}"

    def _wait_for_masks(self) -> list[Result]:
        """Wait for a mask or an image, but only briefly: the caller may have jobs to add."""
        masks = [generation.grammar.mask for generation in self._parked if generation.grammar]
        awaited = [*masks, *self.scheduler.awaiting.values()]
        futures.wait(awaited, MAX_MASK_WAIT, futures.FIRST_COMPLETED)
        return self._sample_rows([], None)

    def _sample_rows(self, ready: list[Generation | None], logits: Tensor | None) -> list[Result]:
        """Start sampling these rows, and the parked ones whose masks have come.

        With overlap, the next step reads the tokens.
        """
        logits = logits if any(ready) else None
        if resumed := [generation for generation in self._parked if generation.can_sample]:
            rows = torch.stack([self._parked.pop(generation) for generation in resumed])
            ready = [*resumed] if logits is None else [*ready, *resumed]
            logits = rows if logits is None else torch.cat([logits, rows])
        if logits is None:
            return []
        pending = PendingTokens(ready, logits, self._sample_tokens)
        if not self._overlap or (self.speculator and self.speculator.is_checking(ready)):
            return pending.results()
        self._pending = pending
        return []

    def _report(self, results: list[Result]) -> list[Result]:
        """Pass the results on, and remove the generations that they end."""
        for result in results:
            if isinstance(result, Failure) or result.finish_reason:
                self.remove(result.key)
        return results

    def _idle(self, pending: PendingTokens | None) -> list[Result]:
        """Collect what a step with nothing to compute can still report."""
        results = pending.results() if pending else []
        return results or self._fail_oversized() or self._or_redo(self._wait_for_masks)

    def _or_redo(self, sample: Callable[[], list[Result]]) -> list[Result]:
        """Sample. If memory runs out, compute the rows again in smaller batches, or fail the last.

        Their logits cannot be kept, since sampling edits them in place.
        """
        try:
            return sample()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            reason = first_line(error)
        self._parked.clear()
        return_free_blocks()
        unsampled = [each for each in self.scheduler.sequences if not each.uncomputed]
        if len(unsampled) == 1:
            return [Failure(unsampled[0].key, f"out of memory, even alone: {reason}")]
        log.warning("Out of memory in sampling for %d jobs; going on with fewer", len(unsampled))
        self.scheduler.redo(unsampled)
        return []

    def _shrink(self, chunks: dict[Sequence, Chunk], error: Exception) -> list[Result]:
        """Lower the token budget after running out of memory. At one token, fail its job."""
        # cuBLAS and Triton take memory from the driver, and cannot use what torch has cached.
        return_free_blocks()
        plan = {sequence: len(chunk.tokens) for sequence, chunk in chunks.items()}
        tokens = sum(plan.values())
        if tokens == 1 or self.scheduler.budget == 1:
            key = next(iter(plan)).key
            return [Failure(key, f"out of memory, even alone: {first_line(error)}")]
        log.warning("Out of memory in a step of %d tokens; going on with fewer", tokens)
        self.scheduler.shrink(plan)
        return []

    def _fail_oversized(self) -> list[Result]:
        """Fail the first sequence in line if it needs more pages than the pool has."""
        pool = self.scheduler.pages.count
        for first in self.scheduler.sequences[:1]:
            if pages_for(len(first.tokens)) > pool:
                return [Failure(first.key, f"{len(first.tokens)} tokens do not fit the KV pool")]
        return []


def _chunks(plan: Schedule) -> dict[Sequence, Chunk]:
    chunks, new = {}, tuple.__new__  # Chunk's own constructor would take as long as all the rest.
    for sequence, count in plan.items():
        known, start = sequence.tokens, sequence.computed
        tokens, is_last = known[start : start + count], start + count == len(known)
        scored = sequence.unscored and sequence.scored_by(count)
        fields = (tokens, start, sequence.pages, is_last, scored, sequence.window_pages, 0)
        chunks[sequence] = new(Chunk, fields)
    return chunks


def _sampler(kernels: Kernels) -> Sample:
    return kernels.sample_async if isinstance(kernels, SamplesAsync) else kernels.sample
