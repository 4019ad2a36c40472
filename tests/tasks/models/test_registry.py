"""The store's contract for models, on fakeredis and on a real server."""

from dataclasses import replace

import pytest

from tests.store_bench import MODEL, OFFER, Bench, model_of
from tokenspool.tasks.errors import ModelGoneError, QueueFullError
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.catalog import (
    AmbiguousModelError,
    ModelLoadingError,
    UnknownModelError,
)
from tokenspool.tasks.models.model import Name, Offer
from tokenspool.tasks.models.registry import ModelInUseError

WEEK = 7 * 86400


def found(bench, name=None):
    return bench.registry.catalog().find(name)


def keys_of(bench, model=MODEL):
    return [name for name in bench.key_names() if model.queue in name]


def test_new_jobs_take_the_newest_identity_that_has_a_worker(bench):
    bench.beat("old")
    newer = Bench(bench.redis, model_of(weights="2"))
    assert found(bench).queue == MODEL.queue
    newer.beat("new")
    bench.registry.publish(MODEL, OFFER)  # as a second worker of the old revision would
    assert found(bench).queue == newer.model.queue
    bench.wait(6, beating=[("old", 1, [])])
    assert found(bench).queue == MODEL.queue
    bench.wait(6)
    assert found(bench).queue == MODEL.queue
    assert bench.registry.model(MODEL.queue) == MODEL


def test_a_replaced_identity_s_jobs_fail_after_ten_minutes_and_never_move(bench):
    job_id = bench.submit(retention=10)
    newer = Bench(bench.redis, model_of(weights="2"))
    assert newer.claim() is None
    bench.redis.advance(590)
    newer.wait(8, beating=[("new", 1, [])])
    assert bench.store.get(job_id).status == "queued"
    newer.wait(4, beating=[("new", 1, [])])
    assert bench.store.get(job_id).error["code"] == "model_changed"
    assert keys_of(bench) == []


def test_a_new_template_serves_new_requests_and_strands_no_job(bench):
    job_id, before = bench.submit(), found(bench).edition
    edited = Bench(bench.redis, replace(MODEL, name=Name("model", "{{ messages }}")))
    assert found(bench).edition != before
    assert bench.registry.model(MODEL.queue) == edited.model
    assert edited.claim().job_id == job_id


def test_the_default_is_the_chosen_else_the_only_live_else_the_last_served(bench):
    other = Bench(bench.redis, model_of("other"))
    bench.beat("a")
    assert found(bench).name == "model"
    other.wait(2, beating=[("b", 1, [])])
    with pytest.raises(AmbiguousModelError):
        found(bench)
    bench.wait(10)
    assert found(bench).name == "other"
    bench.registry.choose_default("model")
    other.beat("b")
    catalog = bench.registry.catalog()
    assert (catalog.default, [m.name for m in catalog.ranked()]) == ("model", ["other", "model"])
    bench.registry.choose_default(None)
    assert found(bench).name == "other"


def test_a_model_that_is_loading_is_waited_for_and_the_one_before_it_gets_no_job(bench):
    bench.registry.mark_loading("org/new", 3)
    for name in (None, "new", "org/new"):
        with pytest.raises(ModelLoadingError, match="org/new"):
            found(bench, name)
    assert found(bench, "model").name == "model"
    bench.wait(4)
    assert found(bench).name == "model"
    with pytest.raises(UnknownModelError):
        found(bench, "new")


def test_a_known_model_takes_jobs_while_it_loads_again(bench):
    Bench(bench.redis, model_of("other")).wait(1, beating=[("b", 1, [])])
    bench.wait(6)
    bench.registry.mark_loading("model", 60)
    assert found(bench).name == "model"
    bench.registry.publish(MODEL, OFFER)
    assert not bench.registry.catalog().loading


def test_one_model_s_full_queue_does_not_refuse_another_s_jobs(bench):
    other, limit = Bench(bench.redis, model_of("other")), Admission(max_queued=1)
    bench.submit(limit)
    with pytest.raises(QueueFullError):
        bench.submit(limit)
    assert bench.store.get(other.submit(limit)).queue_position == 1


def test_a_departed_worker_s_context_stands_until_another_starts_in_its_place(bench):
    small = Bench(bench.redis, offer=Offer(100))
    bench.beat("large")
    bench.worker("large").leave()
    small.wait(6, beating=[("small", 1, [])])
    assert found(bench).context_length == 1000
    Bench(bench.redis, offer=Offer(500))
    assert found(bench).context_length == 500


def test_a_departed_worker_s_context_goes_after_ten_minutes_of_the_others(bench):
    small = Bench(bench.redis, offer=Offer(100))
    bench.beat("large")
    bench.redis.advance(3600)
    bench.wait(1)
    assert found(bench).context_length == 1000
    small.wait(1, beating=[("small", 1, [])])
    assert found(bench).context_length == 100


def test_removing_a_model_fails_what_waits_keeps_what_ended_and_leaves_no_key(bench):
    other = Bench(bench.redis, model_of("other"))
    finished, spared = bench.submit(), other.submit()
    bench.append(bench.claim(), 0, [1], finish_reason="stop")
    waiting = [bench.submit(), Bench(bench.redis, model_of(weights="2")).submit()]
    bench.registry.choose_default("model")

    assert bench.registry.remove("model").failed_jobs == 2
    assert [bench.store.get(each).error["code"] for each in waiting] == ["model_removed"] * 2
    assert (bench.store.get(finished).text, bench.store.get(spared).status) == ("<1>", "queued")
    catalog = bench.registry.catalog()
    assert (list(catalog.models), catalog.chosen) == (["other"], None)
    with pytest.raises(ModelGoneError):
        bench.submit()
    bench.wait(1)
    assert keys_of(bench) == []


def test_a_long_queue_is_failed_whole(real_bench):
    jobs = [real_bench.new_job() for _ in range(700)]
    real_bench.store.submit(MODEL.queue, jobs, Admission())
    assert real_bench.registry.remove("model").failed_jobs == 700
    assert not list(real_bench.store.newest(JobFilter(statuses=["queued"])))


def test_a_model_with_a_worker_is_not_removed_and_its_lost_worker_s_job_still_ends(bench):
    job_id, claim = bench.submit(), bench.claim()
    bench.beat("w1", 1, [claim.lease])
    with pytest.raises(ModelInUseError):
        bench.registry.remove("model")
    bench.redis.advance(60)
    assert bench.registry.remove("model").failed_jobs == 0
    bench.wait(10)
    assert bench.store.get(job_id).error["code"] == "model_removed"
    assert keys_of(bench) == []
    assert not bench.beat().has_model


def test_a_model_goes_after_a_week_without_a_worker_or_a_job(bench):
    job_id = bench.submit()
    bench.redis.advance(2 * WEEK)
    bench.wait(1)
    bench.store.cancel(job_id)
    bench.redis.advance(WEEK - 10)
    bench.wait(8)
    assert found(bench).name == "model"
    bench.wait(4)
    assert (bench.registry.catalog().models, keys_of(bench)) == ({}, [])


def test_a_job_that_ran_when_everything_stopped_outlasts_that_week(bench):
    job_id, claim = bench.submit(), bench.claim()
    bench.beat("w1", 1, [claim.lease])
    bench.redis.advance(2 * WEEK)
    bench.wait(12)
    assert bench.claim("w2").job_id == job_id


def test_an_offer_stands_for_as_long_as_a_worker_of_its_model_is_loading(bench):
    bench.redis.advance(3600)
    bench.redis.run("models/loading", "another-process", "model", 60_000)
    Bench(bench.redis, offer=Offer(100)).wait(2, beating=[("small", 1, [])])
    assert found(bench).context_length == 1000


def test_a_config_without_a_default_undoes_a_config_s_choice_and_not_an_admin_s(bench):
    bench.registry.configure_default("not loaded yet")
    assert bench.registry.catalog().chosen == "not loaded yet"
    bench.registry.configure_default(None)
    assert bench.registry.catalog().chosen is None
    bench.registry.choose_default("model")
    bench.registry.configure_default(None)
    assert bench.registry.catalog().chosen == "model"


def test_a_job_whose_lease_outlasts_its_model_ends(bench):
    job_id = bench.submit()
    bench.wait(1)
    bench.claim()
    bench.registry.remove("model")
    bench.wait(8)
    assert bench.store.get(job_id).error["code"] == "model_removed"
    assert keys_of(bench) == []
