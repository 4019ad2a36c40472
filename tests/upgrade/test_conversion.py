"""How a store is converted beside other processes, and what only the second release could store."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.releases import RELEASES
from benchmarks.rig import wait_for
from tests import batching
from tests.scripted_embedder import numbers_for
from tests.scripted_worker import undisturbed
from tests.upgrade.installations import ADMIN_KEY, API_OPTIONS, client_with
from tests.upgrade.releases import until_serving
from tokenspool.errors import StartError
from tokenspool.tasks.redis.client import key
from tokenspool.tasks.start import connect


def serving(mixed, version, *worker_options):
    processes = mixed.api_of(version, *API_OPTIONS), mixed.worker_of(version, *worker_options)
    until_serving(*processes)
    return client_with(mixed, processes[0], ADMIN_KEY).until_ready(), *processes


def test_beside_a_live_worker_of_a_release_nothing_changes_and_it_is_named(mixed, old):
    server = mixed.redis()
    http, _, worker = serving(mixed, old)
    http.until_tokens(job_id := http.submit("[hold:1]"), 1)
    before = set(server.client.keys()), server.client.hget(key("store"), "format")
    with pytest.raises(StartError, match=f"stop .*the worker {worker.id}, and start this again"):
        connect(server.url)
    assert set(server.client.keys()) >= before[0]
    assert server.client.hget(key("store"), "format") == before[1]
    assert (http.job(job_id)["attempts"], server.client.function_list()) == (1, [])
    assert http.run("next", max_tokens=2)["text"] == undisturbed("next", 2)


@pytest.mark.slow
def test_a_release_that_was_frozen_meanwhile_writes_no_job_and_none_starts_again(mixed, old, new):
    server = mixed.redis()
    stale, *frozen = serving(mixed, old)
    stale.until_tokens(job_id := stale.submit("[pace:0.02]", max_tokens=150), 3)
    for process in frozen:
        process.signal_all(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        for redis in pool.map(connect, [server.url] * 3):
            redis.pool.disconnect()
    for process in frozen:
        process.signal_all(signal.SIGCONT)
    with pytest.raises((AssertionError, httpx.HTTPError)):
        stale.submit("refused")
    http, _, _ = serving(mixed, new)
    assert http.result(job_id)["text"] == undisturbed("[pace:0.02]", 150)
    assert [job["id"] for job in http.get("/v1/jobs").json()["data"]] == [job_id]
    for process in frozen:  # Their logs are full of errors.
        process.kill(), mixed.processes.remove(process)
    late = mixed.worker_of(old)
    assert late.popen.wait(60) == 1
    assert "store format 3" in late.output


@pytest.mark.parametrize("old", [*RELEASES][1:], indirect=True)
def test_vectors_are_kept_and_an_embedding_job_goes_on_from_its_next_input(mixed, old, new):
    def embed(*texts):
        body = {"input": texts, "background": True}
        return http.post("/v1/embeddings", json=body).raise_for_status().json()["id"]

    def answer(job_id, wait=60):
        return http.get(f"/v1/embeddings/{job_id}", params={"wait": wait}).json()

    mixed.redis()
    http, api, worker = serving(mixed, old, "--task", "embed", "--hold")
    finished, texts = answer(embed("one", "two")), ["one two three"] * 200 + ["stop"]
    begun = embed(*texts)
    done = wait_for(lambda: answer(begun, 0)["inputs"]["embedded"])
    worker.kill()
    queued = embed("three")
    api.kill()
    http, _, heir = serving(mixed, new, "--task", "embed")
    assert answer(finished["id"]) == finished
    for job_id, inputs in ((begun, texts), (queued, ["three"])):
        vectors = [each["embedding"] for each in answer(job_id)["data"]]
        assert [each[:-1] for each in vectors] == [pytest.approx(numbers_for(t)) for t in inputs]
    makers = [each["embedding"][-1] for each in answer(begun)["data"]]
    assert makers.count(worker.popen.pid) >= done
    assert heir.popen.pid in makers


@pytest.mark.slow
def test_a_batch_that_was_under_way_shows_in_the_backlog(mixed, old, new):
    mixed.redis()
    http, *processes = serving(mixed, old)
    lines = [{"prompt": "a", "max_tokens": 1}] * 3 + [{"prompt": "[hold:1]"}] * 200
    batching.until_completed(http, batching.create(http, batching.lines_of(lines)), 3)
    for process in processes:
        process.kill()
    http = serving(mixed, new)[0]
    wait_for(lambda: http.get("/v1/status").json()["backlog"] == 200)


@pytest.mark.slow
@pytest.mark.parametrize("old", [*RELEASES][1:], indirect=True)
def test_a_quota_a_table_and_a_prompt_s_logprobs_are_kept(mixed, old, new):
    where = ("--redis-url", (server := mixed.redis()).url)
    _, *processes = serving(mixed, old)
    secret = old.command("keys", "create", "ann", "--max-storage", "1MB", *where).split()[-1]
    ann = client_with(mixed, processes[0], secret)
    scoring = {"prompt": "one two", "max_tokens": 1, "echo": True, "logprobs": 1}
    asked = {"json": scoring, "headers": {"Idempotency-Key": "k"}}
    scored = ann.post("/v1/completions", **asked).raise_for_status().json()
    table = batching.upload(ann, '{"prompt": "hi"}', purpose="table").json()["id"]
    batch = ann.post("/v1/tables/batches", json={"file_id": table, "max_tokens": 2}).json()
    batching.ended(ann, batch["id"])
    results = ann.get(path := f"/v1/tables/batches/{batch['id']}/results").raise_for_status()
    batching.upload(ann, "x" * 600_000).raise_for_status()
    for process in processes:
        process.kill()

    assert server.client.exists(key("key_names"))
    ann = client_with(mixed, serving(mixed, new)[1], secret)
    assert not server.client.exists(key("key_names"))
    assert ann.post("/v1/completions", **asked).json()["choices"] == scored["choices"]
    assert ann.get("/v1/keys/current").json()["usage"]["jobs"] == 2
    assert ann.get(path).content == results.content
    assert batching.upload(ann, "x" * 600_000).json()["error"]["code"] == "storage_full"
    ann.delete(f"/v1/batches/{batch['id']}").raise_for_status()
    assert [file["bytes"] for file in ann.get("/v1/files").json()["data"]] == [600_000, 16]
