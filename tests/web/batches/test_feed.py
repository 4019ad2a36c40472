"""One batch's feed, a step at a time, on a real Redis and worker."""

from collections import Counter

from benchmarks.rig import wait_for
from tests.batching import lines_of
from tests.scripted_worker import scripted_model
from tokenspool.tasks.batches.files import Files, Upload
from tokenspool.tasks.batches.lease import BatchLease
from tokenspool.tasks.batches.store import Batches, NewBatch
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Supervision
from tokenspool.web.batches import feed
from tokenspool.web.http.services import Services


def feed_of(services, models):
    redis, batches = services.redis, Batches(services.redis)
    upload = Upload(redis, "")
    upload.write(lines_of({"model": m, "prompt": "x", "max_tokens": 1} for m in models).encode())
    upload.finish("in.jsonl", "batch", 600)
    batch_id = batches.create(NewBatch(upload.id, "/v1/jobs", "1h", 3600, 600, {}, {}), Admission())
    (lease := BatchLease.adopt(redis)).start(Counter(models))
    fed = feed.Feed(services, batches.get(batch_id), Files(redis).get(upload.id), lease)
    return fed, batch_id, lease


def test_a_line_for_a_model_that_cannot_load_does_not_hold_up_the_others(deployment):
    services = Services(ApiSettings(deployment.redis().url, lease=120))
    services.registry.publish(scripted_model("good"), Offer(8192))
    Supervision(services.redis).report({"bad": Status("failed", "no room")})
    fed, _, lease = feed_of(services, ["bad", "good"])
    fed.step(100)
    assert [entry.line for entry in lease.flight() if entry.jobs] == [2]


def test_no_line_is_lost_when_one_in_the_middle_of_a_group_must_wait_for_its_model(
    deployment, monkeypatch
):
    monkeypatch.setattr(feed, "SURVEY_EVERY", 3600)
    services = Services(ApiSettings(deployment.redis().url, lease=120))
    batches = Batches(services.redis)
    assert deployment.scripted_worker().id
    services.registry.mark_loading("second", 120)
    # Groups double, so the fourth has the lines from 8 on.
    models = ["scripted"] * 9 + ["second"] + ["scripted"] * 2
    fed, batch_id, lease = feed_of(services, models)
    fed.step(100)
    assert batches.get(batch_id).line == 7

    services.registry.publish(scripted_model("second"), Offer(8192))
    fed.step(100)
    assert sorted(entry.line for entry in lease.flight()) == list(range(1, 13))

    deployment.scripted_worker("--name", "second")
    wait_for(lambda: len(list(services.store.newest(JobFilter(statuses=["completed"])))) == 12)
