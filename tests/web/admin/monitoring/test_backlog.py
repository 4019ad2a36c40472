"""What an autoscaler sees, with a key of its own, while a model has no worker."""

from benchmarks.rig import wait_for
from tests import batching
from tests.scripted_worker import scripted_model
from tests.web.admin.monitoring.test_routes import Scrape
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect


def test_a_batch_shows_whole_before_any_worker_has_run_to_a_key_that_can_do_nothing_else(
    deployment,
):
    registry = Registry(connect(deployment.redis().url))
    keys = ("--api-key", "admin", "--metrics-key", "scaler")
    api = deployment.api(*keys, "--expect-model", "scripted,org/idle")
    http, scaler = (deployment.client(api, headers={"X-Api-Key": key}) for key in keys[1::2])
    registry.publish(scripted_model("org/idle"), Offer(8192))

    def backlog(model="scripted"):
        return scaler.get("/v1/status", params={"model": model}).json()["backlog"]

    assert (backlog(), backlog("idle")) == (1, 0)
    rows = [{"model": "scripted", "prompt": "x", "max_tokens": 1}] * 5000
    batch_id = batching.create(http, batching.lines_of(rows))
    wait_for(lambda: backlog() == 5000)
    registry.publish(scripted_model(), Offer(8192))
    wait_for(lambda: len(batching.open_jobs(http)) == 16)
    http.submit("a", model="idle")
    assert (backlog(), backlog("scripted,idle"), backlog("")) == (5000, 5001, 5001)
    assert Scrape(scaler)("backlog", model="scripted") == 5000

    batching.steer(http, batch_id, "pause")
    wait_for(lambda: backlog() == 0)
    batching.steer(http, batch_id, "resume")
    wait_for(lambda: backlog() == 5000)

    assert scaler.get("/v1/status?model=unknown").status_code == 404
    for path in ("/v1/jobs", "/v1/batches", "/v1/models"):
        assert scaler.get(path).status_code == 401
    assert scaler.post("/v1/jobs", json={"prompt": "a"}).status_code == 401
    assert scaler.get("/metrics", headers={"X-Api-Key": "\xe9".encode()}).status_code == 401
