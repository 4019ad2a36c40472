"""The store's contract for keys that share a model."""

import random
from collections import Counter

import pytest

from tests.store_bench import Bench
from tests.tasks.jobs.simulation import STEP, TOKENS_PER_STEP, Simulation
from tokenspool.tasks.errors import QueueFullError
from tokenspool.tasks.jobs.spec import PRIORITIES, JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Offer

ENDLESS = 10**6


def submit(bench, owner, count=1, max_queued=None, **fields):
    bench.redis.advance(0.01)
    jobs = [bench.new_job(**fields) for _ in range(count)]
    return bench.store.submit(bench.model.queue, jobs, Admission(owner, max_queued)).ids


def fill(bench, owner, slots, **fields):
    submit(bench, owner, slots, **fields)
    return [bench.claim().lease for _ in range(slots)]


def calls_of(server, action):
    server.client.config_resetstat()
    action()
    return sum(each["calls"] for each in server.client.info("commandstats").values())


def test_keys_take_turns_and_each_key_s_jobs_keep_their_order(bench):
    zoe, bob, ann = submit(bench, "zoe", 4), submit(bench, "bob", 2), submit(bench, "ann")
    started = []
    while claim := bench.claim():
        started.append(claim.job_id)
        bench.redis.advance(0.01)
        bench.append(claim, 0, [1], finish_reason="stop")
    assert started == [zoe[0], bob[0], ann[0], zoe[1], bob[1], zoe[2], zoe[3]]
    assert not [name for name in bench.key_names() if ":lane" in name]


def test_a_free_slot_goes_to_the_key_that_holds_fewest(bench):
    fill(bench, "ann", 3)
    ann, bob = submit(bench, "ann", 2), submit(bench, "bob", 3)
    assert [bench.claim().job_id for _ in range(5)] == bob + ann


def test_positions_are_the_order_in_which_jobs_then_start(real_bench):
    bench, dice, waiting = real_bench, random.Random(2), []
    for _ in range(12):
        for _ in range(6):
            owner, priority = dice.choice("abcde"), dice.choice(PRIORITIES)
            waiting += submit(bench, owner, dice.randint(1, 5), priority=priority)
        positions = [each.queue_position for each in bench.store.progress(waiting)]
        assert sorted(positions) == list(range(1, len(waiting) + 1))
        waiting = [job_id for _, job_id in sorted(zip(positions, waiting, strict=True))]
        for _ in range(dice.randint(1, len(waiting))):
            bench.redis.advance(0.01)
            claim = bench.claim()
            assert claim.job_id == waiting.pop(0)
            if dice.random() < 0.5:
                bench.append(claim, 0, [1] * dice.randint(1, 50))
        bench.wait(1, beating=[("w1", 1000)])


def test_a_key_gives_back_its_youngest_jobs_down_to_its_share_and_only_once(bench):
    leases = fill(bench, "ann", 6)
    submit(bench, "ann", 5)
    assert not bench.beat("w1", 6, leases).may_claim
    bob = submit(bench, "bob", 10)
    assert bench.beat("w1", 6, leases).may_claim
    assert bench.preempt() == (leases[:2:-1], bob[:3])
    assert bench.preempt() == ([], [])


def test_nothing_is_given_back_for_a_job_that_a_free_slot_takes_or_that_cannot_run(bench):
    leases = fill(bench, "ann", 4)
    submit(bench, "bob", spec=JobSpec([1], 5000))
    assert bench.preempt() == ([], [])
    cy = submit(bench, "cy")
    bench.beat("idle")
    assert bench.preempt() == ([], [])
    Bench(bench.redis, offer=Offer(10)).beat("idle")
    assert bench.preempt() == (leases[3:], cy)


def test_keys_share_the_low_slots_although_other_slots_are_free(bench):
    leases = fill(bench, "ann", 2, priority="low")
    bob = submit(bench, "bob", 5, priority="low")
    assert bench.preempt(slots=6, low_slots=0) == (leases[1:], bob[:1])


def test_no_job_makes_way_for_a_suspect(bench):
    submit(bench, "bob")
    for _ in range(2):
        bench.worker().release([bench.claim().lease], "worker_failed")
    suspect = bench.claim("w2")
    fill(bench, "ann", 4)
    bench.worker("w2").release([suspect.lease], "worker_failed")
    assert bench.preempt() == ([], [])


def test_a_key_is_let_in_up_to_its_part_of_a_queue_that_others_have_filled(bench):
    submit(bench, "ann", 12, max_queued=12)
    for owner, part in (("bob", 6), ("cy", 4)):
        with pytest.raises(QueueFullError):
            submit(bench, owner, part + 1, max_queued=12)
        submit(bench, owner, part, max_queued=12)
    for owner in ("ann", "bob", "cy"):
        with pytest.raises(QueueFullError):
            submit(bench, owner, max_queued=12, priority="high")


def test_claims_and_beats_make_as_many_calls_however_many_jobs_there_are(real_bench, server):
    def calls_with(count):
        for _ in range(count // 50):
            for owner in ("ann", "bob"):
                submit(real_bench, owner, 50)
            for _ in range(10):
                real_bench.claim()
        beat = calls_of(server, lambda: real_bench.beat("w2"))
        return beat, calls_of(server, real_bench.claim)

    calls_with(50)
    assert calls_with(50) == calls_with(1000)


@pytest.mark.parametrize("slots", [(1,), (2,), (16,), (4, 3)], ids=str)
def test_a_new_key_starts_at_once_while_another_holds_every_slot(real_bench, slots):
    world = Simulation(real_bench, *slots)
    world.keep_busy("hog", 50, ENDLESS)
    for _ in range(3):
        world.run(1)
        assert world.held() == {"hog": sum(slots)}
        assert world.wait_for_first_token(world.submit("bob", 1)) <= 1.5
        world.run(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slots", "ann", "bob"),
    [
        ((1,), (30, ENDLESS), (2, ENDLESS)),
        ((2,), (30, ENDLESS), (2, 20)),
        ((8,), (100, ENDLESS), (10, 12)),
        ((8,), (100, 40), (8, 2000)),
        ((5, 3), (100, 400), (7, 60)),
    ],
    ids=str,
)
def test_two_busy_keys_get_half_the_slots_each_at_little_cost(real_bench, slots, ann, bob):
    world = Simulation(real_bench, *slots)
    world.keep_busy("ann", *ann)
    world.run(2)
    world.keep_busy("bob", *bob)
    held = Counter()
    for _ in range(int((seconds := 120 if slots == (1,) else 25) / STEP)):
        world.run(STEP)
        held += world.held()
    assert 0.45 < held["ann"] / held.total() < 0.55
    assert world.resumed * world.resume_steps * STEP < 0.1 * seconds * sum(slots)


@pytest.mark.slow
def test_turns_grow_longer_when_a_job_is_slow_to_take_up_again(real_bench):
    world = Simulation(real_bench, 1, resume_steps=8)
    world.keep_busy("ann", 1, ENDLESS), world.keep_busy("bob", 1, ENDLESS)
    tokens = world.run(130)
    assert tokens.total() > 0.9 * 130 / STEP * TOKENS_PER_STEP
    assert min(tokens.values()) > 0.4 * tokens.total()


@pytest.mark.slow
def test_a_key_that_is_alone_gets_everything_and_one_that_asked_little_saved_nothing(real_bench):
    world = Simulation(real_bench, 8)
    world.keep_busy("ann", 20, 200), world.keep_busy("bob", 1, 200)
    world.run(15)
    assert world.held() == {"ann": 7, "bob": 1}
    world.keep_busy("bob", 20, 200)
    tokens = world.run(5)
    assert 0.45 < tokens["bob"] / tokens.total() < 0.55
    world.keep_busy("bob", 0, 0)
    world.run(30)
    resumed = world.resumed
    world.run(3)
    assert (world.held(), world.resumed) == ({"ann": 8}, resumed)


@pytest.mark.slow
def test_with_more_keys_than_slots_every_key_has_its_turns(real_bench):
    world = Simulation(real_bench, 2)
    for owner in "abcde":
        world.keep_busy(owner, 3, ENDLESS)
    tokens = world.run(60)
    assert min(tokens[owner] for owner in "abcde") > 0.12 * tokens.total()
    assert tokens.total() > 0.9 * 2 * 60 / STEP * TOKENS_PER_STEP


@pytest.mark.slow
@pytest.mark.parametrize(("priority", "patience"), [("normal", 10), ("low", 60)])
def test_another_key_s_priority_keeps_a_job_out_only_for_a_while(real_bench, priority, patience):
    world = Simulation(real_bench, 2)
    world.keep_busy("hog", 4, ENDLESS, "high")
    world.run(1)
    own, others = (world.submit(owner, ENDLESS, 2, priority) for owner in ("hog", "bob"))
    world.run(patience)
    assert not world.tokens["bob"]
    world.run(2)
    assert world.held() == {"hog": 1, "bob": 1}
    world.run(11)
    assert world.held() == {"hog": 2}
    assert not {own, others} & world.first_token_at.keys()


def test_a_slot_is_lent_for_its_time_however_short_the_jobs_are(real_bench):
    world = Simulation(real_bench, 2)
    world.keep_busy("hog", 4, ENDLESS, "high")
    world.run(1)
    world.submit("bob", 1, count=100)
    assert 30 < world.run(25)["bob"] <= 10 / STEP + 1


def test_a_new_key_does_not_wait_out_the_long_turns_of_two_others(real_bench):
    world = Simulation(real_bench, 1, resume_steps=8)
    world.keep_busy("ann", 1, ENDLESS), world.keep_busy("bob", 1, ENDLESS)
    world.run(10)
    assert world.wait_for_first_token(world.submit("cy", 1)) <= 1
