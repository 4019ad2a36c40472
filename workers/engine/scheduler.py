"""Deciding which tokens a step computes, within a token budget and the pages there are.

There is no prefill phase and no decode phase. Chunked prompts, prefix hits, preemption and
takeovers are all just sequences with more or fewer tokens left to compute.
"""

import bisect
import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from operator import attrgetter
from typing import Any, NamedTuple

from tokenspool.workers.engine import sharing
from tokenspool.workers.engine.pages import PAGE_TOKENS, PagePool, pages_for
from tokenspool.workers.engine.sequence import Sequence
from tokenspool.workers.engine.vision.prompt import PromptImages
from tokenspool.workers.engine.windows import WindowPool

Schedule = dict[Sequence, int]

# A row of logits can be a megabyte, so a step scores only so many prompt tokens.
MAX_SCORED_ROWS = 64
# A prompt passes the first in line if that has this many times more tokens left to compute.
MIN_PASSING_RATIO = 2
# The first keeps one part in so many of the budget.
FIRST_PROMPTS_PART = 4
# A chunk's tokens share one reading of the KV, so fewer than these would hardly be quicker.
MIN_PORTION_TOKENS = 8


class Prefix(NamedTuple):
    """The cached start of a sequence: all its pages, and those of its last window."""

    pages: list[int]
    window_pages: list[int]


class Scheduler:
    def __init__(
        self,
        pages: PagePool,
        step_tokens: int,
        max_prefill_tokens: int | None = None,
        windows: WindowPool | None = None,
        doubling_context: float = math.inf,
    ):
        """Schedule up to `step_tokens` tokens a step.

        While any sequence decodes, prompts get at most `max_prefill_tokens` of them. With
        `windows`, a sequence needs pages from there as well. A prompt's token counts double
        after `doubling_context` others, and so on, since it attends to them all.
        """
        self._doubling_context = doubling_context
        self._max_prefill_tokens = max_prefill_tokens or step_tokens
        self.pages = pages
        self.windows = windows
        self.sequences: list[Sequence] = []  # by priority, then each scope's oldest in turn
        self.preemptions = 0
        self.awaiting: dict[Sequence, Future[Any]] = {}  # prompts that wait for an image's rows
        self._step_tokens = step_tokens
        self.budget = step_tokens  # lower for a while, after memory has run out
        self._max_sequences = step_tokens

    def add(self, sequence: Sequence) -> None:
        """Put a sequence behind its scope's others, and behind as many of each other scope's.

        Prompts are computed in this order, so one API key's cannot keep another's back.
        """
        priority, counts = attrgetter("priority"), Counter[str]()
        start = bisect.bisect_left(self.sequences, sequence.priority, key=priority)
        place = bisect.bisect_right(self.sequences, sequence.priority, key=priority)
        scopes = [each.scope for each in self.sequences[start:place]]
        own = scopes.count(sequence.scope)
        for index, scope in enumerate(scopes if own < len(scopes) else (), start):
            counts[scope] += 1
            if counts[scope] > own + 1 and counts[sequence.scope] == own:
                place = index
                break
        self.sequences.insert(place, sequence)

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self._clear(sequence)

    def plan(self) -> Schedule:
        """Decide how many tokens each sequence computes next. Decoding ones go first."""
        plan: Schedule = {}
        most = min(self.budget, self._max_sequences)
        prompts, preemptions = [], self.preemptions
        for sequence in self.sequences:
            known, held = len(sequence.tokens), len(sequence.pages) * PAGE_TOKENS
            if not held or (left := known - sequence.computed) > 1:
                prompts.append(sequence)
            elif not left or len(plan) == most:
                continue
            elif (known <= held and not self.windows) or self._grow(sequence):
                plan[sequence] = 1
            else:
                prompts.append(sequence)
        if prompts and len(plan) < most:
            firsts: dict[str, Sequence] = {}
            for sequence in prompts:
                firsts.setdefault(sequence.scope, sequence)
            self._admit_firsts(firsts.values())
            if going := [each for each in prompts if each.pages or firsts[each.scope].pages]:
                self._add_prompts(plan, sorted(going, key=lambda each: not each.has_turn), most)
            for scope in firsts.keys() - {each.scope for each in (*plan, *self.awaiting)}:
                firsts[scope].waited += 1
        if self.preemptions == preemptions:
            return plan
        return {sequence: count for sequence, count in plan.items() if sequence.pages}

    def _admit_firsts(self, firsts: Iterable[Sequence]) -> None:
        """Find pages for each key's first prompt, and begin the turns that are due."""
        may_begin_turn = True
        for first in sharing.in_asking_order(firsts, self.sequences):
            takes_turn = may_begin_turn and sharing.is_due(first)
            if not first.pages and not self._admit(first, takes_turn):
                may_begin_turn &= not takes_turn  # It gets in once the turns under way have ended.
            elif takes_turn:
                sharing.begin_turn(first)

    def _add_prompts(self, plan: Schedule, prompts: list[Sequence], most: int) -> None:
        """Spend what decoding has left of the budget on `prompts`, for up to `most` sequences."""
        left = min(self.budget - len(plan), self._max_prefill_tokens if plan else self.budget)
        scored_left = MAX_SCORED_ROWS
        # No sequence overtakes one of its key that waits for pages, so a long one cannot starve.
        held_up: set[str] = set()
        chunks: Schedule = {}
        self.awaiting = {}
        for sequence, limit in self._portions(prompts, left):
            before = chunks.get(sequence, 0)
            if left <= 0 or (len(plan) + len(chunks) == most and not before):
                break
            if not sequence.pages:
                is_kept_back = before or sequence.scope in held_up
                if is_kept_back or self._is_about_to_be_cached(sequence, chunks):
                    continue
                if not self._admit(sequence):
                    held_up.add(sequence.scope)
                    continue
            portion = min(left, limit)
            cost = self._cost(sequence, portion)
            count = min(sequence.uncomputed, before + math.ceil(portion / cost))
            scored_left += len(sequence.scored_by(before))
            if excess := sequence.scored_by(count)[scored_left:]:
                count = excess.start - sequence.computed
            if sequence.images:
                count = self._fit_to_images(sequence, sequence.images, count)
            if count and self.windows:
                count = self._grow_window(self.windows, sequence, count)
                if not count:
                    held_up.add(sequence.scope)
            if count:
                chunks[sequence] = count
                left -= math.ceil((count - before) * cost)
                scored_left -= len(sequence.scored_by(count))
        plan |= chunks

    def _fit_to_images(self, sequence: Sequence, images: PromptImages, count: int) -> int:
        """End a chunk before an image that is not encoded yet, and never within an uncuttable one.

        That may take a step beyond its budget, by one image.
        """
        start = sequence.computed
        count, awaited = images.ready(start, count)
        if awaited:
            self.awaiting[sequence] = awaited
        return count and max(count, images.uncuttable(start + count).stop - start)

    def _portions(self, prompts: list[Sequence], budget: int) -> Iterator[tuple[Sequence, int]]:
        """Yield the prompts in the order in which they are served, each with the most it may take.

        That is by priority and age, except that the first gets only its share before much shorter
        ones pass it. So any prompt is the first in the end, and then advances at every step.
        """
        first, *others = prompts
        beside = min(budget, self._max_prefill_tokens)
        yield first, max(1, beside // FIRST_PROMPTS_PART)
        passing = self._passing(first, others)
        for each in sorted(passing, key=passing.__getitem__):
            yield each, budget
        if any(each.pages for each in passing.keys() - self.awaiting) and beside < budget:
            return  # A full step of the long prompt would hold up their first tokens.
        yield first, budget
        yield from ((each, budget) for each in others if each not in passing)

    def _passing(self, first: Sequence, others: list[Sequence]) -> dict[Sequence, int]:
        """Return the prompts that may pass the first, with the tokens that each has to compute."""
        passing, has_room = {}, bool(first.pages)
        for each in others:
            if each.priority <= first.priority and (has_room or each.pages):
                length = self._to_compute(each)
                has_room &= bool(each.pages) or pages_for(length) <= self.pages.free
                if length * MIN_PASSING_RATIO <= first.uncomputed and (has_room or each.pages):
                    passing[each] = length
        return passing

    def _cost(self, sequence: Sequence, portion: int) -> float:
        """Return how many tokens of its portion of the budget one of this prompt's takes."""
        most = max(1, portion / MIN_PORTION_TOKENS)
        return min(1 + sequence.computed / self._doubling_context, most)

    def _to_compute(self, sequence: Sequence) -> int:
        """Estimate what is left of a prompt. Each cached page is looked up once."""
        if sequence.pages:
            return sequence.uncomputed
        hashes, reusable = sequence.page_hashes(), self._reusable_pages(sequence)
        seen = sequence.pages_seen
        while seen < reusable and self.pages.find(hashes[seen]) is not None:
            seen += 1
        sequence.pages_seen = seen
        return len(sequence.tokens) - seen * PAGE_TOKENS

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Hold pages for `count` tokens beyond the known ones, and give back any further ones.

        It takes only pages that are free. Return how many of those tokens have one.
        """
        known = len(sequence.tokens)
        tables = [(self.pages, sequence.pages)]
        if self.windows:
            tables.append((self.windows.pages, sequence.window_pages))
        for pool, table in tables:
            wanted = pages_for(known + count)
            if len(table) > wanted:
                pool.release(table[wanted:])
                del table[wanted:]
            while len(table) < wanted and pool.free:
                table.append(pool.allocate())
            count = max(0, min(count, len(table) * PAGE_TOKENS - known))
        return count

    def advance(self, plan: Schedule) -> None:
        """Record that a step has computed the plan."""
        self.commit(plan)
        self.budget = min(self._step_tokens, self.budget + 1)
        if self._max_sequences < self._step_tokens and not all(each.uncomputed for each in plan):
            self._max_sequences += 1

    def commit(self, plan: Schedule) -> None:
        """Count these tokens as computed, and offer the pages that they fill to the cache."""
        for sequence, count in plan.items():
            if sequence.unscored:
                sequence.unscored = sequence.unscored[len(sequence.scored_by(count)) :]
            sequence.computed = computed = sequence.computed + count
            if computed % PAGE_TOKENS < count or self.windows:
                filled = range((computed - count) // PAGE_TOKENS, computed // PAGE_TOKENS)
                for index in filled:
                    self.pages.cache(sequence.pages[index], sequence.page_hashes()[index])
                if self.windows:
                    self.windows.slide(sequence, filled)
                if sequence.images:
                    sequence.images.release(computed)

    def shrink(self, plan: Schedule) -> None:
        """Halve the budget after the plan ran out of memory. It grows back by one a step."""
        self.budget = max(1, min(self.budget, sum(plan.values())) // 2)
        for sequence in [each for each in self.sequences if each in plan][self.budget :]:
            self._preempt(sequence)

    def redo(self, unsampled: list[Sequence]) -> None:
        """Compute these again, half as many at a time, since sampling them ran out of memory.

        The limit grows back by one with each step that samples.
        """
        self._max_sequences = max(1, len(unsampled) // 2)
        for sequence in unsampled:
            self._preempt(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for the next token. Return False if that preempts the sequence itself."""
        if len(sequence.pages) < pages_for(len(sequence.tokens)):
            while sequence.pages and not self.pages.free:
                self._preempt_next()
            if sequence.pages:
                sequence.pages.append(self.pages.allocate())
        if self.windows and sequence.pages:
            self._grow_window(self.windows, sequence, 1)
        return bool(sequence.pages)

    def _grow_window(self, windows: WindowPool, sequence: Sequence, count: int) -> int:
        """Find window pages for up to `count` tokens. Return 0 if that preempts the sequence.

        Others are preempted only for the first token or image: a prompt can take smaller chunks.
        """
        while sequence.pages:
            granted, start = windows.extend(sequence, count), sequence.computed
            if sequence.images and (whole := sequence.images.uncuttable(start + granted)):
                granted = max(0, whole.start - start)
            if granted:
                return granted
            self._preempt_next()
        return 0

    def _match_prefix(self, sequence: Sequence) -> Prefix:
        hashes = sequence.page_hashes()[: self._reusable_pages(sequence)]
        pages = self.pages.match_prefix(hashes)
        if not self.windows:
            return Prefix(pages, [])
        length, window_pages = self.windows.match_prefix(hashes[: len(pages)])
        return Prefix(pages[:length], window_pages)

    def _admit(self, sequence: Sequence, takes_turn: bool = False) -> bool:
        """Give a sequence pages for all its known tokens, from those that owe them if need be."""
        prefix = self._match_prefix(sequence)
        if not self._fits(sequence, prefix):
            givers = sharing.owing(sequence, self.sequences, takes_turn)
            if not self._fits(sequence, prefix, givers):
                return False
            while not self._fits(sequence, prefix):
                self._preempt(givers.pop(0))
        found, needed = prefix.pages, pages_for(len(sequence.tokens)) - len(prefix.pages)
        if self.windows:
            self.windows.admit(sequence, len(found), prefix.window_pages)
        self.pages.share(found)
        sequence.pages = array("i", found + [self.pages.allocate() for _ in range(needed)])
        sequence.computed = len(found) * PAGE_TOKENS
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return True

    def _fits(self, sequence: Sequence, prefix: Prefix, givers: Collection[Sequence] = ()) -> bool:
        """Tell whether there would be room for a sequence, were `givers` to give theirs back."""
        (found, window), windows = prefix, self.windows
        if windows:
            needed = windows.needed(sequence, len(found), window, self._max_prefill_tokens)
            given = (each.window_pages[each.pages_passed :] for each in givers)
            if needed > windows.pages.room_beside(window, given):
                return False
        room = self.pages.room_beside(found, (each.pages for each in givers))
        return pages_for(len(sequence.tokens)) - len(found) <= room

    @staticmethod
    def _reusable_pages(sequence: Sequence) -> int:
        # Pages keep no logits, so a token whose logits are wanted is always computed.
        wanted = sequence.unscored[0] if sequence.unscored else len(sequence.tokens) - 1
        return wanted // PAGE_TOKENS

    def _is_about_to_be_cached(self, sequence: Sequence, chunks: Schedule) -> bool:
        """Tell whether another is about to compute a page that the sequence lacks anyway."""
        hashes, reusable = sequence.page_hashes(), self._reusable_pages(sequence)
        for other in (*chunks, *self.awaiting):
            index = other.computed // PAGE_TOKENS
            is_shared = index < reusable and hashes[index] in other.page_hashes()[index : index + 1]
            if is_shared and self.pages.find(hashes[index]) is None:
                return True
        return False

    def _preempt_next(self) -> None:
        self._preempt(next(iter(sharing.in_giving_order(self.sequences))))

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += bool(sequence.pages)
        sequence.turn_ends = 0
        self._clear(sequence)

    def _clear(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        if self.windows:
            self.windows.clear(sequence)
        if sequence.images:
            sequence.images.release()
            self.awaiting.pop(sequence, None)
        sequence.pages, sequence.computed, sequence.pages_seen = array("i"), 0, 0
