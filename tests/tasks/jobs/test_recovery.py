"""The store's contract for leases and the reaper, on fakeredis and on a real server."""

import re

import pytest

from tests.store_bench import Bench, SteppedClient
from tokenspool.tasks.jobs.leases import BEATS_PER_COMPARISON, CLEARING_TOKENS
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
    assert bench.beat("w1", 1, [old.lease]).lost == [old.lease]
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


def crash(bench, claims):
    assert bench.worker().release([each.lease for each in claims], "worker_failed") == len(claims)


def test_the_fourth_crash_in_a_row_fails_the_job(bench):
    job_id = bench.submit()
    assert [lapse(bench).is_suspect for _ in range(4)] == [False, False, True, True]
    job = bench.store.get(job_id)
    assert (job.status, job.finish_reason) == ("failed", "error")
    assert job.error["code"] == "too_many_attempts"
    assert outcomes(bench, job_id) == [("w1", 0, "worker_lost")] * 4


@pytest.mark.parametrize(
    ("tokens", "status"), [(CLEARING_TOKENS - 1, "failed"), (CLEARING_TOKENS, "queued")]
)
def test_only_an_attempt_that_makes_several_tokens_clears_its_job(bench, tokens, status):
    job_id = bench.submit()
    for _ in range(8):  # A crash after a token counts half.
        claim = bench.claim()
        bench.append(claim, claim.tokens, [1] * tokens)
        crash(bench, [claim])
    assert bench.store.get(job_id).status == status


def test_a_release_is_no_crash_and_a_worker_s_failure_is_one(bench):
    job_id = bench.submit()
    for why in ["released"] * 5 + ["worker_failed"] * 4:
        assert bench.store.get(job_id).status == "queued"
        assert bench.worker().release([bench.claim().lease], why) == 1
    assert bench.store.get(job_id).status == "failed"


def test_a_suspect_goes_first_but_starts_only_alone(bench):
    suspects = [bench.submit(), bench.submit()]
    for _ in range(2):
        crash(bench, bench.claim_all(slots=8).claims)
    innocent = bench.submit()
    assert bench.claim_all(slots=8, has_uncleared=True).claims == []
    for job_id in (*suspects, innocent):
        assert [each.job_id for each in bench.claim_all(slots=8).claims] == [job_id]


def test_a_job_fails_only_for_a_crash_that_it_had_to_itself(bench):
    suspect = bench.submit()
    for _ in range(3):
        crash(bench, [bench.claim()])
    aside = bench.claim("w2")
    others = [bench.submit() and bench.claim().lease for _ in range(30)]
    bench.worker("w2").release([aside.lease], "released")
    first, second = bench.claim_all(slots=1), bench.claim_all(slots=26)
    assert (first.claims, first.has_more) == ([], True)
    assert sorted(first.made_way + second.made_way) == sorted(others)
    assert [each.job_id for each in second.claims] == [suspect]


def test_a_suspect_that_was_aboard_another_crash_goes_behind_the_others(bench):
    _, second = bench.submit(), bench.submit()
    for _ in range(3):
        bench.redis.advance(1)
        crash(bench, bench.claim_all(slots=8).claims)
    assert bench.claim().job_id == second


def test_a_beat_finds_a_cancel_and_a_claim_that_its_worker_never_heard_of(bench):
    cancelled, _, _ = bench.submit(), bench.submit(), bench.submit()
    known, worker = [bench.claim().lease, bench.claim().lease], bench.worker()
    unheard = bench.claim().lease
    assert worker.beat(3, 1, {}, known).unknown == [unheard]
    bench.store.cancel(cancelled)
    beats = [worker.beat(3, 1, {}, known) for _ in range(BEATS_PER_COMPARISON)]
    assert (known[:1], [unheard]) in [(each.lost, each.unknown) for each in beats]
    worker.release([unheard], "released")
    assert worker.beat(3, 1, {}, known).lost == known[:1]


def test_only_the_latest_hundred_attempts_are_listed(bench):
    job_id = bench.submit()
    for _ in range(103):
        bench.worker().release([bench.claim().lease], "released")
    assert [each.number for each in bench.store.get(job_id).history] == list(range(4, 104))


def test_the_youngest_low_job_makes_way_once_and_only_when_no_slot_is_free(bench):
    lows = [bench.submit(priority="low") for _ in range(3)]
    leases = [bench.claim().lease for _ in lows]
    bench.submit(priority="low")
    assert bench.preempt() == ([], [])
    urgent = bench.submit()
    bench.beat("idle")
    assert bench.preempt() == ([], [])
    bench.worker("idle").leave()
    assert bench.preempt() == (leases[2:], [urgent])
    assert bench.preempt() == ([], [])
    assert outcomes(bench, lows[2]) == [("w1", 0, "preempted")]
    assert bench.claim().job_id == lows[2]


def test_normal_jobs_make_way_for_high_ones_once_no_low_job_is_left(bench):
    for priority in ("high", "normal", "low"):
        bench.submit(priority=priority)
    leases = [bench.claim().lease for _ in range(3)]
    for made_way in (leases[2:], leases[1:2], []):
        bench.submit(priority="high")
        assert bench.preempt()[0] == made_way


def test_low_jobs_hold_no_more_than_the_low_slots(bench):
    bench.submit(priority="low"), bench.submit(priority="low")
    assert len(bench.claim_all(slots=8, low_slots=1).claims) == 1
    assert bench.claim(low_slots=0) is None
    assert bench.submit() == bench.claim(low_slots=0).job_id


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


def test_only_a_finished_job_expires_and_the_reaper_then_leaves_nothing_of_it(bench):
    job_id, claim = bench.submit(retention=1), bench.claim()
    bench.append(claim, 0, [1])
    assert bench.redis.call("PEXPIRETIME", key("job", job_id)) == -1
    bench.store.cancel(job_id)
    assert bench.redis.call("PEXPIRETIME", key("job", job_id)) == (bench.redis.now + 1) * 1000
    bench.wait(2)
    assert not [name for name in bench.key_names() if re.search(f"index:|expiry|{job_id}", name)]


def test_only_free_slots_get_messages_and_each_of_them_one(bench):
    bench.beat("small", 1), bench.beat("large", 3), bench.beat("full", 1, ["lease"])
    bench.store.submit(bench.model.queue, [bench.new_job() for _ in range(9)], Admission())
    bench.submit()
    assert bench.messages == [("large", 3), ("small", 1)]


def test_a_beat_tells_a_worker_of_the_jobs_whose_message_was_lost(bench):
    assert not bench.beat().may_claim
    bench.submit()
    assert bench.beat().may_claim


def test_jobs_of_a_model_with_no_worker_wait_for_good(bench):
    job_id = bench.submit()
    bench.redis.advance(86400)
    bench.wait(70)
    assert bench.store.get(job_id).status == "queued"


def test_a_silent_worker_counts_as_missing_and_is_forgotten_in_the_end(bench):
    bench.worker().beat(2, 2, {"device": "cpu"}, [])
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
    """How many commands Redis runs for `action`, those within functions too."""
    server.client.config_resetstat()
    action()
    return sum(each["calls"] for each in server.client.info("commandstats").values())


def test_a_beat_costs_the_same_whatever_the_number_of_jobs(real_bench, server):
    def cost_with(jobs):
        leases = [real_bench.submit() and real_bench.claim(f"w{jobs}").lease for _ in range(jobs)]
        worker = real_bench.worker(f"w{jobs}")
        worker.beat(jobs, 0, {}, leases)
        return commands_of(server, lambda: worker.beat(jobs, 0, {}, leases))

    assert cost_with(1) == cost_with(50)


def test_many_workers_beat_less_often_but_at_least_once_a_second(real_bench):
    pauses = [real_bench.beat(f"w{n}").pause for n in range(120)]
    assert (pauses[0], pauses[59], pauses[119]) == (0.2, 0.42, 0.7)


def test_a_worker_of_many_offers_to_reap_less_often_unless_the_last_round_was_its_own(real_bench):
    for number in range(40):
        real_bench.beat(f"w{number}")
    first, second = (Reaper(real_bench.redis, lambda messages: None) for _ in range(2))
    first.offer(), second.offer()
    assert (first.worker_pause(), second.worker_pause()) == (0.25, 2)


def test_many_lapsed_jobs_are_requeued_in_one_round_and_few_in_one_call(real_bench):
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
