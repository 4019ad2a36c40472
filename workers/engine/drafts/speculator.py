"""Adding drafts to a step, and checking them against the tokens that are then sampled.

A draft never chooses a token. It only gets the logits after it computed early, and those are used
if the job, sampling as it always does, comes to that very token. So drafts cannot change an output.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from tokenspool.workers.engine.batch import Chunk
from tokenspool.workers.engine.drafts.costs import LearnedCosts, MeasuredCosts
from tokenspool.workers.engine.drafts.draft import MAX_DRAFT_TOKENS, Draft
from tokenspool.workers.engine.drafts.lookup import Lookup
from tokenspool.workers.engine.drafts.model import DraftModel, Follower, ModelDrafter
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.results import Output, Result
from tokenspool.workers.engine.sampling.grammar import wait_for_fresh_masks
from tokenspool.workers.engine.scheduler import MAX_SCORED_ROWS, Scheduler
from tokenspool.workers.engine.sequence import Sequence

# A lookup is free, so the draft model is asked only where its first token is less likely than this.
GOOD_LOOKUP_CHANCE = 0.7


@dataclass(frozen=True)
class Speculation:
    """How an engine drafts. The clock decides only how many rows are spent, never a token."""

    draft_model: DraftModel | None = None
    clock: Callable[[], float] = time.perf_counter
    step_seconds: Mapping[int, float] | None = None  # by rows, where steps overlap


@dataclass(eq=False, slots=True)
class _Job:
    generation: Generation
    lookup: Lookup
    follower: Follower


class Speculator:
    """Keeps each job's tail: tokens that are computed into its pages, but are not yet its own.

    They are in neither `tokens` nor `computed`, so the prefix cache never sees them. The KV of
    those that miss is written over before anything attends to it.
    """

    def __init__(self, options: Speculation, scheduler: Scheduler):
        self._scheduler, self._clock = scheduler, options.clock
        self._costs = MeasuredCosts(times) if (times := options.step_seconds) else LearnedCosts()
        self._drafter = options.draft_model and ModelDrafter(
            options.draft_model, scheduler, self._costs, options.clock
        )
        self._jobs: dict[Hashable, _Job] = {}
        # The drafted tokens that are still to be checked, each with the logits that follow it.
        self._tails: dict[Hashable, deque[tuple[int, Tensor]]] = {}
        self._started = 0.0
        self.drafted = self.accepted = 0

    def add(self, generation: Generation) -> None:
        sequence = generation.sequence
        self._jobs[sequence.key] = _Job(generation, Lookup(sequence.tokens), Follower(generation))

    def remove(self, key: Hashable) -> None:
        self._jobs.pop(key, None)
        self._tails.pop(key, None)

    def is_worth_waiting(self) -> bool:
        """Tell whether drafts seem to repay waiting for the tokens that are still on the device.

        A draft made now starts with a guess at such a token, and the rest is what it would gain.
        """
        if 2 * len(self._jobs) > self._costs.most_rows:
            return False
        rows = sum(job.generation.sequence.uncomputed or 1 for job in self._jobs.values())
        if (room := self._room(rows)) <= 0:
            return False
        hopes = []
        for job in self._jobs.values():
            if not job.generation.sequence.uncomputed and (most := _most_for(job, room + 1)) > 1:
                hopes.append(_guess(job, most).chances[1:])
                if self._drafter and sum(hopes[-1]) < (
                    hope := self._drafter.hope(job.follower, most)
                ):
                    hopes[-1] = [hope]
        if self._drafter:
            self._drafter.fade()
        return any(self._costs.worthwhile(hopes, rows, room))

    def is_checking(self, generations: Iterable[Generation | None]) -> bool:
        """Tell whether any of these has a tail, and so needs its next token at once."""
        tails = self._tails
        return bool(tails) and any(each and each.sequence.key in tails for each in generations)

    def drop_tails(self, chunks: dict[Sequence, Chunk]) -> None:
        """Forget the tails of those in a new step: they were preempted before their check."""
        for key in [key for key in self._tails if self._jobs[key].generation.sequence in chunks]:
            del self._tails[key]

    def extend(self, chunks: dict[Sequence, Chunk]) -> None:
        """Append to a step's chunks the drafts that are worth their rows."""
        if len(chunks) >= self._costs.most_rows:
            return
        rows, scored, jobs = 0, 0, []
        for sequence, chunk in chunks.items():
            rows, scored = rows + len(chunk.tokens), scored + len(chunk.scored)
            if chunk.wants_logits:
                jobs.append(self._jobs[sequence.key])
        room = self._room(rows, scored)
        if room > 0 and (drafts := self._draft(jobs, rows, room)):
            counts = self._costs.worthwhile([each.chances for each in drafts.values()], rows, room)
            for (job, draft), count in zip(drafts.items(), counts, strict=True):
                sequence = job.generation.sequence
                if count := self._scheduler.reserve(sequence, count):
                    chunk = chunks[sequence]
                    tokens = chunk.tokens + draft.tokens[:count]
                    chunks[sequence] = chunk._replace(tokens=tokens, drafted=count)
        self._started = self._clock()

    def keep_tails(self, chunks: dict[Sequence, Chunk], logits: Tensor) -> Tensor:
        """Take the drafts' rows from the logits of the step that `extend` saw. Return the rest."""
        if len(chunks) >= self._costs.most_rows:
            return logits
        seconds, rows, drafted = self._clock() - self._started, 0, 0
        for chunk in chunks.values():
            rows, drafted = rows + len(chunk.tokens), drafted + chunk.drafted
        if rows - drafted == len(chunks):
            self._costs.record(len(chunks), rows, seconds)
        if not drafted:
            return logits
        self.drafted += drafted
        first = start = logits.shape[0] - drafted
        for sequence, chunk in chunks.items():
            if chunk.drafted:
                job = self._jobs[sequence.key]
                own = logits[start : (start := start + chunk.drafted)]
                # Waiting for a mask, a view would keep the whole step's logits alive.
                own = own.clone() if job.generation.grammar else own
                tail = zip(chunk.tokens[-chunk.drafted :], own.unbind(), strict=True)
                self._tails[sequence.key] = deque(tail)
        return logits[:first]

    def verify(self, results: Iterable[Result]) -> dict[Generation, Tensor]:
        """Check sampled tokens against the tails. Return the next logits of the jobs that hit."""
        confirmed = {}
        for result in results if self._tails else ():
            if not (tail := self._tails.pop(result.key, None)):
                continue
            generation, (token, logits) = self._jobs[result.key].generation, tail.popleft()
            if isinstance(result, Output) and result.token == token:
                self._scheduler.commit({generation.sequence: 1})
                confirmed[generation] = logits
                if tail:
                    self._tails[result.key] = tail
            else:
                self._scheduler.reserve(generation.sequence, 0)
        self.accepted += len(confirmed)
        return confirmed

    def _room(self, rows: int, scored: int = 0) -> int:
        """Count the rows left for drafts. A step then takes no more memory than was measured."""
        most = min(self._scheduler.budget, self._costs.most_rows)
        return min(most - rows, MAX_SCORED_ROWS - scored)

    def _draft(self, jobs: list[_Job], rows: int, room: int) -> dict[_Job, Draft]:
        """Draft for each job from its grammar, or else its own tokens, or else the draft model."""
        wait_for_fresh_masks(job.generation.grammar for job in jobs)
        drafts, unsure = {}, {}
        for job in jobs:
            if (most := _most_for(job, room)) <= 0:
                continue
            if self._drafter:
                self._drafter.review(job.follower)
            draft = _guess(job, most)
            if self._drafter and not (draft.tokens and draft.chances[0] >= GOOD_LOOKUP_CHANCE):
                unsure[job.follower] = most
            if draft.tokens:
                drafts[job] = draft
        if self._drafter and unsure:
            for follower, draft in self._drafter.draft(unsure, rows, room).items():
                if draft.tokens:
                    drafts[self._jobs[follower.sequence.key]] = draft
        return drafts


def _most_for(job: _Job, room: int) -> int:
    left = job.generation.max_length - len(job.generation.sequence.tokens)
    return min(left - 1, MAX_DRAFT_TOKENS, room)


def _guess(job: _Job, most: int) -> Draft:
    draft, grammar = job.lookup.draft(most), job.generation.grammar
    if forced := grammar and grammar.forced_tokens()[:most]:
        return Draft(forced, [1.0] * len(forced))
    return draft
