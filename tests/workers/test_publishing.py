import pytest

from tests.tiny_embedders import save_tiny_embedder
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect

pytestmark = [pytest.mark.real_worker, pytest.mark.slow]


def publish(deployment, model, *options):
    publisher = deployment.real_worker(model, "--publish", *options)
    assert publisher.popen.wait(120) == 0
    return publisher.output


def test_a_job_that_came_before_any_worker_runs_on_the_first_whose_offer_then_stands(
    deployment, tiny_model
):
    options = ("--quantize", "int8")
    registry = Registry(connect(deployment.redis().url))
    http = deployment.client(deployment.api())
    publish(deployment, tiny_model, *options)
    job_id = http.submit("Once", max_tokens=3)
    assert http.job(job_id)["waiting_reason"]["code"] == "no_worker"
    assert registry.catalog().find(None).context_length > 64
    worker = deployment.real_worker(tiny_model, *options, "--context", "64")
    assert http.result(job_id)["status"] == "completed"
    worker.terminate()
    publish(deployment, tiny_model, *options)
    assert registry.catalog().find(None).context_length == 64


def test_an_embedding_model_is_published_as_its_worker_will_have_it(deployment, tmp_path):
    registry, model = Registry(connect(deployment.redis().url)), save_tiny_embedder(tmp_path)
    publish(deployment, model)
    ahead = registry.catalog().find_for("embed", None)
    assert deployment.real_worker(model).id
    served = registry.catalog().find_for("embed", None)
    assert (ahead.queue, ahead.edition, ahead.offers) == (
        served.queue,
        served.edition,
        served.offers,
    )


def test_a_model_that_only_its_engine_can_describe_is_left_to_its_first_worker(deployment):
    registry = Registry(connect(deployment.redis().url))
    assert "once a worker has loaded it" in publish(deployment, "org/model:Q4_K_M")
    assert registry.catalog().names == []
