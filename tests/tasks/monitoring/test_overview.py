import re

import pytest

from tests.store_bench import Bench, model_of
from tests.tasks.batches.test_store import created, started
from tokenspool.tasks.batches.lease import BatchLease, Entry
from tokenspool.tasks.batches.store import Batches
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.catalog import AmbiguousModelError, ModelLoadingError
from tokenspool.tasks.monitoring.overview import Queue, read_overview


def test_a_models_queues_are_those_of_all_its_revisions(bench):
    bench.submit(priority="low")
    bench.redis.advance(3)
    successor = Bench(bench.redis, model_of(weights="2"))
    successor.submit(priority="low")
    successor.submit(priority="high")
    bench.redis.advance(2)
    assert read_overview(bench.redis).queues == {
        ("model", "high"): Queue(1, 2),
        ("model", "normal"): Queue(0, 0),
        ("model", "low"): Queue(2, 5),
    }


def test_a_dead_api_process_leaves_its_refusals_and_takes_its_streams(bench):
    # A report may come twice, or late.
    for total in (2, 2, 5, 2):
        bench.redis.run("monitoring/api_heartbeat", "dead", 7, "429 queue_full", total)
    assert read_overview(bench.redis).readers == [7]
    bench.redis.advance(6)
    bench.redis.run("monitoring/api_heartbeat", "live", 1, "429 queue_full", 1)
    seen = read_overview(bench.redis)
    assert (seen.readers, seen.count("refusals", "429 queue_full")) == ([1], 6)


def backlog(bench):
    return dict(read_overview(bench.redis).backlog)


def test_the_backlog_has_the_jobs_that_wait_or_run_and_keeps_those_of_a_dead_worker(bench):
    first, *_ = (bench.submit() for _ in range(3))
    bench.claim()
    assert backlog(bench) == {"model": 3}
    bench.redis.advance(60)
    assert backlog(bench) == {"model": 3}
    bench.store.cancel(first)
    assert backlog(bench) == {"model": 2}


def test_a_batchs_lines_count_for_the_models_that_they_mean_while_it_goes_on(bench):
    Bench(bench.redis, model_of("org/vectors", task="embed", dimensions=4))
    Bench(bench.redis, model_of("org/other"))
    idle, batches = {"model": 0, "org/other": 0, "org/vectors": 0}, Batches(bench.redis)
    batch_id = created(bench.redis)
    assert backlog(bench) == idle
    lease = BatchLease.adopt(bench.redis)
    lease.start({"other": 5, "org/other": 2, "": 30, "unknown": 9}, "embed")
    for _ in range(2):
        lease.record([Entry(1, 0, 1, "a", model="other"), Entry(2, 1, 2, "b")])
    busy = idle | {"org/other": 6, "org/vectors": 29}
    lease.note_wait({"code": "budget_exceeded"})
    assert backlog(bench) == idle
    lease.note_wait(None)
    for verb, expected in (("resume", busy), ("pause", idle), ("resume", busy), ("cancel", idle)):
        batches.control(batch_id, verb)
        assert backlog(bench) == expected
    batches.delete(batch_id)
    assert not any("unread" in name for name in bench.key_names())


def test_an_expected_model_that_takes_no_jobs_yet_asks_for_a_worker_and_is_not_unknown(bench):
    bench.registry.expect(["new"])
    assert backlog(bench) == {"model": 0, "new": 1}
    with pytest.raises(ModelLoadingError):
        bench.registry.catalog().find("new")
    Bench(bench.redis, model_of("new"))
    assert backlog(bench) == {"model": 0, "new": 0}


def test_an_expected_model_outlasts_a_month_without_workers_and_any_other_does_not(bench):
    Bench(bench.redis, model_of("other"))
    bench.redis.advance(30 * 86400)
    bench.registry.expect(["model"])
    bench.wait(4)
    assert backlog(bench) == {"model": 0}
    assert bench.registry.catalog().find(None).context_length == bench.offer.context_length
    bench.redis.advance(601)
    bench.wait(4)
    assert backlog(bench) == {}


def test_the_default_does_not_follow_whichever_expected_model_has_workers_just_now(bench):
    Bench(bench.redis, model_of("other")).beat()
    bench.registry.expect(["model", "other"])
    with pytest.raises(AmbiguousModelError):
        bench.registry.catalog().find(None)


def test_an_overview_takes_no_more_commands_for_more_jobs(real_bench):
    def commands_with(count):
        real_bench.store.submit(
            real_bench.model.queue, [real_bench.new_job() for _ in range(count)], Admission()
        )
        before = real_bench.redis.call("INFO", "stats")
        read_overview(real_bench.redis)
        after = real_bench.redis.call("INFO", "stats")
        counts = [re.search(r"commands_processed\D+(\d+)", str(each)) for each in (before, after)]
        return int(counts[1][1]) - int(counts[0][1])

    started(real_bench.redis, 50_000)
    assert 10 < commands_with(1) == commands_with(500) < 100
    assert backlog(real_bench) == {"model": 50_501}
