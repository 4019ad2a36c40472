import pytest

from tokenspool.tasks.batches.files import Files, Upload
from tokenspool.tasks.batches.lease import BatchLease
from tokenspool.tasks.batches.store import Batches, NewBatch
from tokenspool.tasks.errors import StorageFullError
from tokenspool.tasks.jobs.job import Link
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.keys.store import ApiKey, Keys
from tokenspool.tasks.webhooks.deliveries import Deliveries
from tokenspool.tasks.webhooks.webhook import Webhook

QUOTA = 100_000
ANN = Admission("ann")


@pytest.fixture(autouse=True)
def quotas(bench):
    for name in ("ann", "bob"):
        Keys(bench.redis).update(ApiKey(name, name, name, 0), max_storage=QUOTA)


def used(bench):
    return bench.redis.run("keys/used", "ann")


def upload(bench, size, seconds=60):
    file = Upload(bench.redis, "ann")
    file.write(b"x" * size)
    file.finish("name", "batch", seconds)
    return file.id


def test_a_job_counts_its_max_tokens_until_it_ends_and_nothing_once_it_expires(bench):
    spec = JobSpec([1], 900, logprobs=0)
    bench.submit(ANN, spec=spec, retention=10)
    with pytest.raises(StorageFullError, match=r"may store 100kB. It has 7\d"):
        bench.submit(ANN, spec=spec)
    bench.submit(Admission("bob"), spec=spec)
    reserved = used(bench)
    bench.append(bench.claim(), 0, [1, 2], finish_reason="stop")
    assert used(bench) == reserved - 898 * 80
    bench.redis.advance(11)
    assert used(bench) == 0


def test_files_and_jobs_share_the_quota_and_deleting_gives_it_back(bench):
    file_id, job_id = upload(bench, 90_000), bench.submit(ANN)
    for refused in (lambda: upload(bench, 5000), lambda: bench.submit(ANN)):
        with pytest.raises(StorageFullError):
            refused()
    bench.store.delete(job_id)
    Files(bench.redis).delete(file_id)
    assert used(bench) == 0
    upload(bench, 90_000, seconds=5)
    bench.redis.advance(6)
    assert used(bench) == 0


def test_a_job_whose_retention_was_shortened_counts_no_longer_than_that(bench):
    bench.store.cancel(job_id := bench.submit(ANN, retention=3600))
    bench.store.shorten_retention([job_id], 10)
    bench.redis.advance(11)
    assert used(bench) == 0


def test_a_job_that_waits_for_long_still_counts(bench):
    bench.submit(ANN)
    before = used(bench)
    bench.redis.advance(86400)
    assert used(bench) == before > 0


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_job_with_no_max_tokens_is_charged_as_it_grows_and_ends_at_the_quota(bench, is_plain):
    job_id = bench.submit(ANN, spec=JobSpec([1], 10**6, is_open_ended=True))
    claim, tokens = bench.claim(), 0
    while bench.append(claim, tokens, [7], is_plain=is_plain and tokens > 0):
        tokens += 1
    job = bench.store.get(job_id)
    assert (job.status, job.finish_reason) == ("completed", "length")
    assert QUOTA - 65 * 40 <= used(bench) <= QUOTA + 40
    assert used(bench) > 40 * job.completion_tokens > 90_000


def test_a_turn_that_a_later_one_keeps_stays_charged_after_its_job_is_deleted(bench):
    first = bench.submit(ANN, link=Link("", [{"text": "x" * 50_000}]))
    second = bench.submit(ANN, link=Link(first, []))
    bench.store.delete(first)
    assert used(bench) > 50_000
    bench.store.delete(second)
    assert used(bench) == 0


def test_an_event_that_outlives_its_job_is_charged_until_it_is_delivered(bench):
    webhook = Webhook("https://example.com/", "job")
    bench.store.delete(bench.submit(ANN, webhook=webhook, metadata={"a": "x" * 9000}))
    assert used(bench) > 9000
    deliveries = Deliveries(bench.redis)
    [delivery] = deliveries.take(1, 10, 10)
    deliveries.report(delivery, "delivered")
    assert used(bench) == 0


def test_a_batch_is_charged_and_starts_only_with_room_for_its_lines_errors(bench):
    file_id, batches = upload(bench, 10), Batches(bench.redis)
    before = used(bench)
    batch = NewBatch(file_id, "/v1/jobs", "1m", 60, 60, {"a": "x" * 60_000}, {})
    batch_id = batches.create(batch, ANN)
    with pytest.raises(StorageFullError):
        batches.create(batch, ANN)
    lease = BatchLease.adopt(bench.redis)
    with pytest.raises(StorageFullError):
        lease.start({"model": 100})
    lease.start({"model": 50})
    assert used(bench) > 60_000 + 50 * 500
    batches.delete(batch_id)
    assert used(bench) == before
