"""The store's contract for keys that share a model."""

import random
from functools import partial

import pytest

from tests.store_bench import Bench
from tests.tasks.jobs.simulation import STEP, TOKENS_PER_STEP, Simulation
from tokenspool.tasks.errors import QueueFullError
from tokenspool.tasks.jobs.spec import PRIORITIES, JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.redis.client import key

ENDLESS = 10**6


def submit(bench, owner, count=1, max_queued=None, **fields):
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
        bench.append(claim, 0, [1], finish_reason="stop")
    assert started == [zoe[0], bob[0], ann[0], zoe[1], bob[1], zoe[2], zoe[3]]
    assert not [
        n
        for n in bench.key_names()
        if n.endswith(bench.model.queue) and "model" not in n and "offers" not in n
    ]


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
            claim = bench.claim()
            assert claim.job_id == waiting.pop(0)
            if dice.random() < 0.5:
                bench.append(claim, 0, [1] * dice.randint(1, 50))
        bench.wait(1, beating=[("w1", 1000, [])])


def test_a_key_hands_back_its_youngest_jobs_down_to_its_share_and_only_once(bench):
    leases = fill(bench, "ann", 6)
    submit(bench, "ann", 5)
    assert bench.worker().beat(6, {}, leases).lost == []
    bob = submit(bench, "bob", 10)
    for _ in range(2):
        assert bench.worker().beat(6, {}, leases).lost == leases[3:]
    assert [bench.claim().job_id for _ in range(3)] == bob[:3]


def test_nothing_is_handed_back_for_a_job_that_a_free_slot_takes_or_that_cannot_run(bench):
    leases = fill(bench, "ann", 4)
    submit(bench, "bob", spec=JobSpec([1], 5000))
    assert bench.worker().beat(4, {}, leases).lost == []
    submit(bench, "cy")
    bench.worker("idle").beat(1, {}, [])
    assert bench.worker().beat(4, {}, leases).lost == []
    Bench(bench.redis, offer=Offer(10)).worker("idle").beat(1, {}, [])
    assert bench.worker().beat(4, {}, leases).lost == leases[3:]


def test_a_worker_that_takes_no_jobs_hands_none_back(bench):
    leases = fill(bench, "ann", 3, priority="low")
    submit(bench, "bob")
    assert bench.worker().beat(0, {}, leases).lost == []
    assert bench.worker().beat(3, {}, leases).lost == leases[2:]


def test_keys_share_the_low_slots_although_other_slots_are_free(bench):
    submit(bench, "ann", 5, priority="low")
    leases = [bench.claim(low_slots=2).lease for _ in range(2)]
    bob = submit(bench, "bob", 5, priority="low")
    assert bench.worker().beat(8, {}, leases).lost == leases[1:]
    assert bench.claim(low_slots=2).job_id == bob[0]


def test_a_suspect_takes_no_slot_on_a_worker_that_would_not_start_it(bench):
    submit(bench, "ann"), submit(bench, "bob")
    bench.worker().release([bench.claim().lease, bench.claim().lease], "worker_failed")
    leases = [bench.claim().lease, *fill(bench, "ann", 3)]
    assert bench.worker().beat(4, {}, leases).lost == []


def test_a_seat_that_a_process_of_the_first_release_left_behind_is_cleared(bench):
    [gone], lease = submit(bench, "ann"), bench.claim().lease
    with bench.redis.commands() as client:
        client.delete(key("job", gone))
        client.hdel(key("running", "w1"), lease)
    bench.worker().beat(1, {}, [])
    assert not [name for name in bench.key_names() if ":seats:" in name or ":holders:" in name]


def test_a_key_is_let_in_up_to_its_part_of_a_queue_that_others_have_filled(bench):
    submit(bench, "ann", 12, max_queued=12)
    for owner, part in (("bob", 6), ("cy", 4)):
        with pytest.raises(QueueFullError):
            submit(bench, owner, part + 1, max_queued=12)
        submit(bench, owner, part, max_queued=12)
    for owner in ("ann", "bob", "cy"):
        with pytest.raises(QueueFullError):
            submit(bench, owner, max_queued=12, priority="high")


@pytest.mark.slow
def test_claims_and_beats_make_as_many_calls_however_many_jobs_there_are(real_bench, server):
    def calls_with(count):
        for _ in range(count // 50):
            for owner in ("ann", "bob"):
                submit(real_bench, owner, 50)
            for _ in range(10):
                real_bench.claim()
        real_bench.redis.advance(1)
        beat = partial(real_bench.worker("w2").beat, 1, {}, [])
        settling, plain = calls_of(server, beat), calls_of(server, beat)
        assert plain < 20 < settling
        # Each lane's index is updated once in 16 claims.
        claims = [calls_of(server, real_bench.claim) for _ in range(32)]
        assert sum(claims) < 32 * 40
        return settling, plain, sum(claims)

    calls_with(50)
    assert calls_with(50) == calls_with(1000)


@pytest.mark.parametrize("slots", [(1,), (2,), (16,), (4, 3)], ids=str)
def test_a_new_key_starts_at_once_while_another_holds_every_slot(real_bench, slots):
    world = Simulation(real_bench, *slots)
    world.keep_busy("hog", 50, ENDLESS)
    for _ in range(3):
        world.run(1)
        assert world.held() == {"hog": sum(slots)}
        assert world.wait_for_first_token(world.submit("bob", 1)) <= 1
        world.run(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slots", "ann", "bob"),
    [
        ((1,), (30, ENDLESS), (2, ENDLESS)),
        ((1,), (30, ENDLESS), (2, 20)),
        ((3,), (100, ENDLESS), (3, 300)),
        ((8,), (100, ENDLESS), (10, 12)),
        ((8,), (100, 40), (8, 2000)),
        ((4, 3), (100, 400), (7, 60)),
    ],
    ids=str,
)
def test_two_busy_keys_get_half_the_tokens_each_at_little_cost(real_bench, slots, ann, bob):
    world = Simulation(real_bench, *slots)
    world.keep_busy("ann", *ann)
    world.run(2)
    world.keep_busy("bob", *bob)
    tokens = world.run(seconds := 120 if slots == (1,) else 25)
    assert 0.45 < tokens["ann"] / tokens.total() < 0.55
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
