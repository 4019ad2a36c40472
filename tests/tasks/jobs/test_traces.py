from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.jobs.traces import Origin, take_traced_jobs
from tokenspool.tasks.redis.client import key

TRACED = Origin("first\\", {"traceparent": "any"})


def submit(bench, origin=TRACED):
    origin.mark(jobs := [bench.new_job()])
    return bench.store.submit(bench.model.queue, jobs, Admission()).ids[0]


def test_a_traced_jobs_account_has_every_attempt_and_outlives_the_job(bench):
    job_id = submit(bench)
    bench.beat("w1")
    bench.append(bench.claim("w1"), 0, [7, 8])
    bench.wait(8)
    bench.claim("w2")
    bench.store.delete(job_id)
    [job] = take_traced_jobs(bench.redis, 10)
    assert (job.id, job.status, job.origin) == (job_id, "cancelled", TRACED)
    assert [
        (a.number, a.worker, bool(a.first_token), a.tokens, a.outcome) for a in job.attempts
    ] == [
        (1, "w1", True, 2, "worker_lost"),
        (2, "w2", False, 0, "cancelled"),
    ]
    assert take_traced_jobs(bench.redis, 10) == []


def test_a_job_that_is_not_traced_leaves_no_account(bench):
    bench.store.cancel(job_id := submit(bench, Origin("first", {})))
    assert bench.store.get(job_id).request_id == "first"
    assert key("traces") not in bench.key_names()


def test_accounts_that_nobody_takes_are_bounded_and_expire(real_bench):
    real_bench.redis.call("RPUSH", key("traces"), *range(10_000))
    real_bench.store.cancel(submit(real_bench))
    assert real_bench.redis.call("LLEN", key("traces")) == 10_000
    assert 0 < real_bench.redis.call("TTL", key("traces")) <= 3600
