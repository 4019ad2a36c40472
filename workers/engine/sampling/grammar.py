"""Holding one job's tokens to a grammar, with the slow part on other threads."""

import threading
import time
import weakref
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from numpy.typing import NDArray

from tokenspool.tasks.grammars.limits import parser_limits
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.workers.engine.sampling.schema_checks import SchemaChecks
from tokenspool.workers.engine.text import DIGITS, Vocabulary

# A bit for each token, lowest first, which is set if the token may come next.
Bits = NDArray[np.uint8]

MAX_CACHED_GRAMMARS = 16
MAX_MASK_ROWS = 1024
# Every 64-bit integer fits, and a float has only 17 digits that count.
MAX_DIGITS_IN_A_ROW = 24
# A mask that takes longer is slow, and that grammar's next masks are made apart from the others'.
MAX_QUICK_MASK_SECONDS = 0.005
MASKS_APART = 32
# Masks that are made together are late after this, and so much more for each.
LATE_SECONDS, LATE_SECONDS_PER_MASK = 0.02, 0.0002
# How long a step waits for masks that were begun just now. Most take far less.
MAX_FRESH_MASK_WAIT, MAX_WAIT_PER_MASK = 0.002, 0.00004

# A thread is started only when none is idle, so no mask waits for another. A job has one at a time.
_threads = ThreadPoolExecutor(2**16, "grammar")
# Without it, jobs that come at the same moment would each miss the cache.
_compile_lock = threading.Lock()
_executor = cache(LLExecutor)


class GrammarError(Exception):
    """The job cannot go on under its grammar. The message is fit for its user."""


class MaskRows:
    """The memory that masks are made in. Allocating it anew would cost each step a millisecond."""

    def __init__(self, size: int):
        self.rows = np.empty((MAX_MASK_ROWS, size), np.uint8)
        self._free = list(reversed(range(MAX_MASK_ROWS)))

    def lend(self, owner: object) -> int | None:
        """Return a row that is the owner's for as long as it lives, or None if all are taken."""
        try:
            row = self._free.pop()
        except IndexError:
            return None
        weakref.finalize(owner, self._free.append, row)
        return row


_mask_rows: dict[int, MaskRows] = {}  # by their size


class Grammar:
    """Tracks one job's place in its grammar, and masks the tokens that cannot come next.

    Compiling can take a second, so build it anywhere but on the engine's thread. While `mask` is
    being made, nothing else may be called.
    """

    mask: Future[None]

    def __init__(self, source: str, vocabulary: Vocabulary, eos_ids: Collection[int], scope: str):
        notes = GrammarNotes.of(source)
        self._vocabulary = vocabulary
        self._eos_ids = list(eos_ids)
        tokenizer = vocabulary.for_grammars()
        self._end, size = tokenizer.eos_token, -(-tokenizer.vocab_size // 32) * 4
        shared = _mask_rows.get(size) or _mask_rows.setdefault(size, MaskRows(size))
        self._rows, self._row = shared.rows, shared.lend(self)
        self._buffer = np.empty(size, np.uint8) if self._row is None else self._rows[self._row]
        with _compile_lock:
            compiled = _compile(tokenizer, source, notes.is_wide, scope)
        self._matcher = compiled.result().deep_copy()
        self._raise_fault()
        self._checks = SchemaChecks(notes.checks, self._end) if notes.checks else None
        # Even taking a token is slow, so that is left to the next mask.
        self.is_lazy = notes.is_wide
        self.is_eos_allowed = True
        self._untaken: list[int] = []
        self._digits = 0
        self._is_strict = notes.is_strict
        self._is_cut = False
        self._masks_apart = 1
        self._bits: Bits | None = None
        self._fault = ""
        self._may_end = self._must_end = False

    def accept(self, token: int) -> bool:
        """Take a token, and tell whether it ends the output. A fault shows in the next mask.

        Where the end takes work to see or to check, the next mask finds it, and allows only EOS.
        """
        matcher, may_end = self._matcher, self._may_end
        self._bits, self._may_end = None, False
        if self._must_end:
            return True
        if token in self._eos_ids and (may_end if self.is_lazy else matcher.is_accepting()):
            return True
        if (piece := self._vocabulary.piece(token))[-1:] in DIGITS:
            rest = piece.rstrip(DIGITS)
            self._digits = len(piece) - len(rest) + (0 if rest else self._digits)
        else:
            self._digits = 0
        if self.is_lazy:
            self._untaken.append(token)
            return False
        is_whole = matcher.consume_token(token) and matcher.is_stopped()
        return is_whole and not (self._checks or matcher.is_error())

    def cut(self) -> bool:
        """Note that a stop string ends the output. Return False if a mask must judge that."""
        self._is_cut = True
        return self._must_end or not (self._checks or self._is_strict)

    def start_mask(self) -> None:
        self.mask = _threads.submit(self._compute_mask)

    @staticmethod
    def start_masks(grammars: Sequence["Grammar"]) -> None:
        """Start a step's masks. The quick ones are made in one call, which needs no Python."""
        quick = []
        for each in grammars:
            is_apart = each._masks_apart or each.is_lazy or each._checks or each._row is None
            if is_apart or len(grammars) == 1:
                each.start_mask()
            else:
                quick.append(each)
        if quick:
            mask = _threads.submit(Grammar._compute_masks, quick)
            for each in quick:
                each.mask = mask

    def bits(self) -> Bits:
        """Return the mask, which must be done, or raise the fault that it met."""
        if self._bits is None or self._fault:
            self.mask.result()
            raise GrammarError(self._fault)
        return self._bits

    def banned(self, size: int) -> NDArray[np.bool_]:
        """Tell for each of `size` tokens whether the mask bans it."""
        banned: NDArray[np.bool_] = np.unpackbits(self.bits(), count=size, bitorder="little") == 0
        return banned

    @property
    def has_mask(self) -> bool:
        return self._bits is not None

    @property
    def needs_mask(self) -> bool:
        """Tell whether only a mask can say what comes next."""
        if self.has_mask:
            return False
        return self.is_lazy or self._is_cut or bool(self._checks and self._matcher.is_stopped())

    def forced_token(self) -> int | None:
        """Return the next token if the grammar leaves no choice. The mask then allows only it."""
        if self.has_mask:
            allowed = np.flatnonzero(~self.banned(self._vocabulary.size))
            return int(allowed[0]) if len(allowed) == 1 or self._must_end else None
        return None if self.needs_mask else next(iter(self._matcher.compute_ff_tokens()), None)

    def forced_tokens(self) -> list[int]:
        """Return the run of tokens that the grammar leaves no choice in, if that is quick to see.

        It may be called at any time. A mask finds them too, so it is quick after a quick mask.
        """
        if not (self.mask.done() and self.has_mask) or self._masks_apart == MASKS_APART:
            return []
        forced = self._matcher.compute_ff_tokens()
        return forced if max(forced, default=0) < self._vocabulary.size else []

    def allows(self, token: int) -> bool:
        """Tell whether the mask would allow one token, at a fraction of a mask's cost.

        Where only a mask can say, the answer is no.
        """
        if self.has_mask:
            return token < self._vocabulary.size and bool(
                self.bits()[token >> 3] >> (token & 7) & 1
            )
        if self.needs_mask:
            return False
        matcher = self._matcher
        self._raise_fault()
        if token in self._eos_ids and matcher.is_accepting():
            return self.is_eos_allowed and not self._checks
        if (forced := self.forced_token()) is not None:
            return token == forced
        if token >= self._vocabulary.size or token == self._end:
            return False
        if self._number_must_end() and token in self._vocabulary.digit_tokens:
            return False
        return matcher.validate_tokens([token]) == 1

    def _compute_mask(self) -> None:
        started = time.thread_time()
        if self._untaken:
            self._matcher.consume_tokens(self._untaken)
            self._untaken.clear()
        bits = self._buffer
        self._matcher.unsafe_compute_mask_ptr(bits.ctypes.data, bits.size)
        is_slow = time.thread_time() - started > MAX_QUICK_MASK_SECONDS
        self._masks_apart = MASKS_APART if is_slow else max(0, self._masks_apart - 1)
        self._settle(bits, bool(bits[self._end >> 3] >> (self._end & 7) & 1))

    @staticmethod
    def _compute_masks(grammars: list["Grammar"]) -> None:
        started, count, end = time.monotonic(), len(grammars), grammars[0]._end
        rows, places = grammars[0]._rows, [each._row or 0 for each in grammars]
        matchers = list(zip([each._matcher for each in grammars], places, strict=True))
        _executor().unsafe_compute_mask_ptr(matchers, rows.ctypes.data, rows.shape[1], len(rows))
        # Made apart, each is timed, which shows the slow one.
        is_late = time.monotonic() - started > LATE_SECONDS + LATE_SECONDS_PER_MASK * count
        ends = (rows[places, end >> 3] >> (end & 7) & 1).astype(bool).tolist()
        for each, may_end in zip(grammars, ends, strict=True):
            each._masks_apart = is_late
            each._settle(each._buffer, may_end)

    def _settle(self, bits: Bits, may_end: bool) -> None:
        """Finish llguidance's mask. It has a token of its own for the end, and for a fault too."""
        if self._digits >= MAX_DIGITS_IN_A_ROW and self._number_must_end():
            bits &= ~_digit_bits(self._vocabulary, bits.size)
        if may_end or self._is_cut:
            try:
                may_end = self._settle_end(bits, may_end)
            except GrammarError as error:
                self._fault = str(error)
        self._may_end, self._bits = may_end, bits

    def _settle_end(self, bits: Bits, may_end: bool) -> bool:
        self._raise_fault()
        bits[self._end >> 3] &= ~(1 << (self._end & 7)) & 0xFF
        if self._is_cut:
            if self._is_strict or not may_end:
                raise GrammarError("a stop string cut the answer short of its strict schema")
            bits[:] = 0
        self._must_end = not bits.any()
        if self._checks:
            may_end, violation = self._checks.verdict(self._matcher, self._must_end)
            if violation:
                raise GrammarError(violation)
        ends = self._eos_ids if may_end and self.is_eos_allowed else []
        if self._must_end:
            # A job's end is logged with a token, so it needs one that has no text.
            ends = self._eos_ids or self._vocabulary.special_tokens()
        for token in ends:
            bits[token >> 3] |= 1 << (token & 7)
        return may_end

    def _number_must_end(self) -> bool:
        """Tell whether the output is in a long number that may end here.

        JSON allows any number of digits, even between bounds, and a model can go on for ever.
        """
        if self._digits < MAX_DIGITS_IN_A_ROW:
            return False

        def may_follow(characters: str) -> bool:
            each = map(self._vocabulary.for_grammars().greedy_tokenize, characters)
            return any(tokens and self._matcher.validate_tokens(tokens) for tokens in each)

        may_end = self.is_eos_allowed and self._matcher.is_accepting()
        return not may_follow('"a') and (may_end or may_follow(",]}\n<"))

    def _raise_fault(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise GrammarError(f"the grammar failed: {reason}")


def wait_for_fresh_masks(grammars: Iterable[Grammar | None]) -> None:
    """Give masks that were begun just now the moment that most of them need."""
    if masks := [each.mask for each in grammars if each]:
        wait(set(masks), MAX_FRESH_MASK_WAIT + MAX_WAIT_PER_MASK * len(masks))


@lru_cache(1)
def _digit_bits(vocabulary: Vocabulary, size: int) -> Bits:
    flags = np.zeros(8 * size, np.bool_)
    flags[vocabulary.digit_tokens] = True
    return np.packbits(flags, bitorder="little")


@lru_cache(MAX_CACHED_GRAMMARS)
def _compile(tokenizer: LLTokenizer, source: str, is_wide: bool, scope: str) -> Future[LLMatcher]:
    """Compile a grammar once, for a scope's jobs that come with it. Each must take a copy."""
    return _threads.submit(LLMatcher, tokenizer, source, log_level=0, limits=parser_limits(is_wide))
