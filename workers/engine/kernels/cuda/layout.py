"""A step as the attention kernels read it: who attends to which keys, as one array of int32.

Keys fall into chunks at fixed positions. Each chunk gets a softmax of its own, and a row's chunks
are folded from the left. That order of the sums is all that a row's bits depend on, so the work may
be cut up in whichever way is fastest:

- A prompt's rows are many, so each tile of them folds all its chunks itself.
- Other rows get an item for each chunk, which leaves a partial result for the merge.
- Where such rows have the same pages, one item reads those for all of them. A row's own item then
  goes on where the shared one has left off in that chunk.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenspool.workers.engine.batch import ROPE_AXES, StepBatch
from tokenspool.workers.engine.pages import PAGE_TOKENS

Ints = NDArray[np.int64]

# A sequence with more rows in a step is laid out as a prompt. Every draft has fewer.
MAX_SPLIT_ROWS = 32
# The room for partial results. A step that needs more has its first chunks folded as a prompt's.
MAX_PARTIALS = 4096
NO_SLOT = -1
# The header has where each list starts. The next one's start is its end.
WIDE, NARROW, MERGED, MEMBERS = range(4)
HEADER_WORDS = 4
# After the header, each row has a word for each of the other fields of `Work`.
COLUMNS = 4 + ROPE_AXES


class Tiling(NamedTuple):
    wide_rows: int  # of an item that may fold chunks
    narrow_rows: int  # of an item within one chunk
    block_keys: int  # a chunk is read in blocks of so many keys
    chunk_keys: int


class Item(NamedTuple):
    """Some rows against a run of keys. While it is laid out, each field is a column of all."""

    members: Ints  # where the rows' numbers are listed
    rows: Ints
    pages: Ints  # where the page table is
    start: Ints
    stop: Ints
    is_begun: Ints  # by a shared item, whose partial result it goes on from
    is_whole: Ints  # Its result is the rows' last, and needs no merge.


class Work(NamedTuple):
    """Views of a layout on the device. Their places depend only on the number of rows."""

    words: Tensor
    slots: Tensor
    first_partials: Tensor  # A row's partial result for chunk n lies n after this.
    positions: Tensor
    horizons: Tensor  # the last position that each row sees
    rope_positions: Tensor

    @classmethod
    def of(cls, words: Tensor, size: int) -> Self:
        columns = words[HEADER_WORDS : HEADER_WORDS + COLUMNS * size].view(COLUMNS, size)
        return cls(words, columns[0], columns[1], columns[2], columns[3], columns[4:])


class _Runs(NamedTuple):
    """Consecutive rows of one sequence, as many as one item takes."""

    row: Ints
    rows: Ints
    table: Ints
    oldest: Ints  # the first key that any of them sees
    end: Ints
    position: Ints  # of the sequence's first row in this step


def partials_for(size: int) -> int:
    return max(MAX_PARTIALS, 2 * size)


def lay_out(batch: StepBatch, window: int, tiling: Tiling, size: int) -> NDArray[np.int32]:
    """Pack a batch, with padding up to `size` rows that read and write no KV."""
    pages, count = np.frombuffer(batch.pages, np.int32), len(batch.columns.slots)
    prompts, runs = _cut_into_runs(batch, window, tiling)
    columns = np.zeros((COLUMNS, size), np.int32)
    columns[0, count:] = NO_SLOT
    columns[0, :count], columns[2:, :count] = batch.columns.slots, batch.columns.positions
    if images := batch.images:
        columns[3, :count], columns[4:, :count] = images.horizons, images.rope_positions

    first_chunk, parts = _chunks(runs, tiling.chunk_keys, partials_for(size))
    run, nth = _expand(runs.rows)
    rows, own_parts = runs.row[run] + nth, parts[run]
    last_partials = own_parts.cumsum()
    columns[1, rows] = last_partials - own_parts - first_chunk[run]
    merged = np.array([rows, last_partials - own_parts, last_partials]).compress(own_parts > 1, 1).T

    own, shared = _split(runs, first_chunk, parts, pages, tiling)
    grouped, members = _group(shared, pages, tiling.wide_rows, count)
    flags = np.zeros_like(prompts.row), np.ones_like(prompts.row)
    whole = Item(prompts.row, prompts.rows, prompts.table, prompts.oldest, prompts.end, *flags)
    wide, narrow = np.concatenate([whole, grouped], axis=1), np.array(own)
    lists = [wide, narrow, merged, members]
    starts = np.cumsum([HEADER_WORDS + columns.size, *(each.size for each in lists)])
    for index, items in (WIDE, wide), (NARROW, narrow):
        fields = Item(*items)
        fields.members[:] += starts[MEMBERS]
        fields.pages[:] += starts[-1]
        # The longest go first, so that the short ones fill in around them.
        lists[index] = items.take(np.argsort(fields.start - fields.stop), 1).T
    everything = [starts[:HEADER_WORDS], columns, *lists, pages]
    return np.concatenate(everything, axis=None, dtype=np.int32, casting="same_kind")


def _cut_into_runs(batch: StepBatch, window: int, tiling: Tiling) -> tuple[_Runs, _Runs]:
    """Return the runs of the prompts, and those of the other sequences."""
    first_row, rows, position, table = np.array(batch.span_words, np.int64).reshape(-1, 4).T
    is_prompt = rows > MAX_SPLIT_ROWS
    span, offset, own = _cut(rows, np.where(is_prompt, tiling.wide_rows, tiling.narrow_rows))
    first = position[span] + offset
    oldest = np.maximum(first + 1 - window, 0) if window else np.zeros_like(first)
    row = first_row[span] + offset
    end = batch.images.horizons[row + own - 1] + 1 if batch.images else first + own
    runs = np.array([row, own, table[span], oldest, end, position[span]])
    return _Runs(*runs.compress(is_prompt[span], 1)), _Runs(*runs.compress(~is_prompt[span], 1))


def _chunks(runs: _Runs, chunk_keys: int, room: int) -> tuple[Ints, Ints]:
    """Return the chunk that ends each run's first part, and its number of parts."""
    oldest, last, folded = runs.oldest // chunk_keys, (runs.end - 1) // chunk_keys, 1
    while True:
        first = np.maximum(oldest, np.minimum(folded, last) - 1)
        if runs.rows @ (parts := last + 1 - first) <= room:
            return first, parts
        folded *= 2


def _split(
    runs: _Runs, first_chunk: Ints, parts: Ints, pages: NDArray[np.int32], tiling: Tiling
) -> tuple[Item, Item]:
    """Divide each part's keys into those that the run reads alone, and those for a wide item."""
    run, nth = _expand(parts)
    edge = (first_chunk[run] + nth) * tiling.chunk_keys
    start = np.where(nth, edge, runs.oldest[run])
    stop = np.minimum(edge + tiling.chunk_keys, runs.end[run])
    shared = _shared_keys(runs, pages) & -tiling.block_keys
    middle = np.where(start < edge, stop, np.minimum(np.maximum(shared[run], start), stop))
    rows, is_begun, never = (
        (runs.row[run], runs.rows[run], runs.table[run]),
        middle > start,
        0 * nth,
    )
    own = np.array([*rows, middle, stop, is_begun, parts[run] == 1])
    others = np.array([*rows, start, middle, never, never])
    return Item(*own.compress(middle < stop, 1)), Item(*others.compress(is_begun, 1))


def _shared_keys(runs: _Runs, pages: NDArray[np.int32]) -> Ints:
    """Return the position up to which each run's pages are also another sequence's."""
    private = np.append((np.bincount(pages) == 1).take(pages), True).nonzero()[0]
    first = private[private.searchsorted(runs.table + runs.oldest // PAGE_TOKENS)]
    keys: Ints = np.minimum((first - runs.table) * PAGE_TOKENS, runs.position)
    return keys


def _group(parts: Item, pages: NDArray[np.int32], most: int, rows: int) -> tuple[Item, Ints]:
    """Join the parts that end in the same page, and so have the same keys before it.

    Return items of up to `most` rows, and the list of members, which starts with all `rows`.
    """
    if not len(parts.rows):
        return parts, np.arange(rows)
    name = parts.stop << 32 | pages[parts.pages + (parts.stop - 1) // PAGE_TOKENS]
    # With a window, the part that starts first has the only table with all the pages.
    order = np.lexsort((parts.start, name))
    index, nth = _expand(parts.rows[order])
    part = order[index]
    _, firsts, sizes = np.unique(name[part], return_index=True, return_counts=True)
    group, offset, counts = _cut(sizes, np.full_like(sizes, most))
    first = firsts[group] + offset
    leaders = Item(*np.array(parts)[:, part[first]])
    members = np.concatenate([np.arange(rows), parts.members[part] + nth])
    return leaders._replace(members=rows + first, rows=counts), members


def _cut(sizes: Ints, most: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut each size into pieces. Return each piece's owner, its offset and its size."""
    owner, nth = _expand(-(-sizes // most))
    offset = nth * most[owner]
    return owner, offset, np.minimum(most[owner], sizes[owner] - offset)


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each index by its count, and number the repeats: 2, 1 gives 0, 0, 1 and 0, 1, 0."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
