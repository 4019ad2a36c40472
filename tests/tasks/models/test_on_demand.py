"""What supervisors and API processes tell each other through the store."""

import math

import pytest

from tests.store_bench import Bench, model_of
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.catalog import ModelFailedError, ModelLoadingError
from tokenspool.tasks.models.on_demand import NotOnDemandError, OnDemand
from tokenspool.tasks.models.options import ModelOptionError
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Supervision


def supervisor(bench, name="one", **statuses):
    own = Supervision(bench.redis)
    own._id = name
    own.report(statuses)
    return own


def demand(own, name="model"):
    return own.look([name]).demands[name]


def test_an_added_model_is_loading_until_its_supervisor_says_otherwise(bench):
    models = OnDemand(bench.redis)
    with pytest.raises(NotOnDemandError, match="tokenspool up"):
        models.add({"model": "org/new"})
    own = supervisor(bench)
    assert models.add({"model": "org/new", "context": 100}) == "org/new"
    with pytest.raises(ModelLoadingError):
        bench.registry.catalog().find("new")

    own.report({"org/new": Status("failed", "no room", order=demand(own, "org/new").order)})
    with pytest.raises(ModelFailedError, match="no room"):
        bench.registry.catalog().find("new")
    assert models.status(models.load("new")).state == "failed"
    models.add({"model": "org/new"})
    assert models.status("new").state == "loading"
    assert own.look([]).added == {"org/new": '{"context": 100, "model": "org/new"}'}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine_args": "--trust-remote-code"}, "for the server's operator.*TOKENSPOOL_URL"),
        ({"engine": "vllm", "engine-url": "unix:///nowhere"}, "for the server's operator"),
        ({"revision": "../x"}, "not a branch"),
        ({"name": "a\nb"}, "printable"),
        ({"name": "--trust-remote-code"}, "must not begin with -"),
        ({"contex": 5}, "did you mean context"),
        ({"name": "model"}, "on the server's command line"),
    ],
)
def test_what_a_caller_may_not_add_is_refused_at_once(bench, options, cause):
    supervisor(bench, model=Status("loaded", is_configured=True))
    with pytest.raises(ModelOptionError, match=cause):
        OnDemand(bench.redis).add({"model": "org/new"} | options)


def test_a_job_waits_for_the_load_unless_the_model_could_never_run_it(bench):
    own = supervisor(bench, model=Status("unloaded"))
    too_long = bench.submit(spec=JobSpec([1], 5000))
    assert bench.store.get(too_long).waiting_reason["code"] == "context_too_short"
    assert not demand(own).waiting
    assert bench.store.get(bench.submit()).waiting_reason["code"] == "model_loading"
    assert demand(own).waiting


def test_a_failed_load_fails_its_own_jobs_once_no_supervisor_is_left_to_try(bench):
    job_id, others = bench.submit(), Bench(bench.redis, model_of("other")).submit()
    own = supervisor(bench, model=Status("failed"))
    second = supervisor(bench, "two", model=Status("unloaded"))
    own.fail_jobs(["model"], 'a "bad" file')
    assert bench.store.get(job_id).status == "queued"
    second.leave()
    own.fail_jobs(["model"], 'a "bad" file')
    assert bench.store.get(job_id).error["message"] == 'model cannot be loaded: a "bad" file'
    assert bench.store.get(others).status == "queued"


def test_a_request_sets_the_keep_alive(bench):
    own, models = supervisor(bench, model=Status("loaded")), OnDemand(bench.redis)
    for seconds, kept in [(math.nan, None), (1.5, 1.5), (-1, math.inf)]:
        models.keep_alive("model", seconds)
        assert demand(own).keep_alive == kept


def test_a_swap_lasts_until_the_jobs_that_were_taken_over_go_on(bench):
    own = supervisor(bench)
    bench.submit()
    first = bench.claim()
    assert not own.is_catching_up(["w1"])
    bench.append(first, 0, [1])
    bench.redis.run("jobs/release", bench.model.queue, "w1", "released", first.lease)
    second = bench.claim()
    assert own.is_catching_up(["w1"])
    bench.append(second, 1, [2])
    assert not own.is_catching_up(["w1"])


def test_a_model_on_the_list_stays_however_long_it_is_unused(bench):
    Bench(bench.redis, model_of("unlisted"))
    OnDemand(bench.redis).add({"model": "model"}, by_operator=True)
    bench.redis.advance(8 * 86400)
    bench.wait(4)
    assert list(bench.registry.catalog().models) == ["model"]


def test_the_model_of_the_command_line_is_the_default_even_if_it_was_once_added(bench):
    Bench(bench.redis, model_of("other"))
    for name in ("model", "other"):
        OnDemand(bench.redis).add({"model": name}, by_operator=True)
    supervisor(bench, model=Status("unloaded", is_configured=True), other=Status("unloaded"))
    assert bench.registry.catalog().find(None).name == "model"
