"""The scheduler and its pages, with no model: a slot just notes the prefix that it was given."""

import math
import random
from collections import Counter

import pytest

from tests.workers.engine.rig import pools_of
from tokenspool.workers.engine.pages import PAGE_TOKENS, PagePool, pages_for_window
from tokenspool.workers.engine.scheduler import MAX_SCORED_ROWS, Scheduler
from tokenspool.workers.engine.sequence import Sequence
from tokenspool.workers.engine.windows import WindowPool


def scheduler_with(pages, step_tokens, *sequences):
    scheduler = Scheduler(PagePool(pages), step_tokens)
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def step(scheduler):
    plan = scheduler.plan()
    scheduler.advance(plan)
    for sequence in plan:
        if not sequence.uncomputed:
            sequence.tokens.append(0)
    return {sequence.key: count for sequence, count in plan.items()}


def assert_all_free(scheduler):
    for sequence in list(scheduler.sequences):
        scheduler.remove(sequence)
    for pages in pools_of(scheduler):
        assert pages.free == pages.count
        assert sorted(pages.allocate() for _ in range(pages.count)) == list(range(pages.count))


def slot_of(sequence, position):
    return sequence.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


class Traffic:
    """Random jobs with common prefixes, cancels, late masks and steps that run out of memory."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.step_tokens = rng.choice([3, 20, 200])
        self.scheduler = scheduler_with(rng.randint(7, 16), self.step_tokens)
        self.scheduler._doubling_context = [math.inf, 30][seed % 2]
        self.pool, self.ends, self.scopes, self.owed = {}, {}, {}, {}
        self.seen = Counter()

    def arrive(self):
        rng = self.rng
        tokens = [rng.randrange(2)] * rng.randint(0, 60) + rng.choices([2, 3], k=20)
        tokens, scope = tokens[: rng.randint(1, 80)], rng.choice(["", "", "other"])
        sequence = Sequence(len(self.ends), tokens, rng.choice([0, 1, 1, 2]), scope)
        if rng.random() < 0.25:
            sequence.unscored = range(len(tokens) - 1)
        self.ends[sequence] = len(tokens) + rng.randint(1, 30)
        self.scopes[sequence], self.owed[sequence] = scope, list(sequence.unscored)
        self.scheduler.add(sequence)

    def step(self):
        scheduler, rng = self.scheduler, self.rng
        plan = scheduler.plan()
        assert plan or not all(each.uncomputed for each in scheduler.sequences), "stuck"
        assert sum(plan.values()) <= self.step_tokens
        assert sum(len(each.scored_by(count)) for each, count in plan.items()) <= MAX_SCORED_ROWS
        if plan and rng.random() < 0.02:
            scheduler.shrink(plan)
            return
        self.compute(plan)
        scheduler.advance(plan)
        for sequence in list(scheduler.sequences):
            if not sequence.uncomputed and rng.random() < 0.8:
                self.sample(sequence)
            elif rng.random() < 0.003:
                scheduler.remove(sequence)

    def compute(self, plan):
        users = Counter(page for each in self.scheduler.sequences for page in each.pages)
        assert self.scheduler.pages.free == self.scheduler.pages.count - len(users)
        for sequence, count in plan.items():
            assert 0 < count <= sequence.uncomputed
            computing = range(sequence.computed, sequence.computed + count)
            for position in computing:
                assert users[slot_of(sequence, position)[0]] == 1, "wrote to a shared page"
                self.pool[slot_of(sequence, position)] = self.prefix(sequence, position)
            for position in sequence.scored_by(count):
                assert position in computing
                assert position == self.owed[sequence].pop(0)

    def sample(self, sequence):
        assert not self.owed[sequence]
        for position in range(len(sequence.tokens) - 1, -1, -5):
            assert self.pool[slot_of(sequence, position)] == self.prefix(sequence, position)
        sequence.tokens.append(self.rng.randrange(2))
        if len(sequence.tokens) == self.ends[sequence]:
            self.seen.update(ended=1, hits=bool(sequence.cached))
            self.scheduler.remove(sequence)

    def prefix(self, sequence, position):
        return self.scopes[sequence], sequence.tokens[: position + 1]


class WindowedTraffic(Traffic):
    """The same, with a second pool that is at times no larger than one window."""

    def __init__(self, seed):
        super().__init__(seed)
        self.window = window = self.rng.choice([1, 5, 16, 17, 18, 40])
        pages = pages_for_window(window) + self.rng.choice([0, 1, 4])
        self.scheduler.windows, self.window_pool = WindowPool(pages, window), {}

    def compute(self, plan):
        super().compute(plan)
        scheduler, pool = self.scheduler, self.scheduler.windows.pages
        held = [each.window_pages[each.pages_passed :] for each in scheduler.sequences]
        users = Counter(page for pages in held for page in pages)
        assert pool.free == pool.count - len(users)
        for sequence, pages in zip(scheduler.sequences, held, strict=True):
            assert len(pages) <= pages_for_window(self.window + plan.get(sequence, 0))
        for sequence, count in plan.items():
            first, table = sequence.computed, sequence.window_pages
            for position in range(max(0, first + 1 - self.window), first + count):
                index, prefix = position // PAGE_TOKENS, self.prefix(sequence, position)
                assert index >= sequence.pages_passed
                slot = table[index], position % PAGE_TOKENS
                if position >= first:
                    assert users[table[index]] == 1, "wrote to a shared page"
                    self.window_pool[slot] = prefix
                assert self.window_pool[slot] == prefix


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kind", [Traffic, pytest.param(WindowedTraffic, marks=pytest.mark.slow)])
def test_under_random_traffic_every_sequence_reads_its_own_prefix_and_ends(kind, seed):
    traffic = kind(seed)
    for _ in range(20_000):
        if len(traffic.ends) < 60 and (
            traffic.rng.random() < 0.2 or not traffic.scheduler.sequences
        ):
            traffic.arrive()
        if not traffic.scheduler.sequences:
            break
        traffic.step()
    assert not traffic.scheduler.sequences
    assert traffic.seen["ended"]
    windows = traffic.scheduler.windows
    # A pool of about one window may have forgotten each prefix before it comes again.
    assert traffic.seen["hits"] or (windows and windows.pages.count <= 5)
    assert traffic.scheduler.preemptions
    assert_all_free(traffic.scheduler)


def test_a_long_prompt_gets_what_decoding_leaves_of_the_budget():
    scheduler = scheduler_with(20, 10, Sequence("short", [1, 2]), Sequence("long", [3] * 30))
    plans = [step(scheduler) for _ in range(4)]
    assert plans == [{"short": a, "long": b} for a, b in [(2, 8), (1, 9), (1, 9), (1, 4)]]
    assert_all_free(scheduler)


def test_when_pages_run_out_the_youngest_gives_its_own_back():
    scheduler = scheduler_with(3, 100, *(Sequence(key, [key] * 16) for key in range(3)))
    assert step(scheduler) == {0: 16, 1: 16, 2: 16}
    assert step(scheduler) == {0: 1}
    assert scheduler.preemptions == 2
    assert_all_free(scheduler)


def test_a_short_prompt_does_not_overtake_one_that_waits_for_pages():
    running = Sequence("running", [1] * 20)
    scheduler = scheduler_with(4, 100, running, Sequence("long", [2] * 40), Sequence("short", [3]))
    assert step(scheduler) == {"running": 20}
    scheduler.remove(running)
    assert step(scheduler) == {"long": 40, "short": 1}
    assert_all_free(scheduler)


def test_an_urgent_sequence_takes_pages_from_a_less_urgent_one_only():
    scheduler = scheduler_with(2, 100, Sequence("normal", [1] * 20, priority=1))
    step(scheduler)
    scheduler.add(Sequence("equal", [2] * 20, priority=1))
    assert step(scheduler) == {"normal": 1}
    scheduler.add(Sequence("urgent", [3] * 20, priority=0))
    assert step(scheduler) == {"urgent": 20}
    assert_all_free(scheduler)


def test_a_prompt_that_is_all_cached_still_computes_its_last_token():
    scheduler = scheduler_with(8, 100, Sequence("first", [1] * 32))
    step(scheduler)
    scheduler.add(Sequence("second", [1] * 32))
    assert step(scheduler) == {"first": 1, "second": 16}
    assert_all_free(scheduler)


def test_the_prefix_unused_for_longest_is_forgotten_first_and_from_its_end():
    scheduler = scheduler_with(6, 100)
    sequences = [Sequence(key, [key] * size) for key, size in enumerate([32, 32, 48])]
    for sequence in sequences:
        scheduler.add(sequence)
        step(scheduler)
        scheduler.remove(sequence)
    assert [len(scheduler.pages.match_prefix(each.page_hashes())) for each in sequences] == [
        1,
        2,
        3,
    ]
    assert_all_free(scheduler)


def test_a_prompt_gets_a_small_share_of_a_step_only_while_streams_wait_for_it():
    scheduler = Scheduler(PagePool(64), 100, max_prefill_tokens=10)
    scheduler.add(Sequence("first", range(150)))
    assert [step(scheduler), step(scheduler)] == [{"first": 100}, {"first": 50}]
    scheduler.add(Sequence("second", range(1, 151)))
    assert step(scheduler) == {"first": 1, "second": 10}
    assert_all_free(scheduler)


def test_a_long_prompt_waits_for_a_window_and_a_chunk_and_then_holds_only_the_window():
    scheduler = Scheduler(PagePool(99), 64, windows=WindowPool(8, window=32))
    running, long = Sequence("running", [1] * 40), Sequence("long", range(400))
    scheduler.add(running)
    scheduler.add(long)
    assert step(scheduler) == {"running": 40}
    scheduler.remove(running)
    assert [step(scheduler) for _ in range(6)] == [{"long": 64}] * 6
    assert (len(long.pages), scheduler.windows.pages.free) == (25, 8 - 2)
    assert_all_free(scheduler)


def started(scheduler, key, tokens, **options):
    scheduler.add(sequence := Sequence(key, tokens, **options))
    step(scheduler)
    return sequence


def test_short_prompts_pass_a_long_one_shortest_first_and_it_keeps_its_share():
    scheduler = scheduler_with(900, 100)
    started(scheduler, "long", range(6000))
    for key, size in [("similar", 5000), ("medium", 200), ("short", 30)]:
        scheduler.add(Sequence(key, [size] * size))
    assert step(scheduler) == {"long": 25, "short": 30, "medium": 45}
    assert step(scheduler) == {"short": 1, "long": 24, "medium": 75}
    step(scheduler)
    assert step(scheduler) == {"short": 1, "medium": 5, "long": 94}
    assert_all_free(scheduler)


def test_a_long_prompt_ends_however_many_short_ones_keep_coming():
    scheduler = scheduler_with(500, 100)
    long = started(scheduler, "long", range(1100))
    for n in range(40):
        scheduler.add(short := Sequence(n, [n + 1] * 80))
        step(scheduler)
        scheduler.remove(short)
    assert len(long.tokens) > 1100
    assert_all_free(scheduler)


def test_where_a_full_step_is_slow_the_long_prompt_takes_only_its_share_beside_a_short_one():
    scheduler = Scheduler(PagePool(500), 256, max_prefill_tokens=24)
    started(scheduler, "long", range(6000))
    scheduler.add(Sequence("short", [7] * 30))
    assert step(scheduler) == {"long": 6, "short": 30}
    assert_all_free(scheduler)


def test_a_conversations_next_turn_is_short_if_the_rest_is_cached():
    scheduler = scheduler_with(900, 4000)
    scheduler.remove(started(scheduler, "turn", [1] * 4000))
    started(scheduler, "long", range(9000))
    scheduler.add(Sequence("next", [1] * 4000 + [2] * 20))
    assert step(scheduler) == {"long": 3980, "next": 20}
    assert_all_free(scheduler)


def test_a_short_prompt_does_not_pass_a_more_urgent_one():
    scheduler = scheduler_with(500, 100)
    started(scheduler, "long", range(6000), priority=0)
    scheduler.add(Sequence("short", [7], priority=1))
    assert step(scheduler) == {"long": 100}
    assert_all_free(scheduler)


def test_a_prompts_chunks_shrink_as_its_attention_grows():
    scheduler = Scheduler(PagePool(500), 100, doubling_context=100)
    scheduler.add(Sequence("long", range(6000)))
    assert [step(scheduler)["long"] for _ in range(3)] == [100, 50, 40]
    assert min(step(scheduler)["long"] for _ in range(200)) == 16
    assert_all_free(scheduler)


def test_a_short_prompt_passes_a_long_one_whose_one_token_costs_more_than_a_step():
    scheduler = Scheduler(PagePool(500), 256, max_prefill_tokens=24, doubling_context=10)
    started(scheduler, "stream", [5])
    started(scheduler, "long", range(6000))
    for _ in range(30):
        step(scheduler)
    scheduler.add(Sequence("short", [7] * 10))
    assert step(scheduler) == {"stream": 1, "long": 14, "short": 10}
    assert_all_free(scheduler)
