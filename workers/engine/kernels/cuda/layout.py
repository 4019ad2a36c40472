"""A batch as the attention kernel reads it: work items and page lists in one array of int32."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenspool.workers.engine.batch import Span, StepBatch

# Splitting finer than this costs more in merging than it gains.
MIN_KEYS_PER_PART = 128
# With few sequences, this many more parts keep every multiprocessor of a large GPU reading.
MIN_SPARE_PARTS = 64
NO_SLOT = -1


class Item(NamedTuple):
    """Consecutive rows of one sequence, against one of `parts` equal shares of their keys."""

    first_row: int = 0
    rows: int = 0  # none in an item that only pads
    position: int = 0
    first_page: int = 0  # where the sequence's pages start in the page list
    part: int = 0
    parts: int = 0
    first_partial: int = 0  # where the row's partial results start
    unused: int = 0  # an item is then 32 bytes


ITEM_FIELDS = len(Item._fields)


@dataclass(frozen=True)
class Work:
    """Views of a layout on the device."""

    slots: Tensor  # [rows]
    decode_rows: int
    # Parts of decode rows. The first `decode_rows` items are each row's part 0.
    parts: Tensor
    tiles: Tensor  # the rows of longer chunks
    pages: Tensor


@dataclass(frozen=True)
class Extent:
    """The sizes that fix where everything lies. A CUDA graph is good for one extent."""

    rows: int
    decode_rows: int
    tiles: int

    @property
    def parts(self) -> int:
        return self.decode_rows + max(self.decode_rows, MIN_SPARE_PARTS) if self.decode_rows else 0

    @property
    def slot_words(self) -> int:
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        return -(-self.rows // 4) * 4

    def view(self, words: Tensor) -> Work:
        fixed = [self.slot_words, self.parts * ITEM_FIELDS, self.tiles * ITEM_FIELDS]
        slots, parts, tiles, pages = words.split([*fixed, len(words) - sum(fixed)])
        parts, tiles = parts.view(-1, ITEM_FIELDS), tiles.view(-1, ITEM_FIELDS)
        return Work(slots[: self.rows], self.decode_rows, parts, tiles, pages)


def lay_out(batch: StepBatch, tile_rows: int, padding: int = 0) -> tuple[Extent, Tensor]:
    """Pack a batch into int32 words. `padding` adds decode rows that read and write no KV."""
    pages, decodes, tiles = array("i"), [], []
    for span in batch.spans:
        if span.rows == 1:
            decodes.append((span, len(pages)))
        else:
            tiles += _tiles(span, len(pages), tile_rows)
        pages.extend(span.pages)
    # The longest go first, so that the short ones fill in around them.
    tiles.sort(key=lambda tile: -tile.position)
    extent = Extent(len(batch.slots) + padding, len(decodes) + padding, len(tiles))
    words = array("i", batch.slots.tolist())
    words.extend([NO_SLOT] * (extent.slot_words - len(words)))
    for item in _parts(decodes, extent) + tiles:
        words.extend(item)
    return extent, torch.frombuffer(words + pages, dtype=torch.int32)


def _tiles(span: Span, first_page: int, size: int) -> list[Item]:
    return [
        Item(span.first_row + at, min(size, span.rows - at), span.position + at, first_page, 0, 1)
        for at in range(0, span.rows, size)
    ]


def _parts(decodes: list[tuple[Span, int]], extent: Extent) -> list[Item]:
    """Split each context by its length, so that one long sequence does not hold up the step."""
    if not decodes:
        return []
    spare = extent.parts - extent.decode_rows
    keys = sum(span.position + 1 for span, _ in decodes)
    part_keys = max(MIN_KEYS_PER_PART, -(-keys // spare))
    firsts: list[Item] = []
    others: list[Item] = []
    for span, first_page in decodes:
        parts, first_partial = span.position // part_keys + 1, len(firsts) + len(others)
        row = (span.first_row, 1, span.position, first_page)
        firsts.append(Item(*row, 0, parts, first_partial))
        others += [Item(*row, part, parts, first_partial) for part in range(1, parts)]
    items = firsts + [Item()] * (extent.decode_rows - len(firsts)) + others
    return items + [Item()] * (extent.parts - len(items))
