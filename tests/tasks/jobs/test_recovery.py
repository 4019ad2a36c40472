"""The store's contract for leases and the reaper, on fakeredis and on a real server."""

import pytest

from tests.store_bench import Bench, SteppedClient, reap
from tokenspool.tasks.jobs.leases import BEATS_PER_COMPARISON
from tokenspool.tasks.jobs.reaper import Reaper
from tokenspool.tasks.jobs.store import JOBS_PER_CALL
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.monitoring.overview import read_overview
from tokenspool.tasks.redis.client import key
from tokenspool.tasks.webhooks.webhook import Webhook


def outcomes(bench, job_id):
    return [(each.worker, each.tokens, each.outcome) for each in bench.store.get(job_id).history]


def lapse(bench, worker="w1"):
    bench.wait(1)
    claim = bench.claim(worker)
    bench.wait(6)
    return claim


def test_a_lapsed_job_keeps_its_place_and_its_old_lease_is_fenced_off(bench):
    job_id, _ = bench.submit(), bench.submit()
    bench.wait(1)
    old = bench.claim("w1")
    bench.append(old, 0, [1, 2])
    bench.wait(4)
    assert bench.store.get(job_id).status == "running"
    bench.wait(1)
    assert bench.store.get(job_id).queue_position == 1

    new = bench.claim("w2")
    assert (new.job_id, new.attempt, new.tokens, new.is_suspect) == (job_id, 2, 2, False)
    assert bench.append(old, 2, [99], finish_reason="stop") is None
    assert bench.worker("w1").beat(1, {}, [old.lease]).lost == [old.lease]
    assert bench.worker("w1").release([old.lease], "released") == 0
    assert bench.append(new, 2, [3]) == 3
    assert bench.token_ids(job_id) == [1, 2, 3]
    assert outcomes(bench, job_id) == [("w1", 2, "worker_lost"), ("w2", 1, None)]


def test_a_renewed_lease_outlasts_any_broker_timeout(bench):
    job_id, claim = bench.submit(), bench.claim()
    bench.wait(120, beating=[("w1", 1, [claim.lease])])
    assert bench.store.get(job_id).attempts == 1
    assert bench.append(claim, 0, [1]) == 1


def test_after_an_outage_leases_get_time_to_be_renewed(bench):
    job_id = bench.submit()
    bench.wait(1)
    bench.claim()
    bench.redis.advance(600)
    bench.wait(4)
    assert bench.store.get(job_id).status == "running"
    bench.wait(4)
    assert bench.store.get(job_id).status == "queued"


def test_only_one_offer_a_second_reaps(bench):
    bench.submit()
    assert bench.wait(1, beating=[("w1", 4, [])]) == {bench.worker().route: 1}
    assert reap(bench.redis) == {}


def test_the_third_lapse_without_a_token_fails_the_job(bench):
    job_id = bench.submit()
    assert [lapse(bench).is_suspect for _ in range(3)] == [False, True, True]
    job = bench.store.get(job_id)
    assert (job.status, job.finish_reason) == ("failed", "error")
    assert job.error["code"] == "too_many_attempts"
    assert outcomes(bench, job_id) == [("w1", 0, "worker_lost")] * 3


def test_a_token_clears_a_suspect(bench):
    job_id = bench.submit()
    lapse(bench), lapse(bench)
    bench.append(bench.claim(), 0, [1])
    bench.wait(6)
    assert [lapse(bench).is_suspect for _ in range(2)] == [False, True]
    assert bench.store.get(job_id).status == "queued"


def test_a_release_is_no_strike_and_a_worker_s_failure_is_one(bench):
    job_id = bench.submit()
    for why in ["released"] * 4 + ["worker_failed"] * 3:
        assert bench.store.get(job_id).status == "queued"
        assert bench.worker().release([bench.claim().lease], why) == 1
    assert bench.store.get(job_id).status == "failed"


def test_a_worker_runs_one_suspect_at_a_time_and_other_jobs_beside_it(bench):
    suspects = [bench.submit(), bench.submit()]
    bench.worker().release([bench.claim().lease for _ in suspects], "worker_failed")
    innocent = bench.submit()
    assert [bench.claim().job_id, bench.claim().job_id] == [suspects[0], innocent]
    assert bench.claim() is None
    assert bench.claim("w2").job_id == suspects[1]


def test_a_beat_finds_a_cancel_and_a_claim_that_its_worker_never_heard_of(bench):
    cancelled, _, _ = bench.submit(), bench.submit(), bench.submit()
    known, worker = [bench.claim().lease, bench.claim().lease], bench.worker()
    unheard = bench.claim().lease
    assert worker.beat(3, {}, known).unknown == [unheard]
    bench.store.cancel(cancelled)
    beats = [worker.beat(3, {}, known) for _ in range(BEATS_PER_COMPARISON)]
    assert (known[:1], [unheard]) in [(each.lost, each.unknown) for each in beats]
    worker.release([unheard], "released")
    assert worker.beat(3, {}, known).lost == known[:1]


def test_only_the_latest_hundred_attempts_are_listed(bench):
    job_id = bench.submit()
    for _ in range(103):
        bench.worker().release([bench.claim().lease], "released")
    assert [each.number for each in bench.store.get(job_id).history] == list(range(4, 104))


def test_the_youngest_low_job_makes_way_once_and_only_when_no_slot_is_free(bench):
    lows = [bench.submit(priority="low") for _ in range(3)]
    leases = [bench.claim().lease for _ in lows]
    bench.submit(priority="low")
    assert bench.worker().beat(3, {}, leases).lost == []
    urgent = bench.submit()
    bench.worker("idle").beat(1, {}, [])
    assert bench.worker().beat(3, {}, leases).lost == []
    bench.worker("idle").leave()
    assert bench.worker().beat(3, {}, leases).lost == leases[2:]
    assert bench.worker().beat(3, {}, leases[:2]).lost == []
    assert outcomes(bench, lows[2]) == [("w1", 0, "preempted")]
    assert [bench.claim().job_id, bench.claim().job_id] == [urgent, lows[2]]


def test_normal_jobs_make_way_for_high_ones_once_no_low_job_is_left(bench):
    for priority in ("high", "normal", "low"):
        bench.submit(priority=priority)
    leases = [bench.claim().lease for _ in range(3)]
    for lost in (leases[2:], leases[1:], leases[1:]):
        bench.submit(priority="high")
        assert bench.worker().beat(3, {}, leases).lost == lost


def test_low_jobs_hold_no_more_than_the_low_slots(bench):
    bench.submit(priority="low"), bench.submit(priority="low")
    assert bench.claim(low_slots=1)
    assert bench.claim(low_slots=1) is None
    assert bench.submit() == bench.claim(low_slots=1).job_id


def test_a_timeout_ends_a_job_waiting_or_running_and_keeps_its_text(bench):
    running, claim = bench.submit(timeout=2), bench.claim()
    waiting, patient = bench.submit(timeout=2), bench.submit(timeout=30)
    bench.append(claim, 0, [1], held="x")
    bench.wait(2)
    jobs = [bench.store.get(each) for each in (running, waiting)]
    assert [(j.status, j.finish_reason, j.text) for j in jobs] == [
        ("failed", "timeout", "<1>x"),
        ("failed", "timeout", ""),
    ]
    assert "2 s" in jobs[0].error["message"]
    assert bench.store.get(patient).queue_position == 1


def test_an_overdue_job_is_not_started_before_the_reaper_comes(bench):
    job_id = bench.submit(timeout=1)
    bench.redis.advance(1)
    assert bench.claim() is None
    assert bench.store.get(job_id).finish_reason == "timeout"


def test_only_a_finished_job_s_keys_expire(bench):
    job_id, claim = bench.submit(retention=1), bench.claim()
    bench.append(claim, 0, [1])
    names = [key(kind, job_id) for kind in ("job", "log", "text")]
    with bench.redis.commands() as client:
        assert [client.pexpiretime(name) for name in names] == [-1] * 3
        bench.store.cancel(job_id)
        assert [client.pexpiretime(name) for name in names] == [(bench.redis.now + 1) * 1000] * 3
    bench.wait(2)
    assert not [name for name in bench.key_names() if "index" in name or "expiry" in name]


def test_messages_are_made_up_for_free_slots_and_spare_ones_dropped(bench):
    queue = key("queue", bench.worker().route)
    for _ in range(5):
        bench.submit()
    assert bench.wait(1) == {}
    with bench.redis.commands() as client:
        client.lpush(queue, "message")
        assert bench.wait(1, beating=[("w1", 3, [])]) == {bench.worker().route: 2}
        assert bench.worker().lacks_messages()
        client.lpush(queue, *["message"] * 9)
        assert bench.wait(1, beating=[("w1", 3, [])]) == {}
        assert client.llen(queue) == 5
        assert not bench.worker().lacks_messages()


def test_jobs_of_a_model_with_no_worker_wait_for_good(bench):
    job_id = bench.submit()
    bench.redis.advance(86400)
    bench.wait(70)
    assert bench.store.get(job_id).status == "queued"


def test_a_silent_worker_counts_as_missing_and_is_forgotten_in_the_end(bench):
    bench.worker().beat(2, {"device": "cpu"}, [])
    assert [(w.id, w.report, w.is_live) for w in bench.registry.workers()] == [
        ("w1", {"device": "cpu"}, True)
    ]
    bench.wait(6)
    assert [w.is_live for w in bench.registry.workers()] == [False]
    bench.redis.advance(600)
    bench.wait(1)
    assert bench.registry.workers() == []


def test_the_lease_is_a_setting_of_the_worker_that_takes_it(bench):
    hasty = Bench(SteppedClient(bench.redis.pool, lease=2))
    first, second = bench.submit(), bench.submit()
    bench.wait(1)
    hasty.claim("hasty"), bench.claim("usual")
    bench.wait(1), bench.wait(1)
    assert [bench.store.get(each).status for each in (first, second)] == ["queued", "running"]


def test_withdrawn_jobs_leave_no_end_no_usage_and_no_webhook(bench):
    before, hook = bench.key_names(), Webhook("https://example.com/", "job")
    ids = [bench.submit(Admission("key_1"), webhook=hook, timeout=60) for _ in range(2)]
    assert bench.store.withdraw(ids)
    assert bench.key_names() == before
    assert read_overview(bench.redis).count("jobs_cancelled", "model") == 0
    assert bench.claim() is None


@pytest.mark.parametrize("count", [3, JOBS_PER_CALL + 1])
def test_jobs_are_not_withdrawn_once_one_has_begun_unless_another_is_lost(bench, count):
    ids = [bench.submit() for _ in range(count)]
    claim = bench.claim()
    assert not bench.store.withdraw(ids)
    assert all(map(bench.store.get, ids))
    bench.store.delete(ids[-1])
    assert bench.store.withdraw(ids)
    assert not any(map(bench.store.get, ids))
    assert bench.append(claim, 0, [1]) is None


def commands_of(server, action):
    """How many commands Redis runs for `action`, those within scripts too."""
    server.client.config_resetstat()
    action()
    return sum(each["calls"] for each in server.client.info("commandstats").values())


def test_a_beat_costs_the_same_whatever_the_number_of_jobs(real_bench, server):
    def cost_with(jobs):
        leases = [real_bench.submit() and real_bench.claim(f"w{jobs}").lease for _ in range(jobs)]
        worker = real_bench.worker(f"w{jobs}")
        worker.beat(jobs, {}, leases)
        return commands_of(server, lambda: worker.beat(jobs, {}, leases))

    assert cost_with(1) == cost_with(50)


def test_many_workers_beat_less_often_but_at_least_once_a_second(real_bench):
    pauses = [real_bench.worker(f"w{n}").beat(1, {}, []).pause for n in range(120)]
    assert (pauses[0], pauses[59], pauses[119]) == (0.2, 0.42, 0.7)


def test_a_worker_of_many_offers_to_reap_less_often_unless_the_last_round_was_its_own(real_bench):
    for number in range(40):
        real_bench.worker(f"w{number}").beat(1, {}, [])
    first, second = (Reaper(real_bench.redis, lambda messages: None) for _ in range(2))
    first.offer(), second.offer()
    assert (first.worker_pause(), second.worker_pause()) == (0.25, 2)


def test_many_lapsed_jobs_are_requeued_in_one_round_and_few_in_one_script(real_bench):
    bench = real_bench
    bench.wait(1)
    for worker in ["w1"] * 90 + ["w2"] * 10:
        bench.submit(), bench.claim(worker)
    bench.wait(4), bench.redis.advance(1)
    bench.redis.run("jobs/watch"), bench.redis.run("jobs/lapse")
    assert read_overview(bench.redis).count("attempts_worker_lost", "model") == 25
    bench.wait(1)
    assert read_overview(bench.redis).count("attempts_worker_lost", "model") == 100
    assert not {key("leaseholders"), key("running", "w1")} & bench.key_names()


def test_a_round_that_an_outage_interrupts_ends_no_lease_that_was_good_when_it_began(bench):
    job_id, _ = bench.submit(), bench.claim()
    bench.wait(1), bench.redis.advance(60)
    bench.redis.run("jobs/lapse")
    assert bench.store.get(job_id).status == "running"
