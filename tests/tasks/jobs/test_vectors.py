import struct

import pytest

from tests.store_bench import Bench, model_of
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.jobs.vectors import NewVectors
from tokenspool.tasks.models.catalog import ModelLoadingError, WrongTaskError
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.start import connect

EMBEDDER = model_of("embedder", task="embed", dimensions=2)
# No text encoding could hold these.
VECTORS = [struct.pack("<2f", -1.5 * number, 0) for number in range(6)]


@pytest.fixture
def embedder(bench):
    return Bench(bench.redis, EMBEDDER, Offer(4, abilities=()))


def start(embedder):
    embedder.submit(spec=JobSpec.of_inputs([[1, 2, 3, 4]] * len(VECTORS)))
    return embedder.claim()


def add(embedder, claim, first, last, reason=None):
    write = NewVectors(claim.job_id, claim.lease, first, VECTORS[first:last], reason)
    return embedder.store.vectors.add([write]) == ["stored"]


def test_a_job_needs_a_context_for_its_longest_input(embedder):
    embedder.submit(spec=JobSpec.of_inputs([[1] * 5, [1]]))
    assert embedder.claim() is None
    assert JobSpec.loads(start(embedder).spec).inputs == [[1, 2, 3, 4]] * 6


def test_vectors_that_are_sent_twice_are_stored_once(embedder):
    claim, vectors = start(embedder), embedder.store.vectors
    assert add(embedder, claim, 0, 2)
    assert add(embedder, claim, 0, 3)
    assert vectors.count(claim.job_id) == 3
    assert not add(embedder, claim, 3, 6, "stop")
    assert vectors.read(claim.job_id, [5, 0, 2]) == [VECTORS[5], VECTORS[0], VECTORS[2]]
    job = embedder.store.get(claim.job_id)
    assert (job.status, job.prompt_tokens, job.completion_tokens) == ("completed", 24, 0)
    embedder.store.delete(claim.job_id)
    assert vectors.read(claim.job_id, [0]) is None


def test_a_gap_sends_the_job_back_and_the_old_lease_writes_no_more(embedder):
    claim = start(embedder)
    assert not add(embedder, claim, 2, 6, "stop")
    assert embedder.claim().job_id == claim.job_id
    assert not add(embedder, claim, 0, 2)
    assert embedder.store.vectors.count(claim.job_id) == 0


def test_a_job_outlives_any_number_of_crashes_while_it_gains_vectors(embedder):
    claim = start(embedder)
    for number in range(5):
        assert add(embedder, claim, number, number + 1)
        embedder.worker().release([claim.lease], "worker_failed")
        claim = embedder.claim()
    assert claim.attempt == 6


def test_a_full_redis_takes_the_rest_of_a_job_s_vectors_but_not_its_first(deployment):
    server = deployment.redis("--appendonly", "no")
    embedder = Bench(connect(server.url), EMBEDDER, Offer(4, abilities=()))
    begun, fresh = start(embedder), start(embedder)
    assert add(embedder, begun, 0, 1)
    server.client.config_set("maxmemory", 1)
    assert add(embedder, begun, 1, 2)
    write = NewVectors(fresh.job_id, fresh.lease, 0, VECTORS)
    assert embedder.store.vectors.add([write]) == ["no_room"]
    server.client.config_set("maxmemory", 0)
    assert add(embedder, fresh, 0, 1)


def test_a_default_of_the_other_task_is_passed_over(bench, embedder):
    for chosen in ("model", "embedder"):
        bench.registry.choose_default(chosen)
        catalog = bench.registry.catalog()
        found = [catalog.find_for(task, None).name for task in ("generate", "embed")]
        assert found == ["model", "embedder"]


def test_a_request_for_a_task_that_no_model_does_waits_only_while_one_loads(bench):
    with pytest.raises(WrongTaskError, match="No model here does"):
        bench.registry.catalog().find_for("embed", None)
    for name in ("first", "second"):
        bench.registry.mark_loading(name, 60)
        with pytest.raises(ModelLoadingError):
            bench.registry.catalog().find_for("embed", None)


def test_an_embedding_job_gives_another_key_its_turn(embedder):
    claim = start(embedder)
    assert add(embedder, claim, 0, 1)
    other = embedder.submit(Admission("bob"), spec=JobSpec.of_inputs([[1]]))
    embedder.redis.advance(1)
    assert embedder.preempt() == ([claim.lease], [other])
