"""How API keys share the KV pool. A job's key is the first letter of its name."""

import random
from collections import Counter

import pytest

from tests.workers.engine.test_scheduler import assert_all_free, step
from tokenspool.workers.engine.pages import PagePool, pages_for
from tokenspool.workers.engine.scheduler import Scheduler
from tokenspool.workers.engine.sequence import Sequence
from tokenspool.workers.engine.sharing import TURN
from tokenspool.workers.engine.windows import WindowPool

HIGH, NORMAL, LOW = range(3)


class Pool:
    def __init__(self, tokens, windows=None):
        self.scheduler = Scheduler(PagePool(pages_for(tokens)), 256, windows=windows)
        self.jobs, self.made, self.wanted, self.computed = {}, Counter(), {}, Counter()

    def add(self, name, prompt, wanted=10**6, priority=NORMAL):
        self.jobs[name] = Sequence(name, [len(self.wanted)] * prompt, priority, scope=name[0])
        self.wanted[name] = wanted
        self.scheduler.add(self.jobs[name])

    def step(self):
        before = {name: len(job.tokens) for name, job in self.jobs.items()}
        self.computed.update(step(self.scheduler))
        for name, length in before.items():
            self.made[name] += len(self.jobs[name].tokens) - length
            if self.made[name] == self.wanted[name]:
                self.scheduler.remove(self.jobs.pop(name))

    def steps_until(self, condition, meanwhile=lambda: None):
        for steps in range(20_000):
            if condition():
                return steps
            meanwhile()
            self.step()
        raise AssertionError(f"stuck at {self.made}")

    def keep_busy(self, key, count, *job):
        """Give a key a new job for each that has ended."""
        for _ in range(count - sum(name[0] == key for name in self.jobs)):
            self.add(f"{key}{len(self.wanted)}", *job)

    def holders(self):
        return {name for name, job in self.jobs.items() if job.pages}

    def finish(self):
        self.steps_until(lambda: not self.jobs)
        assert_all_free(self.scheduler)


@pytest.mark.parametrize("is_writing", [False, True])
def test_two_keys_start_at_once_in_a_pool_that_two_long_jobs_have_filled(is_writing):
    pool = Pool(2048)
    for name in ("a1", "a2", "a3"):
        pool.add(name, 1010, 300)
    pool.steps_until(lambda: pool.made["a2"] if is_writing else "a2" in pool.holders())
    assert not pool.scheduler.pages.free
    pool.add("b", 290, 20)
    pool.add("c", 5, 20)
    assert pool.steps_until(lambda: pool.made["b"] and pool.made["c"]) == 2
    assert pool.holders() == {"a1", "b", "c"}
    pool.finish()


def test_a_short_prompt_starts_at_once_beside_one_that_takes_the_whole_pool():
    pool = Pool(2048)
    pool.add("a", 2040, 8)
    pool.step()
    pool.add("b", 5, 3)
    assert pool.steps_until(lambda: pool.made["b"]) == 1
    pool.finish()
    assert pool.computed["a"] == 2040 + 7


def test_a_key_alone_gets_the_whole_pool_and_its_jobs_end_in_order():
    pool = Pool(1024)
    for number in range(6):
        pool.add(f"a{number}", 500, 3 * TURN)
    pool.steps_until(lambda: pool.made["a1"])
    assert not pool.scheduler.pages.free
    pool.steps_until(lambda: "a0" not in pool.jobs)
    assert not pool.made["a2"]
    pool.finish()


def test_two_busy_keys_come_to_equal_shares_whoever_was_first():
    pool = Pool(1600)
    pool.keep_busy("a", 30, 145, 20)
    pool.steps_until(lambda: not pool.scheduler.pages.free)
    pool.keep_busy("b", 30, 145, 20)
    while pool.made["a0"] < 15:  # No job needs a further page before then.
        pool.step()
    held = Counter(name[0] for name, job in pool.jobs.items() for _ in job.pages)
    assert held == {"a": 50, "b": 50}
    pool.finish()


@pytest.mark.parametrize("priority", [HIGH, NORMAL])
@pytest.mark.parametrize("keys", ["b", "bcdefghijklm"])
@pytest.mark.parametrize("windows", [None, 40], ids=["whole", "windowed"])
def test_a_job_that_needs_the_whole_pool_ends_however_many_short_ones_come(keys, priority, windows):
    pool = Pool(2048, windows and WindowPool(windows, 64))
    pool.add("a", 1500, 540)

    def crowd():
        for key in keys:
            pool.keep_busy(key, 2, 290, 2 * TURN, priority)

    pool.steps_until(lambda: "a" not in pool.jobs, crowd)
    assert pool.computed["a"] < 3 * 2040
    pool.finish()


def test_two_jobs_that_cannot_both_fit_take_turns_which_repay_their_recomputing():
    pool = Pool(3072)
    pool.add("a", 1700, 1300)
    pool.steps_until(lambda: pool.made["a"])
    pool.add("b", 1720, 1300)
    assert pool.steps_until(lambda: pool.made["b"]) < TURN + 10
    pool.steps_until(lambda: len(pool.jobs) == 1)
    assert min(pool.made.values()) > 600
    pool.finish()
    # Each computes its prompt, five tokens for each new one, and all once more for its last turn.
    assert max(pool.computed.values()) < 1720 + 5 * 1300 + 3020


def test_no_pages_are_taken_back_unless_they_are_enough():
    pool = Pool(1024)
    pool.add("a1", 700, 50, HIGH)
    pool.add("b", 100, 50, LOW)
    pool.add("a2", 700, 50, HIGH)
    pool.steps_until(lambda: "a1" not in pool.jobs)
    assert pool.made["b"] > 40
    pool.finish()
    assert not pool.scheduler.preemptions


@pytest.mark.parametrize("tokens", [1024, 10**5], ids=["pages", "budget"])
def test_a_key_that_more_urgent_jobs_keep_out_gets_a_turn_after_a_wait(tokens):
    pool = Pool(tokens)
    pool.keep_busy("a", 9, 500, 5, HIGH)
    pool.step()
    pool.add("b", 200, 20, LOW)
    steps = pool.steps_until(lambda: pool.made["b"], lambda: pool.keep_busy("a", 9, 500, 5, HIGH))
    assert TURN <= steps < 2 * TURN
    pool.steps_until(lambda: "b" not in pool.jobs, lambda: pool.keep_busy("a", 9, 500, 5, HIGH))
    assert pool.computed["b"] == 200 + 19
    pool.finish()


def test_a_key_s_prompt_is_computed_before_most_of_another_s_that_came_earlier():
    pool = Pool(10**4)
    for name in ("a0", "a1", "a2", "a3", "b0", "b1"):
        pool.add(name, 256, 1)
    order = [name for _ in range(6) for name in step(pool.scheduler)]
    assert list(dict.fromkeys(order)) == ["a0", "b0", "a1", "b1", "a2", "a3"]
    assert_all_free(pool.scheduler)


@pytest.mark.parametrize("seed", range(5))
def test_under_random_traffic_of_many_keys_recomputing_is_under_half_of_the_work(seed):
    pool, rng, prompts = Pool(4096), random.Random(seed), 0
    for number in range(40):
        prompts += (prompt := rng.choice([5, 100, 300, 1000, 3000]))
        pool.add(f"{rng.choice('abcdef')}{number}", prompt, rng.choice([5, 100, 600]))
        for _ in range(rng.randrange(60)):
            pool.step()
    pool.finish()
    assert pool.computed.total() < 2 * (prompts + pool.made.total())
