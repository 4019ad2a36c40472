"""One step's input: chunks of several sequences, packed end to end."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, compress, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tokenspool.workers.engine.kernels.transfer import upload
from tokenspool.workers.engine.pages import PAGE_TOKENS

T = TypeVar("T")


class Chunk(NamedTuple):
    """Tokens to compute, the position of the first, and the pages of their sequence."""

    tokens: list[int]
    position: int
    pages: Sequence[int]
    wants_logits: bool
    scored: range = range(0)  # other positions whose logits are wanted
    window_pages: Sequence[int] = ()  # those of windowed layers, where they have their own
    drafted: int = 0  # how many of the last tokens are a draft; each of those gets logits too


class Span(NamedTuple):
    """Where a chunk lies among the batch's rows."""

    first_row: int
    rows: int
    position: int
    pages: list[int]


class Columns(NamedTuple):
    """A batch's numbers as 64-bit arrays. Kernels in C take these, and so spare a step torch."""

    tokens: "array[int]"
    positions: "array[int]"
    slots: "array[int]"
    logit_rows: "array[int]"


class StepBatch:
    def __init__(self, chunks: Iterable[Chunk], sampled: Tensor | None = None):
        """Pack the chunks end to end.

        A negative token is an index into `sampled`, whose values only the device knows yet.
        """
        self._chunks, self._sampled = list(chunks), sampled
        own, starts, tables, wants_logits, scored, _, drafted = zip(*self._chunks, strict=True)
        counts, tokens = list(map(len, own)), list(chain.from_iterable(own))
        *firsts, _ = edges = list(accumulate(counts, initial=0))
        positions, table_of_row = list(starts), tables
        if any(count != 1 for count in set(counts)):
            pairs = zip(starts, counts, strict=True)
            positions = [place for start, count in pairs for place in range(start, start + count)]
            table_of_row = tuple(chain.from_iterable(map(repeat, tables, counts)))
        slots = [
            table[place // PAGE_TOKENS] * PAGE_TOKENS + place % PAGE_TOKENS
            for table, place in zip(table_of_row, positions, strict=True)
        ]
        # Each kind of row is one slice of the logits, and those to sample come first.
        ends = edges[1:]
        wanted = list(
            compress([e - 1 - d for e, d in zip(ends, drafted, strict=True)], wants_logits)
        )
        for n in compress(range(len(own)), scored):
            wanted += [firsts[n] + place - starts[n] for place in scored[n]]
        for n in compress(range(len(own)), drafted):
            wanted += range(ends[n] - drafted[n], ends[n])
        self.columns = Columns(*[array("q", each) for each in (tokens, positions, slots, wanted)])
        self.pages = array("i")  # all the page tables, end to end
        for table in tables:
            self.pages.extend(table)
        # Each chunk's first row, rows and position, and where its table starts in `pages`.
        self.span_columns = firsts, counts, starts, [0, *accumulate(map(len, tables[:-1]))]
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def spans(self) -> list[Span]:
        tables = (list(chunk.pages) for chunk in self._chunks)
        return list(map(Span, *self.span_columns[:3], tables))

    @cached_property
    def tokens(self) -> Tensor:
        return _as_tensor(self.columns.tokens)

    @cached_property
    def positions(self) -> Tensor:
        return _as_tensor(self.columns.positions)

    @cached_property
    def slots(self) -> Tensor:
        return _as_tensor(self.columns.slots)

    @cached_property
    def logit_rows(self) -> Tensor:
        return _as_tensor(self.columns.logit_rows)

    def known_tokens(self) -> "array[int]":
        """Return the tokens on the host, which waits for any that are still being sampled."""
        if self._sampled is None:
            return self.columns.tokens
        return array("q", self.inputs(self._sampled.device)[0].tolist())

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tokens, positions and logit rows on `device`."""
        tokens, positions, rows = inputs = self.tokens, self.positions, self.logit_rows
        if device.type != "cpu":
            joined = upload(torch.cat(inputs), device)
            tokens, positions, rows = joined.split([len(each) for each in inputs])
        if self._sampled is not None:
            # A failed sample is negative too. Its sequence is about to end, so any token will do.
            tokens = torch.where(
                tokens < 0, self._sampled[tokens.clamp(max=0)].clamp(min=0), tokens
            )
        return tokens, positions, rows

    def for_window(self, window: int) -> "StepBatch":
        """Return the batch with the pages and slots of a layer that has this window, or none."""
        if not window or not self._chunks[0].window_pages:
            return self
        own = (Chunk(c.tokens, c.position, c.window_pages, False) for c in self._chunks)
        return self.once("windowed", lambda: StepBatch(own))

    def once(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Cache what `derive` gives under `key`, for all layers to share."""
        if key not in self._derived:
            self._derived[key] = derive()
        derived: T = self._derived[key]
        return derived


def _as_tensor(column: "array[int]") -> Tensor:
    """Return a tensor on the same memory. torch alone refuses an empty buffer."""
    return torch.from_numpy(np.frombuffer(column, np.int64))
