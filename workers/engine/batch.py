"""One step's input: chunks of several sequences, packed end to end."""

import struct
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenspool.workers.engine.kernels.transfer import upload
from tokenspool.workers.engine.pages import PAGE_TOKENS

T = TypeVar("T")
# A row may have a position in time, down and across. For text, all three are the same.
ROPE_AXES = 3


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


class ImageRows(NamedTuple):
    """What images change in a batch."""

    # Some rows, and what those get in place of their tokens' embeddings.
    parts: list[tuple[NDArray[np.int64], Tensor]]
    horizons: NDArray[np.int32]  # the last position that each row sees, which is within its chunk
    rope_positions: NDArray[np.int32]  # [ROPE_AXES, rows]

    @classmethod
    def of_text(cls, positions: Iterable[int]) -> Self:
        own = np.array(positions, np.int32)
        return cls([], own, np.tile(own, (ROPE_AXES, 1)))

    def embeddings(self) -> tuple[Tensor, Tensor]:
        """Join the parts, of which there must be some."""
        rows, states = zip(*self.parts, strict=True)
        return torch.from_numpy(np.concatenate(rows)), torch.cat(states)


class StepBatch:
    images: ImageRows | None = None

    def __init__(self, chunks: Iterable[Chunk], sampled: Tensor | None = None):
        """Pack the chunks end to end.

        A negative token is an index into `sampled`, whose values only the device knows yet.
        """
        self._chunks, self._sampled = list(chunks), sampled
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_rows: list[int] = []
        scored_rows: list[int] = []
        draft_rows: list[int] = []
        spans: list[int] = []
        self.pages = tables = array("i")  # all the page tables, end to end
        first_row = 0
        for own, start, pages, wants_logits, scored, _, drafted in self._chunks:
            end = first_row + (rows := len(own))
            spans += first_row, rows, start, len(tables)
            tables.extend(pages)
            tokens += own
            for place in (start,) if rows == 1 else range(start, start + rows):
                positions.append(place)
                slots.append(pages[place // PAGE_TOKENS] * PAGE_TOKENS + place % PAGE_TOKENS)
            if scored:
                scored_rows += [first_row + place - start for place in scored]
            if wants_logits:
                last_rows.append(end - 1 - drafted)
            if drafted:
                draft_rows += range(end - drafted, end)
            first_row = end
        # Each kind of row is one slice of the logits, and those to sample come first.
        wanted = last_rows + scored_rows + draft_rows
        self.columns = Columns(*[_packed("q", each) for each in (tokens, positions, slots, wanted)])
        # For each chunk: its first row, its rows, its position, and where its table is in `pages`.
        self.span_words = _packed("i", spans)
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def spans(self) -> list[Span]:
        tables = (list(chunk.pages) for chunk in self._chunks)
        return list(map(Span, *(self.span_words[field::4] for field in range(3)), tables))

    @cached_property
    def tokens(self) -> Tensor:
        return _as_tensor(self.columns.tokens)

    @cached_property
    def positions(self) -> Tensor:
        return _as_tensor(self.columns.positions)

    @cached_property
    def horizons(self) -> Tensor:
        return torch.from_numpy(self.images.horizons).long() if self.images else self.positions

    @cached_property
    def rope_positions(self) -> Tensor:
        if self.images:
            return torch.from_numpy(self.images.rope_positions)
        return self.positions.expand(ROPE_AXES, -1)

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
        windowed = self.once("windowed", lambda: StepBatch(own))
        windowed.images = self.images
        return windowed

    def once(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Cache what `derive` gives under `key`, for all layers to share."""
        if key not in self._derived:
            self._derived[key] = derive()
        derived: T = self._derived[key]
        return derived


def _packed(code: str, numbers: list[int]) -> "array[int]":
    """Make an array, in a third of the time that it takes from a list."""
    return array(code, struct.pack(f"{len(numbers)}{code}", *numbers))


def _as_tensor(column: "array[int]") -> Tensor:
    """Return a tensor on the same memory. torch alone refuses an empty buffer."""
    return torch.from_numpy(np.frombuffer(column, np.int64))
