"""The store's contract, on fakeredis and on a real server."""

from dataclasses import replace

import pytest

from tests.store_bench import stored_tokens
from tokenspool.tasks.errors import KeyReusedError, ModelGoneError, OwnerFullError, QueueFullError
from tokenspool.tasks.jobs.events import End
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.leases import Append
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import EVENTS_PER_PAGE, JOBS_PER_SCAN
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.redis.client import key


def test_a_job_goes_from_queued_through_running_to_completed(bench):
    job_id = bench.submit(metadata={"a": []}, request={"prompt": "hi"})
    job = bench.store.get(job_id)
    assert (job.status, job.queue_position, job.attempts, job.worker) == ("queued", 1, 0, None)
    assert (job.metadata, job.request, job.expires_at) == ({"a": []}, {"prompt": "hi"}, None)

    claim = bench.claim()
    assert bench.append(claim, 0, [7, 8], held="…", cached_tokens=2) == 2
    job = bench.store.get(job_id)
    assert (job.status, job.queue_position, job.worker) == ("running", None, "w1")
    assert (job.text, job.last_event_id) == ("<7><8>", 2)

    assert bench.append(claim, 2, [9], held="!", finish_reason="length") is None
    job = bench.store.get(job_id)
    assert (job.status, job.text, job.last_event_id) == ("completed", "<7><8><9>!", 4)
    assert job.expires_at == job.finished_at + 3600
    usage = {"prompt_tokens": 3, "completion_tokens": 3, "cached_tokens": 2}
    assert list(bench.store.events(job_id))[-1] == End(4, "completed", "length", "!", usage, None)


@pytest.mark.parametrize("seed", [2**64 - 1, -(2**63), 2**53 + 1])
def test_a_spec_comes_back_exactly(bench, seed):
    spec = JobSpec([0], 5, seed=seed, stop=[], logit_bias={3: -1.5}, temperature=1e-7)
    bench.submit(spec=spec)
    assert JobSpec.loads(bench.claim().spec) == spec


def test_jobs_are_claimed_by_priority_and_then_in_order_of_submit(bench):
    ids = [bench.submit(priority=each) for each in ("low", "normal", "high", "normal", "high")]
    expected = [ids[2], ids[4], ids[1], ids[3], ids[0]]
    assert [bench.store.get(each).queue_position for each in expected] == [1, 2, 3, 4, 5]
    assert [bench.claim().job_id for _ in ids] == expected
    assert bench.claim() is None


def test_one_claim_fills_many_slots_each_with_a_lease_of_its_own(bench):
    ids = [bench.submit() for _ in range(5)]
    claims = bench.claim_all(slots=3).claims
    assert [each.job_id for each in claims] == ids[:3]
    assert len({each.lease for each in claims}) == 3


def test_a_submit_sent_twice_stores_one_job(bench):
    job = bench.new_job()
    answers = [bench.store.submit(bench.model.queue, [job], Admission()) for _ in range(2)]
    assert answers == [([job.id], False), ([job.id], True)]
    assert bench.claim().job_id == job.id
    assert bench.claim() is None


def test_an_append_skips_what_is_logged_and_refuses_a_gap(bench):
    job_id, claim = bench.submit(), bench.claim()
    assert bench.append(claim, 0, [1, 2]) == 2
    assert bench.append(claim, 0, [1, 2]) == 2
    assert bench.append(claim, 1, [2, 3]) == 2
    assert bench.append(claim, 2, [3]) == 3
    assert bench.append(claim, 5, [6], finish_reason="stop") == 3
    assert bench.token_ids(job_id) == [1, 2, 3]
    assert bench.store.get(job_id).text == "<1><2><3>"
    assert bench.store.get(job_id).status == "running"


def test_one_append_answers_for_each_job_of_the_batch(bench):
    ids = [bench.submit() for _ in range(3)]
    claims = [bench.claim() for _ in ids]
    bench.store.cancel(ids[0])
    afters = zip(claims, (0, 0, 4), strict=True)
    appends = [
        Append(each.job_id, each.lease, after, *stored_tokens([5])) for each, after in afters
    ]
    assert bench.worker().append(appends).lengths == [None, 1, 0]
    assert [bench.token_ids(each) for each in ids] == [[], [5], []]


def test_every_event_is_published_on_the_job_s_channel(bench):
    job_id, claim = bench.submit(), bench.claim()
    with bench.redis.commands() as client, client.pubsub() as listener:
        listener.subscribe(key("events", job_id))
        assert listener.get_message(timeout=5)["type"] == "subscribe"
        bench.append(claim, 0, [4, 5], finish_reason="stop")
        heard = [listener.get_message(timeout=5)["data"] for _ in range(2)]
    assert [each[:4] for each in heard] == ["2 [[", '3 {"']


def test_cancel_keeps_the_text_with_what_was_held_back(bench):
    job_id, claim = bench.submit(), bench.claim()
    bench.append(claim, 0, [1], held='"\\\n')
    bench.store.cancel(job_id)
    cancelled = bench.store.get(job_id)
    assert (cancelled.status, cancelled.text) == ("cancelled", '<1>"\\\n')
    assert bench.append(claim, 1, [2]) is None
    bench.redis.advance(5)
    bench.store.cancel(job_id)
    assert bench.store.get(job_id) == cancelled


def test_a_job_cancelled_in_the_queue_never_starts(bench):
    bench.store.cancel(bench.submit())
    assert bench.claim() is None


def test_delete_leaves_no_key_of_a_job(bench):
    before = bench.key_names()
    job_id = bench.submit(Admission(idempotency="k", fingerprint="f"), timeout=60)
    claim = bench.claim()
    bench.append(claim, 0, [1])
    assert bench.store.delete(job_id)
    assert bench.append(claim, 1, [2]) is None
    assert bench.key_names() - before == {key("leaseholders"), key("indexed", bench.model.queue)}
    assert not bench.store.delete(job_id)


def test_the_queue_s_limit_counts_waiting_jobs_and_takes_all_of_a_request_or_none(bench):
    limit = Admission(max_queued=3)
    bench.submit(limit), bench.submit(limit)
    with pytest.raises(QueueFullError):
        bench.store.submit(bench.model.queue, [bench.new_job(), bench.new_job()], limit)
    bench.submit(limit)
    with pytest.raises(QueueFullError):
        bench.submit(limit)
    bench.claim()
    assert bench.store.get(bench.submit(limit)).queue_position == 3


def test_an_owner_s_limit_counts_their_unfinished_jobs(bench):
    ann = Admission(owner="ann", max_open=1)
    job_id = bench.submit(ann)
    bench.claim()
    with pytest.raises(OwnerFullError):
        bench.submit(ann)
    bench.submit(replace(ann, owner="bob"))
    bench.store.cancel(job_id)
    assert list(bench.store.newest(JobFilter("ann"))) == [job_id]
    assert bench.submit(ann)


def test_an_idempotency_key_names_its_job_even_when_the_queue_is_full(bench):
    admission = Admission(max_queued=1, idempotency="key", fingerprint="body")
    assert bench.submit(admission) == bench.submit(admission)
    with pytest.raises(KeyReusedError):
        bench.submit(replace(admission, fingerprint="other"))


def test_a_job_needs_its_model(bench):
    with pytest.raises(ModelGoneError):
        bench.store.submit("gone", [bench.new_job()], Admission())


def test_a_long_log_is_read_in_pages(bench):
    job_id, claim = bench.submit(), bench.claim()
    tokens = list(range(EVENTS_PER_PAGE + 3))
    bench.append(claim, 0, tokens)
    assert len(bench.store.read(job_id).events) == EVENTS_PER_PAGE
    assert [each.id for each in bench.store.read(job_id, 10, 2).events] == [10, 11]
    assert bench.token_ids(job_id) == tokens


def test_jobs_are_listed_newest_first_across_statuses_and_pages(bench):
    jobs = [bench.new_job(metadata={"odd": n % 2}) for n in range(JOBS_PER_SCAN + 20)]
    ids = sorted(bench.store.submit(bench.model.queue, jobs, Admission()).ids, reverse=True)
    for job_id in ids[5:10]:
        bench.store.cancel(job_id)
    assert list(bench.store.newest()) == ids
    assert list(bench.store.newest(JobFilter(statuses=["cancelled"]))) == ids[5:10]
    bench.store.delete(ids[3])
    assert list(bench.store.newest(before=ids[3])) == ids[4:]
    odd = {job.id for job in jobs if job.metadata["odd"]} - {ids[3]}
    assert set(bench.store.newest(JobFilter(metadata={"odd": "1"}))) == odd
