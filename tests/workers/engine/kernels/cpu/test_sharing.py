"""Attention for jobs that share pages, against each job alone and token by token."""

import random
import subprocess

import pytest
import torch

from tests.workers.engine.kernels.cpu.programs import compiled
from tests.workers.engine.rig import KERNEL_DIR
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.interface import Attention, KvShape
from tokenspool.workers.engine.pages import PAGE_TOKENS, pages_for
from tokenspool.workers.engine.windows import PASSED

PAGES = 400
# A window, a softcap, and whether there are sinks.
VARIANTS = [(0, 0, False)] * 3 + [(0, 2, True), (5, 0, True), (40, 2, False), (150, 0, False)]


def draw_prefixes(rng, free, start=(), depth=3):
    """Yield page tables that branch as a tree: groups, groups within them, and jobs alone."""
    table = [*start, *(next(free) for _ in range(rng.choice([0, 1, 3, 11])))]
    if not depth or rng.random() < 0.2:
        yield table
        return
    for _ in range(rng.randint(2, 3)):
        yield from draw_prefixes(rng, free, table, depth - 1)


def draw_step(rng):
    """Draw chunks that decode, hold a draft or go on with a prompt, each after a prefix."""
    free, chunks = iter(rng.sample(range(PASSED + 1, PAGES), PAGES - 1)), []
    for prefix in [*draw_prefixes(rng, free), *draw_prefixes(rng, free, depth=1)]:
        position = len(prefix) * PAGE_TOKENS + rng.choice([0, 1, 15, 16, rng.randrange(60)])
        rows = rng.choice([1, 1, 1, 2, 5, 8, 19])
        own = [next(free) for _ in range(len(prefix), pages_for(position + rows))]
        chunks.append(Chunk([0] * rows, position, prefix + own, True))
    return rng.sample(chunks, len(chunks))


def draw_layer(rng, window, softcap, has_sinks):
    shape = KvShape(rng.randint(1, 2), *rng.choice([(64, 64), (7, 33), (18, 130)]))
    heads = shape.kv_heads * rng.choice([1, 3, 4, 11])
    return shape, Attention(heads, 0.3, window, softcap, torch.randn(heads) if has_sinks else None)


def without_passed_pages(chunk, window):
    passed = max(0, chunk.position + 1 - window) // PAGE_TOKENS if window else 0
    return chunk._replace(pages=[PASSED] * passed + chunk.pages[passed:])


def filled_pools(kernels, shape, chunks):
    """Make pools with the same KV before the chunks, and NaN wherever no job has any."""
    k, v = (
        torch.full((PAGES * PAGE_TOKENS, shape.kv_heads, size), torch.nan)
        for size in (shape.key_size, shape.value_size)
    )
    past = StepBatch([chunk._replace(tokens=[0] * chunk.position, position=0) for chunk in chunks])
    for each in (k, v):
        each[past.slots] = noise(len(past.slots), *each.shape[1:])
    everything = StepBatch([Chunk([0] * len(k), 0, list(range(PAGES)), True)])
    pools = [each.kv_layer(shape, PAGES) for each in kernels]
    for pool in pools:
        pool.attend(k, k, v, everything, Attention(shape.kv_heads, 1.0, window=1))
    return pools


def noise(*shape):
    return torch.randn(shape).bfloat16().float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sharing_pages_changes_no_bit(instructions, dtype):
    native = NativeKernels(instructions, dtype, 3, KERNEL_DIR)
    for seed, variant in enumerate(VARIANTS):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        (shape, options), chunks = draw_layer(rng, *variant), draw_step(rng)
        together, alone = filled_pools([native, native], shape, chunks)
        chunks = [without_passed_pages(chunk, options.window) for chunk in chunks]
        batch = StepBatch(chunks)
        sizes = [(options.heads, shape.key_size), (shape.kv_heads, shape.key_size)]
        sizes.append((shape.kv_heads, shape.value_size))
        inputs = [noise(len(batch.tokens), *size) for size in sizes]
        tokens = [
            StepBatch([Chunk([0], chunk.position + row, chunk.pages, True)])
            for chunk in chunks
            for row in range(len(chunk.tokens))
        ]
        expected = [
            alone.attend(*(each[row : row + 1] for each in inputs), token, options)
            for row, token in enumerate(tokens)
        ]
        assert torch.equal(together.attend(*inputs, batch, options), torch.cat(expected)), seed


def test_groups_and_groups_within_them_read_each_of_their_pages_once(tmp_path):
    program, rng, free = compiled("run_sharing.c", tmp_path), random.Random(0), iter(range(PAGES))
    roots = [[next(free) for _ in range(20)] for _ in range(3)]
    prefixes = [table for root in roots for table in draw_prefixes(rng, free, root, depth=2)]
    tables = [[*prefix, next(free)] for prefix in rng.sample(prefixes, len(prefixes))]
    given = " ".join(str(n) for table in tables for n in (len(table) * PAGE_TOKENS - 1, *table))

    def reads(window):
        return int(subprocess.check_output([program, str(window)], input=given, text=True))

    assert reads(0) == len({page for table in tables for page in table})
    # Where windows start apart, the few pages that only some of them see may be read again.
    assert reads(40 * PAGE_TOKENS) < 1.05 * reads(0)
