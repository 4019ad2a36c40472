"""Drafts from a small model with the same vocabulary.

Its KV pool has the same page numbers as the large model's, so it needs no tables of its own. It
computes a job's tokens only when it is about to draft for it, and costs nothing in between.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.drafts.costs import StepCosts
from tokenspool.workers.engine.drafts.draft import Calibration, Draft
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.kernels.sampling import NO_TOKEN
from tokenspool.workers.engine.memory.devices import is_out_of_memory
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.pages import PAGE_TOKENS
from tokenspool.workers.engine.scheduler import Scheduler
from tokenspool.workers.engine.sequence import Sequence

# A pass catches up with prompts by so many tokens, or by this part of a step's if that is more.
# It then takes about as long as a step of the large model.
MIN_CATCH_UP_TOKENS, CATCH_UP_PART = 64, 4
# A job is not caught up with if it is behind by so many times the tokens that it may still make.
MAX_LAG_PER_TOKEN_LEFT = 16
# The log odds that a guess is right: before it is made, and above the model's own odds for it.
USUAL_LOG_ODDS, MODESTY = 0.7, 0.6
MAX_CONFIDENCE = 0.99
LEARNING_RATE = 0.3
# A pass's time as a share of the large model's: the first guess, and how fast it follows the clock.
FIRST_SHARE, SHARE_LEARNING_RATE = 0.1, 0.1
# While no pass seems to pay, its share fades, or one slow spell would end drafting for good.
SHARE_MEMORY_PER_STEP = 0.998


@dataclass(frozen=True)
class DraftModel:
    model: Model
    context_length: int
    vocabulary_size: int  # the ids that both models have


@dataclass(eq=False)
class Follower:
    """Where the draft model is in one job."""

    generation: Generation
    pages: object = None  # the table that `computed` refers to
    computed: int = 0
    guessed_at: int = 0  # the position of the first of `guesses`
    guesses: list[tuple[int, float]] = field(default_factory=list)  # with their log odds
    # For a guess that is yet to be made, and for one whose confidence is known.
    outlook: Calibration = field(default_factory=lambda: Calibration(LEARNING_RATE))
    calibration: Calibration = field(default_factory=lambda: Calibration(LEARNING_RATE))

    @property
    def sequence(self) -> Sequence:
        return self.generation.sequence


class ModelDrafter:
    def __init__(
        self, small: DraftModel, scheduler: Scheduler, costs: StepCosts, clock: Callable[[], float]
    ):
        """Allocate the draft model's KV pool. `costs` are the large model's."""
        self._small, self._scheduler, self._costs, self._clock = small, scheduler, costs, clock
        self._share = FIRST_SHARE
        # The prefix that each full page holds in this pool, which may lag behind the other.
        self._hash_of: dict[int, bytes] = {}
        small.model.allocate(scheduler.pages.count)

    def draft(self, most: dict[Follower, int], rows: int, room: int) -> dict[Follower, Draft]:
        """Guess a token for all jobs in each pass, for as long as another pass seems to pay.

        The jobs must have been reviewed. The step has `rows` so far, and `room` for more.
        """
        drafts = {each: Draft([], []) for each in most if self._may_draft(each, most[each])}
        active, tokens, spent, costs = list(drafts), float(rows), 0.0, self._costs
        self.fade()
        while active := self._promising(active, drafts, rows, tokens, spent)[:room]:
            active = self._guess({each: drafts[each] for each in active})
            rows, room = rows + len(active), room - len(active)
            tokens += sum(drafts[each].chances[-1] for each in active)
            spent += self._share * costs.of(len(active) or 1)
            active = [each for each in active if len(drafts[each].tokens) < most[each]]
        return drafts

    def hope(self, follower: Follower, most: int) -> float:
        """Return the chance of a job's first guess, less its pass's cost, in a step without one."""
        follower.outlook.fade()
        if not self._may_draft(follower, most):
            return 0.0
        return max(0.0, follower.outlook.chance(USUAL_LOG_ODDS) - self._share)

    def fade(self) -> None:
        self._share *= SHARE_MEMORY_PER_STEP

    def _may_draft(self, follower: Follower, most: int) -> bool:
        known = len(follower.sequence.tokens)
        lag, left = known - follower.computed, follower.generation.max_length - known
        return known + most <= self._small.context_length and lag <= MAX_LAG_PER_TOKEN_LEFT * left

    def review(self, follower: Follower) -> None:
        """Learn from the last guesses, and work out which positions have the right KV."""
        sequence, hits = follower.sequence, 0
        follower.outlook.fade()
        if follower.guesses:
            made = sequence.tokens[follower.guessed_at :]
            for token, (guess, log_odds) in zip(made, follower.guesses, strict=False):
                follower.outlook.record(USUAL_LOG_ODDS, token == guess)
                follower.calibration.record(log_odds, token == guess)
                if token != guess:
                    break
                hits += 1
            follower.computed = min(follower.computed, follower.guessed_at + hits)
            follower.guesses = []
        if follower.pages is not sequence.pages:  # It is new, or was preempted.
            follower.pages, follower.computed = sequence.pages, 0
        hashes, last = sequence.page_hashes(), len(sequence.tokens) - 1
        for index in range(follower.computed // PAGE_TOKENS, last // PAGE_TOKENS):
            if self._hash_of.get(sequence.pages[index]) != hashes[index]:
                break
            follower.computed = (index + 1) * PAGE_TOKENS
        follower.computed = min(follower.computed, last)

    def _promising(
        self,
        active: list[Follower],
        drafts: dict[Follower, Draft],
        rows: int,
        tokens: float,
        spent: float,
    ) -> list[Follower]:
        """Choose the jobs for which one more pass would most raise the step's tokens a second."""

        def hope(each: Follower) -> float:
            so_far = drafts[each].chances
            return (so_far[-1] if so_far else 1) * each.outlook.chance(USUAL_LOG_ODDS)

        ranked, cost = sorted(active, key=hope, reverse=True), self._costs.of
        taken, best = 0, tokens / (cost(rows) + spent)
        for count, each in enumerate(ranked, 1):
            tokens += hope(each)
            if (rate := tokens / (cost(rows + count) + spent + self._share * cost(count))) > best:
                taken, best = count, rate
        return ranked[:taken]

    def _guess(self, drafts: dict[Follower, Draft]) -> list[Follower]:
        """Run one pass, and return the jobs whose drafts it has made a token longer."""
        chunks, left = {}, max(MIN_CATCH_UP_TOKENS, self._scheduler.budget // CATCH_UP_PART)
        for follower, draft in drafts.items():
            if chunk := self._chunk(follower, draft, left):
                chunks[follower] = chunk
                left -= len(chunk.tokens) - 1
        ready = [each for each, chunk in chunks.items() if chunk.wants_logits]
        try:
            guesses = self._run(chunks, ready) if chunks else []
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return []
        for follower, chunk in chunks.items():
            self._advance(follower, len(chunk.tokens))
        grown = []
        for follower, (token, confidence) in zip(ready, guesses, strict=True):
            if token == NO_TOKEN:
                continue
            draft, confidence = drafts[follower], min(confidence, MAX_CONFIDENCE)
            log_odds = math.log(confidence / (1 - confidence)) + MODESTY
            so_far = draft.chances[-1] if draft.chances else 1
            draft.tokens.append(token)
            draft.chances.append(so_far * follower.calibration.chance(log_odds))
            follower.guessed_at = len(follower.sequence.tokens)
            follower.guesses.append((token, log_odds))
            grown.append(follower)
        return grown

    def _chunk(self, follower: Follower, draft: Draft, spare: int) -> Chunk | None:
        """Return the job's next tokens to compute, which may be `spare` more than one."""
        sequence, start = follower.sequence, follower.computed
        if self._scheduler.reserve(sequence, len(draft.tokens) + 1) <= len(draft.tokens):
            return None
        tokens = draft.tokens[-1:] or sequence.tokens[start : start + spare + 2]
        if not (is_last := len(tokens) <= spare + 1):
            # Others may share these pages, and a write to half a page can spoil the rest.
            tokens = tokens[: max(0, (start + spare + 1) // PAGE_TOKENS * PAGE_TOKENS - start)]
        size = self._small.vocabulary_size
        tokens = [token if token < size else 0 for token in tokens]
        return Chunk(tokens, start, sequence.pages, is_last) if tokens else None

    def _run(self, chunks: dict[Follower, Chunk], ready: list[Follower]) -> list[tuple[int, float]]:
        """Return a token for each of `ready`, and the probability of its likeliest one."""
        for tokens, start, pages, *_ in chunks.values():
            for index in range(start // PAGE_TOKENS, (start + len(tokens) - 1) // PAGE_TOKENS + 1):
                self._hash_of.pop(pages[index], None)
        model, started = self._small.model, self._clock()
        logits = model.forward(StepBatch(chunks.values()))[:, : self._small.vocabulary_size]
        if not ready:
            return []
        # With the job's own random numbers, like logits give the same token.
        params = [each.generation.sampler.params_after(len(each.guesses)) for each in ready]
        tokens, confidences = model.kernels.sample(logits, params), logits.softmax(1).amax(1)
        rows = sum(len(chunk.tokens) for chunk in chunks.values())
        # After a draft that was all right, a job is two tokens ahead. More is catching up.
        if rows <= 2 * len(ready) and (large := self._costs.unit_seconds * self._costs.of(rows)):
            share = min((self._clock() - started) / large, 3 * self._share)
            self._share += SHARE_LEARNING_RATE * (share - self._share)
        return list(zip(tokens, confidences.tolist(), strict=True))

    def _advance(self, follower: Follower, count: int) -> None:
        """Record that tokens were computed, and offer the pages that they fill to other jobs."""
        sequence, first = follower.sequence, follower.computed // PAGE_TOKENS
        follower.computed += count
        hashes = sequence.page_hashes()
        for index in range(first, min(follower.computed // PAGE_TOKENS, len(hashes))):
            self._hash_of[sequence.pages[index]] = hashes[index]
