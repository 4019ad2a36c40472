"""Whatever a step is made of, its layout sums each row's keys in the one order."""

import random
from collections import defaultdict
from itertools import count

import pytest

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cuda import layout
from tokenspool.workers.engine.kernels.cuda.layout import Item, Tiling, lay_out
from tokenspool.workers.engine.pages import PAGE_TOKENS, pages_for
from tokenspool.workers.engine.windows import PASSED

CHUNK = 128
FIELDS = len(Item._fields)


class Step:
    """Runs a layout as the kernels do, with lists of keys in place of sums."""

    def __init__(self, chunks, window, tiling, padding=0):
        self.batch, self.tiling, self.window = StepBatch(chunks), tiling, window or 2**30
        size = len(self.batch.slots) + padding
        self.words = words = lay_out(self.batch, window, tiling, size).tolist()
        self.slots, self.bases, self.positions = (words[4 + n * size :][:size] for n in range(3))
        self.room = layout.partials_for(size)

    def entries(self, which, width=FIELDS):
        span = range(self.words[which], self.words[which + 1], width)
        return [self.words[at : at + width] for at in span]

    def run(self, content):
        """Returns for each row its chunks, each as its blocks of keys."""
        partials, out = {}, {}
        for which, most in enumerate(self.tiling[:2]):
            earlier, written = dict(partials), set()
            for item in map(Item._make, self.entries(which)):
                assert 0 < item.rows <= most
                for row in self.words[item.members :][: item.rows]:
                    slot, chunks = (
                        self.bases[row] + (item.stop - 1) // CHUNK,
                        self.read(item, row, content),
                    )
                    if which == layout.NARROW:
                        assert item.start // CHUNK == (item.stop - 1) // CHUNK
                    if item.is_begun:
                        assert which == layout.NARROW
                        blocks = [block for each in earlier[slot] + chunks for block in each]
                        chunks = [blocks] if blocks else []
                    target, key = (out, row) if item.is_whole else (partials, slot)
                    assert item.is_whole or (0 <= slot < self.room and slot not in written)
                    assert key not in target or item.is_begun
                    written |= set() if item.is_whole else {slot}
                    target[key] = chunks
        for row, first, last in self.entries(layout.MERGED, 3):
            assert row not in out
            out[row] = [chunk for slot in range(first, last) for chunk in partials[slot]]
        return out

    def read(self, item, row, content):
        pages = [content.get(page) for page in self.words[item.pages :][: pages_for(item.stop)]]
        assert None not in pages[item.start // PAGE_TOKENS :], "it loads them, seen or not"
        return self.in_order(row, item.start, item.stop, pages)

    def expected(self, content):
        return {
            row: self.in_order(row, 0, position + rows, [content[page] for page in pages])
            for first, rows, position, pages in self.batch.spans
            for row in range(first, first + rows)
        }

    def in_order(self, row, start, stop, pages):
        chunks, end = defaultdict(lambda: defaultdict(list)), self.positions[row] + 1
        for place in range(max(start, end - self.window), min(stop, end)):
            block = chunks[place // CHUNK][place // self.tiling.block_keys]
            block.append((pages[place // PAGE_TOKENS], place))
        return [list(blocks.values()) for blocks in chunks.values()]


def random_step(dice, window):
    """Sequences that branch off one another. Returns their chunks, and what each page holds."""
    numbers, tables, chunks, content = count(1), [[]], [], {PASSED: None}
    for _ in range(dice.randint(1, 12)):
        common = (parent := dice.choice(tables))[: dice.choice([len(parent), dice.randint(0, 30)])]
        position = len(common) * PAGE_TOKENS + dice.choice([0, dice.randrange(200)])
        rows = dice.choice([1, 1, 1, 2, 17, 32, 33, 70])
        table = []
        for index in range(pages_for(position + rows)):
            is_shared = index < len(common) and dice.random() < 0.97
            table.append(common[index] if is_shared else next(numbers))
            # Two jobs may have computed the same prefix into pages of their own.
            content[table[-1]] = content[common[index]] if index < len(common) else table[-1]
        tables.append(table[: position // PAGE_TOKENS])
        passed = max(0, position + 1 - window) // PAGE_TOKENS if window else 0
        chunks.append(Chunk([0] * rows, position, [PASSED] * passed + table[passed:], True))
    return chunks, content


@pytest.mark.parametrize("seed", range(8))
def test_every_row_sums_its_own_keys_once_in_the_order_of_their_positions(seed, monkeypatch):
    dice = random.Random(seed)
    for _ in range(10):
        monkeypatch.setattr(layout, "MAX_PARTIALS", dice.choice([0, 4096]))
        window = dice.choice([0, 0, 1, 40, 200])
        chunks, content = random_step(dice, window)
        tiling = Tiling(*dice.choice([(32, 16, 64), (1, 1, 16), (5, 5, 32)]), CHUNK)
        step = Step(chunks, window, tiling, padding := dice.randrange(4))
        assert step.run(content) == step.expected(content)
        assert step.slots == step.batch.slots.tolist() + [layout.NO_SLOT] * padding


@pytest.mark.parametrize("window", [0, 1000])
def test_each_group_of_jobs_reads_its_prefix_once_wherever_its_rows_lie(window):
    own, prefixes = count(1000), [list(range(1, 81)), [*range(1, 41), *range(101, 141)]]
    prefixes.append(list(range(201, 281)))
    chunks = [Chunk([0], 1290, [*prefixes[n % 3], next(own)], True) for n in range(30)]
    step = Step(chunks, window, Tiling(32, 16, 64, CHUNK))
    shared, alone = (sum(item[4] - item[3] for item in step.entries(which)) for which in (0, 1))
    oldest = 291 if window else 0
    assert (shared, alone) == (2 * (1280 - oldest) + 640, 30 * 11)
    assert len(step.entries(layout.MERGED, 3)) == 30


def test_rows_within_one_chunk_need_no_merge():
    chunks = [Chunk([0], 100, [1, 2, 3, 4, *range(n, n + 3)], True) for n in (10, 20)]
    step = Step(chunks, 0, Tiling(32, 16, 64, CHUNK))
    assert [len(step.entries(which)) for which in range(3)] == [1, 2, 0]
