"""Adding, switching and removing models, with real processes."""

import json
from urllib.parse import quote

import openai
import pytest

from benchmarks.rig import wait_for
from tests import batching
from tests.deployment import SHORT_LEASE, take_tokens, text_of
from tests.scripted_worker import TOKENIZER, undisturbed
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect

ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture
def http(deployment):
    """An admin's client of an API that has no model yet."""
    deployment.redis()
    deployment.first_api = deployment.api("--api-key", "admin", *SHORT_LEASE, "--max-queued", "40")
    return deployment.client(deployment.first_api, headers=ADMIN)


def serve(deployment, http, *options):
    worker = deployment.scripted_worker(*options)
    wait_for(lambda: worker.id in [each["id"] for each in http.until_ready().workers()])
    return worker


def listed(http):
    models = http.get("/v1/models").json()["data"]
    return [(each["id"], each["workers"], each["default"]) for each in models]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_after_a_switch_the_new_model_comes_first_and_the_old_one_can_be_removed(deployment, http):
    old_name = "/models/a folder"
    old = serve(deployment, http, "--name", old_name)
    finished = http.run("kept", max_tokens=3)
    path = f"/v1/models/{quote(old_name, safe='')}"
    assert refusal(http.delete(path)) == (409, "model_in_use")
    old.terminate()
    waiting = [http.submit("late", max_tokens=1) for _ in range(40)]
    assert http.job(waiting[0])["waiting_reason"]["code"] == "no_worker"
    assert refusal(http.post("/v1/jobs", json={"prompt": "x"})) == (429, "queue_full")

    serve(deployment, http, "--name", "org/b", "--revision", "2")
    assert listed(http) == [("org/b", 1, True), (old_name, 0, False)]
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key="admin") as client:
        first = client.models.list().data[0].id
        answer = client.completions.create(model=first, prompt="hi", max_tokens=4)
        assert answer.choices[0].text == undisturbed("hi", 4, "2")
        with http.follow(waiting[-1]) as events:
            removed = client.models.delete(old_name)
            assert (removed.id, removed.deleted, removed.failed_jobs) == (old_name, True, 40)
            assert take_tokens(events, 1)[0]["error"]["code"] == "model_removed"
    assert listed(http) == [("org/b", 1, True)]
    assert http.job(finished["id"])["text"] == finished["text"]
    assert text_of(http.events(finished["id"])) == finished["text"]
    assert refusal(http.delete(path)) == (404, "model_not_found")

    secret, _ = Keys(connect(deployment.redis_url)).create("alice")
    user = deployment.client(deployment.first_api, headers={"Authorization": f"Bearer {secret}"})
    assert listed(user) == listed(http)
    changes = ("default_model", "models", "models/b/load", "models/b/unload")
    for response in (
        user.delete("/v1/models/b"),
        *(user.post(f"/v1/{c}", json={}) for c in changes),
    ):
        assert refusal(response) == (403, "admin_required")


def test_requests_and_batches_without_a_model_go_to_the_default(deployment, http):
    def batch(lines=2):
        return batching.create(http, batching.lines_of([{"prompt": "x", "max_tokens": 2}] * lines))

    def models_of(batch_id):
        ended = batching.ended(http, batch_id)
        assert ended["request_counts"]["failed"] == 0
        return {line["response"]["body"]["model"] for line in batching.results(http, ended)}

    a, b = (serve(deployment, http, "--name", name) for name in "ab")
    ambiguous = http.post("/v1/jobs", json={"prompt": "x"})
    assert "one of: a, b. An admin can choose" in ambiguous.json()["error"]["message"]
    [error, _] = batching.results(http, batching.ended(http, batch()), "error")
    assert "Several models" in error["error"]["message"]

    assert http.post("/v1/default_model", json={"model": "b"}).json()["data"][0]["id"] == "b"
    assert http.run("x", max_tokens=1)["model"] == "b"
    assert refusal(http.post("/v1/default_model", json={"model": "c"})) == (404, "model_not_found")
    http.post("/v1/default_model", json={"model": None})

    during_a_switch = batch()
    wait_for(lambda: batching.batch_of(http, during_a_switch)["status"] == "in_progress")
    a.terminate()
    assert models_of(during_a_switch) == {"b"}

    b.terminate()
    with_no_worker = batch(40)
    wait_for(lambda: batching.open_jobs(http))
    http.post("/v1/default_model", json={"model": "a"})
    b.start()
    assert models_of(with_no_worker) == {"b"}


def test_lines_for_a_model_that_is_still_loading_wait_for_it(deployment, http):
    serve(deployment, http, "--name", "a")
    Registry(connect(deployment.redis_url)).mark_loading("b", 60)
    body = {"model": "b", "prompt": "x", "max_tokens": 2}
    assert refusal(http.post("/v1/jobs", json=body)) == (503, "no_model")
    batch_id = batching.create(http, batching.lines_of([body] * 3))
    wait_for(lambda: batching.batch_of(http, batch_id)["status"] == "in_progress")
    serve(deployment, http, "--name", "b")
    assert batching.ended(http, batch_id)["request_counts"]["completed"] == 3


def test_workers_of_unequal_context_share_a_queue_and_each_job_finds_room(deployment, http):
    large = serve(deployment, http, "--context", "400", "--concurrency", "1")
    held = http.submit("[hold:1]")
    http.until_tokens(held, 1)
    small = serve(deployment, http, "--context", "100", "--concurrency", "1")
    assert http.get("/v1/models/scripted").json()["max_model_len"] == 400

    long, open_ended = http.submit("long", max_tokens=200), http.submit("open")
    assert http.run("short", max_tokens=5)["worker"] == small.id
    prompt_tokens = len(TOKENIZER.encode("open").ids)
    jobs = [http.job(each) for each in (long, open_ended)]
    assert [(job["status"], job["waiting_reason"]) for job in jobs] == [("queued", None)] * 2
    assert [job["last_event_id"] for job in jobs] == [0, 100 - prompt_tokens]

    http.cancel(held)
    assert http.result(long)["worker"] == large.id
    assert text_of(http.events(open_ended)) == undisturbed("open", 400 - prompt_tokens)
    attempts = [(a["worker"], a["outcome"]) for a in http.job(open_ended)["attempt_history"]]
    assert attempts == [(small.id, "outgrown"), (large.id, "completed")]


def test_when_a_worker_comes_back_with_less_context_the_jobs_that_fit_run(deployment, http):
    serve(deployment, http, "--context", "400").terminate()
    long, short = (http.submit("x", max_tokens=n) for n in (200, 5))
    open_ended = http.submit("x")
    lines = [{"prompt": "x", "max_tokens": 200}] * 16 + [{"prompt": "x", "max_tokens": 2}] * 3
    batch_id = batching.create(http, batching.lines_of(lines))
    wait_for(lambda: len(batching.open_jobs(http)) == 3 + 16)

    serve(deployment, http, "--context", "100")
    assert http.result(short)["status"] == "completed"
    job = http.result(open_ended)
    assert (job["finish_reason"], sum(job["usage"].values())) == ("length", 100)
    batching.until_completed(http, batch_id, 3)
    assert http.job(long)["waiting_reason"]["code"] == "context_too_short"
    too_long = http.post("/v1/jobs", content=json.dumps({"prompt": "x", "max_tokens": 200}))
    assert refusal(too_long) == (400, "context_length_exceeded")

    serve(deployment, http, "--context", "300")
    assert http.result(long)["status"] == "completed"
    assert batching.ended(http, batch_id)["request_counts"]["completed"] == 19
