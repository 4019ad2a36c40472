import pytest

from tokenspool.tasks.errors import ModelGoneError, QueueFullError, RedisAwayError
from tokenspool.tasks.jobs.submits import MAX_INLINE_BYTES, Admission, Submission
from tokenspool.tasks.redis.client import RedisClient, key

LARGE = {"prompt": "é" * (MAX_INLINE_BYTES + 1)}
KEYED = Admission(max_queued=5, idempotency="k", fingerprint="f")


def submit(bench, count, admission=KEYED, request=LARGE):
    jobs = [bench.new_job(request=request) for _ in range(count)]
    return bench.store.submit(bench.model.queue, jobs, admission)


def stored_jobs(bench):
    return {name for name in bench.key_names() if ":job_" in name}


def after_staging(monkeypatch, then):
    stage = Submission.stage
    monkeypatch.setattr(Submission, "stage", lambda *both: (stage(*both), then()))


@pytest.mark.parametrize("fields", [{}, LARGE])
def test_a_request_has_one_limit_and_one_idempotency_key(bench, fields):
    first = submit(bench, 5, request=fields)
    assert submit(bench, 5, request=fields) == (first.ids, True)
    assert [bench.claim().job_id for _ in first.ids] == first.ids


def test_nothing_is_written_ahead_for_a_request_that_is_refused(bench, monkeypatch):
    after_staging(monkeypatch, lambda: pytest.fail("it was staged"))
    with pytest.raises(QueueFullError):
        submit(bench, 6)


def test_no_job_of_a_request_runs_if_its_process_dies_midway_and_a_retry_runs_each_once(
    bench, monkeypatch
):
    def die():
        raise SystemExit

    with monkeypatch.context() as patched, pytest.raises(SystemExit):  # noqa: PT012
        after_staging(patched, die)
        submit(bench, 5)
    assert bench.claim() is None
    assert all(bench.redis.call("TTL", name) > 0 for name in stored_jobs(bench))
    ids = submit(bench, 5).ids
    assert [each.job_id for each in iter(bench.claim, None)] == ids


def test_a_request_that_is_refused_at_the_last_leaves_nothing(bench, monkeypatch):
    after_staging(monkeypatch, lambda: bench.redis.call("DEL", key("model", bench.model.queue)))
    with pytest.raises(ModelGoneError):
        submit(bench, 5)
    assert not stored_jobs(bench)


def test_the_small_jobs_of_a_large_request_are_read_in_one_call(bench, monkeypatch):
    request = {"prompt": "a" * (MAX_INLINE_BYTES // 2)}
    jobs = [bench.new_job(request=request) for _ in range(3)]
    bench.store.submit(bench.model.queue, jobs, Admission())
    monkeypatch.delattr(RedisClient, "call")
    assert [each.request for each in bench.store.get_all([j.id for j in jobs])] == [request] * 3


def test_a_job_whose_large_fields_went_ahead_is_whole_and_does_not_expire(bench):
    job_id = bench.submit(request=LARGE)
    assert bench.store.get(job_id).request == LARGE
    assert stored_jobs(bench) == {key("job", job_id)}
    assert bench.redis.call("TTL", key("job", job_id)) == -1


def test_a_job_is_not_stored_without_the_fields_that_redis_lost(bench, monkeypatch):
    monkeypatch.setattr(Submission, "stage", lambda submission, redis: None)
    with pytest.raises(RedisAwayError):
        bench.submit(request=LARGE)
    assert not stored_jobs(bench)
