import random
from collections import Counter

import pytest

from tests.store_bench import Bench
from tokenspool.tasks.jobs.leases import Room
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.redis.client import key

WORKERS = ("w1", "w2", "w3", "w4")
# With the first turn's prompt of 1,024 tokens in 8 s, its next turn may wait for 4.
PROMPT_SECONDS, WAIT_SECONDS = 8, 4


def text(seed, tokens=1024):
    return random.Random(seed).choices(range(500), k=tokens)


class Fleet(Bench):
    def __init__(self, bench, slots=4, workers=WORKERS):
        super().__init__(bench.redis, offer=Offer(10**5))
        self.slots, self.held = slots, {worker: [] for worker in workers}
        self.beats()

    def beats(self):
        for worker, claims in self.held.items():
            self.beat(worker, self.slots, [each.lease for each in claims])
        self.messages.clear()

    def pass_time(self, seconds):
        self.redis.advance(seconds)
        self.beats()

    def send(self, prompt, owner="", **fields):
        return self.submit(Admission(owner), spec=JobSpec(prompt, 9, cache_scope=owner), **fields)

    def take(self, worker):
        if claim := self.claim(worker):
            self.held[worker].append(claim)
        return claim and claim.job_id

    def end(self, worker):
        self.append(self.held[worker].pop(), 0, [7], finish_reason="stop")
        self.beats()

    def run(self, prompt, worker, seconds=0, owner=""):
        job_id = self.send(prompt, owner)
        self.pass_time(0.5)  # The worker that was told of it has not come.
        assert self.take(worker) == job_id
        self.pass_time(seconds)
        self.end(worker)

    def is_home(self, worker, prompt, owner=""):
        """Tell whether it is told of a job, though it has only one free slot and others more."""
        self.worker(worker).beat(self.slots, 1, {}, [])
        self.store.cancel(self.send(prompt, owner))
        return worker in self.told()

    def fill(self, worker):
        while len(self.held[worker]) < self.slots:
            self.send([1])
            self.take(worker)
        self.beats()

    def told(self):
        counts = Counter()
        for worker, count in self.messages:
            counts[worker] += count
        self.messages.clear()
        return counts


@pytest.fixture
def full_home(real_bench):
    """Two workers of one slot. The first is busy, and has the prefix `text(1)`."""
    fleet = Fleet(real_bench, 1, WORKERS[:2])
    fleet.run(text(1), "w1", PROMPT_SECONDS)
    fleet.fill("w1")
    return fleet


def test_each_conversation_goes_back_to_its_worker_behind_a_long_system_prompt(bench):
    fleet = Fleet(bench)
    prompts = {worker: text(0, 3000) + text(worker, 200) for worker in WORKERS}
    for worker, prompt in prompts.items():
        fleet.run(prompt, worker)
    for turn in range(3):
        for worker, prompt in prompts.items():
            prompt.extend(text(turn, 90))
            job_id = fleet.send(prompt)
            assert fleet.told() == {worker: 0}
            assert not any(fleet.take(other) for other in WORKERS if other != worker)
            assert fleet.take(worker) == job_id
            fleet.end(worker)


def test_another_keys_prefix_leads_nowhere(real_bench):
    fleet = Fleet(real_bench)
    fleet.run(text(1), "w1", owner="alice")
    assert fleet.is_home("w1", text(1), "alice")
    assert not fleet.is_home("w1", text(1), "bob")


def test_a_job_waits_for_a_full_home_for_half_of_its_prefixs_time(full_home):
    job_id = full_home.send(text(1) + text(2, 100))
    assert full_home.told() == {"w2": 1}
    assert full_home.claim_all("w2", 1) == ([], [], False, WAIT_SECONDS)
    full_home.pass_time(WAIT_SECONDS - 1)
    assert full_home.claim_all("w2", 1) == ([], [], False, 1)
    full_home.pass_time(1)
    assert full_home.take("w2") == job_id


def test_one_slow_prompt_in_a_new_table_makes_no_wait_longer(full_home):
    full_home.redis.call("EXPIRE", key("prefixes", full_home.model.queue), 1700)
    full_home.run(text(2), "w2", 2 * PROMPT_SECONDS)
    full_home.send(text(1))
    assert full_home.claim_all("w2", 1).next_look == WAIT_SECONDS


def test_a_job_that_waits_for_its_home_holds_no_other_back(full_home):
    left, other = full_home.send(text(1)), full_home.send(text(2))
    assert full_home.take("w2") == other
    full_home.end("w1")
    assert full_home.take("w1") == left


@pytest.mark.parametrize("how", ["leaves", "dies", "loses its engine"])
def test_nothing_waits_for_a_worker_that_takes_no_more_jobs(full_home, how):
    for _ in range(3):
        full_home.wait(1, [("w2", 1, ())])
    before = full_home.send(text(1))
    assert not full_home.take("w2")
    [claim] = full_home.held.pop("w1")
    full_home.store.cancel(claim.job_id)
    if how == "leaves":
        full_home.worker("w1").leave()
    elif how == "dies":
        for _ in range(3):
            full_home.wait(1, [("w2", 1, ())])
    else:
        full_home.beat("w1", slots=0)
    assert full_home.take("w2") == before


def test_a_job_that_is_handed_back_goes_to_any_worker_and_its_conversation_follows(real_bench):
    fleet = Fleet(real_bench)
    fleet.run(text(1), "w2", PROMPT_SECONDS)
    job_id = fleet.send(text(1))
    fleet.take("w2")
    fleet.worker("w2").release([fleet.held["w2"].pop().lease], "released")
    fleet.beats()
    assert fleet.take("w1") == job_id
    fleet.end("w1")
    fleet.send(text(1) + text(2, 100))
    assert fleet.told() == {"w1": 0}


def test_a_home_that_cannot_run_the_job_is_no_home(real_bench):
    fleet = Fleet(real_bench)
    fleet.run(text(1), "w1", PROMPT_SECONDS)
    Bench(fleet.redis, offer=Offer(1100)).beat("w1", 4)
    job_id = fleet.send(text(1) + text(2))
    [told] = fleet.told()
    assert fleet.take(told) == job_id


@pytest.mark.parametrize("slots", [2, 64])
def test_jobs_behind_one_instruction_start_on_every_worker_at_once(real_bench, slots):
    fleet = Fleet(real_bench, slots)
    fleet.run(text(1), "w1", PROMPT_SECONDS)
    for line in range(32):
        fleet.send(text(1) + text(line, 20))
    told = fleet.told()
    taken = [len(fleet.worker(w).claim(w, Room(slots), told[w]).claims) for w in WORKERS]
    assert sum(taken) == min(32, 4 * slots)
    assert max(taken) <= 2 * min(taken)


def test_conversations_that_begin_one_by_one_behind_a_system_prompt_get_every_worker(real_bench):
    fleet, homes = Fleet(real_bench), []
    for number in range(21):
        job_id = fleet.send(text(0) + text(number + 1, 100))
        homes += fleet.told()
        assert fleet.take(homes[-1]) == job_id
        fleet.end(homes[-1])
    assert len(set(homes[:9])) == 1
    assert Counter(homes[9:]) == dict.fromkeys(WORKERS, 3)


def test_in_a_deep_queue_a_worker_prefers_its_own_but_only_32_pass_a_job(real_bench):
    fleet = Fleet(real_bench, 1, WORKERS[:2])
    fleet.run(text("w1"), "w1")
    for number in range(34):
        fleet.run(text(number), "w2")
    for worker in fleet.held:
        fleet.fill(worker)
    passed = fleet.send(text("w1"))
    own = [fleet.send(text(number)) for number in range(34)]
    taken = []
    for _ in range(34):
        fleet.end("w2")
        taken.append(fleet.take("w2"))
    assert taken == [*own[:32], passed, own[32]]


@pytest.mark.parametrize("rival", [{"priority": "high"}, {"owner": "bob"}])
def test_priorities_and_the_fair_share_come_before_a_workers_own_jobs(real_bench, rival):
    fleet = Fleet(real_bench)
    fleet.run(text(1), "w1")
    fleet.fill("w2")
    own, first = fleet.send(text(1)), fleet.send([1], **rival)
    assert [fleet.take("w1"), fleet.take("w1")] == [first, own]


def test_two_keys_conversations_get_equal_shares_though_one_has_three_times_as_many(real_bench):
    fleet, dice, turns, held = Fleet(real_bench, 2), random.Random(0), {}, Counter()
    fleet.run(text("timed"), "w1", PROMPT_SECONDS)
    for number, owner in enumerate(["alice"] * 24 + ["bob"] * 8):
        turns[fleet.send(text(number), owner)] = owner, text(number)
    for _ in range(150):
        fleet.pass_time(0.3)
        for worker, claims in fleet.held.items():
            while len(claims) < fleet.slots and fleet.take(worker):
                pass
            held.update(turns[each.job_id][0] for each in claims)
        if claims := fleet.held[worker := dice.choice(WORKERS)]:
            claims.reverse()
            owner, prompt = turns.pop(claims[-1].job_id)
            fleet.end(worker)
            prompt += text(0, 64)
            turns[fleet.send(prompt, owner)] = owner, prompt
    assert held.total() > 0.95 * 150 * 8
    assert held["bob"] > 0.45 * held.total()


def test_it_is_the_home_that_makes_way_for_an_urgent_job(real_bench):
    fleet = Fleet(real_bench, 1, WORKERS[:2])
    fleet.run(text(1), "w1", PROMPT_SECONDS)
    for worker in fleet.held:
        fleet.fill(worker)
    job_id = fleet.send(text(1), priority="high")
    assert fleet.preempt("w2") == ([], [])
    assert fleet.preempt("w1") == ([fleet.held["w1"][0].lease], [job_id])


def test_a_message_counts_only_the_jobs_that_are_not_the_workers_own(real_bench):
    fleet = Fleet(real_bench)
    fleet.run(text(1), "w1")
    older, _, own = map(fleet.send, ([1], [2], text(1)))
    claims = fleet.worker("w1").claim("lease", Room(4), 1).claims
    assert [each.job_id for each in claims] == [older, own]


def test_a_lone_worker_keeps_no_hints(real_bench):
    fleet = Fleet(real_bench, workers=["w1"])
    fleet.run(text(1), "w1")
    assert not [name for name in fleet.key_names() if "prefixes" in name]


@pytest.mark.parametrize("why", ["full", "old"])
def test_hints_are_set_aside_once_and_then_dropped_and_they_all_expire(real_bench, why):
    fleet, redis = Fleet(real_bench), real_bench.redis
    table = key("prefixes", fleet.model.queue)
    fleet.run(text(1), "w1")
    fleet.run(text(0), "w1")
    for seed in (2, 3):
        if why == "full":
            redis.call("HSET", table, *range(100_000))
        else:
            redis.call("EXPIRE", table, 1700)
        fleet.run(text(seed), "w2")
        assert redis.call("HLEN", table) < 20
        assert all(0 < redis.call("TTL", each) <= 3600 for each in (table, f"{table}:before"))
        assert fleet.is_home("w1", text(seed - 2)) == (seed == 2)


def test_an_ended_job_leaves_neither_its_home_nor_its_hashes(full_home):
    job_id = full_home.send(text(1))
    homes = key("homes", full_home.model.queue)
    stored = [("HGET", key("job", job_id), "prefixes"), ("HGET", homes, job_id)]
    assert all(full_home.redis.call_all(stored))
    full_home.store.cancel(job_id)
    assert not any(full_home.redis.call_all(stored))


def test_each_worker_finds_all_its_own_jobs_in_a_large_burst(real_bench):
    fleet = Fleet(real_bench, 64)
    jobs = [fleet.new_job(spec=JobSpec(text(seed, 40), 9)) for seed in range(200)]
    fleet.store.submit(fleet.model.queue, jobs, Admission())
    assert fleet.told() == dict.fromkeys(WORKERS, 0)
    assert [len(fleet.worker(w).claim(w, Room(64), 0).claims) for w in WORKERS] == [50] * 4


def test_a_burst_is_not_taken_by_the_first_worker_to_look_unless_the_others_never_do(real_bench):
    fleet = Fleet(real_bench, 32)
    for seed in range(16):
        fleet.send(text(seed))
    assert len(fleet.claim_all("w1", 32).claims) == 4
    fleet.pass_time(0.3)
    assert len(fleet.claim_all("w1", 28).claims) == 12


def test_a_job_is_kept_for_a_worker_only_while_that_has_a_slot_for_it(real_bench):
    fleet = Fleet(real_bench, 1, WORKERS[:2])
    short = fleet.send([1])
    fleet.told()
    kept = fleet.send(text(1))
    [told] = fleet.told()
    assert fleet.take(told) == short
    assert fleet.take("w1" if told == "w2" else "w2") == kept
