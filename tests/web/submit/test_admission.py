"""Limits, order and routing, each on a deployment of its own."""

import socket
from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import wait_for
from tests.deployment import take_tokens, text_of
from tests.scripted_worker import undisturbed
from tokenspool.tasks.models.catalog import CHOOSE_DEFAULT
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.broker import Dispatcher, create_celery

ONE_SLOT = ("--concurrency", "1")


def occupy(http, **fields):
    http.until_tokens(job_id := http.submit("[hold:1]", **fields), 1)
    return job_id


def test_the_queue_is_bounded_exactly_across_apis_and_racing_submits(deployment):
    http = deployment.simple("--max-queued", "7", worker=ONE_SLOT)
    clients = [http, deployment.client(deployment.api("--max-queued", "7")).until_ready()]
    occupy(http)
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda c: c.post("/v1/jobs", json={"prompt": "x"}), clients * 20))
    accepted = [each.json()["id"] for each in answers if each.status_code == 202]
    assert sorted(http.job(each)["queue_position"] for each in accepted) == [1, 2, 3, 4, 5, 6, 7]
    refusals = {
        (e.status_code, "Retry-After" in e.headers) for e in answers if e.status_code != 202
    }
    assert refusals == {(429, True)}


def test_a_waiting_reader_hears_its_position_change_and_a_cancelled_job_never_starts(deployment):
    http = deployment.simple(worker=ONE_SLOT)
    running, ahead, job_id = occupy(http), http.submit("x"), http.submit("hi", max_tokens=200)
    late = http.run("x", timeout=0.2)
    assert (late["finish_reason"], late["attempts"]) == ("timeout", 0)
    with http.follow(job_id) as events:
        assert next(events) == {"event": "status", "status": "queued", "queue_position": 2}
        http.cancel(ahead)
        assert next(events)["queue_position"] == 1
        http.cancel(running)
        assert text_of(take_tokens(events, 201)) == undisturbed("hi", 200)
    assert http.job(ahead)["attempts"] == 0


def test_a_low_job_makes_way_and_goes_on_with_nothing_lost_or_repeated(deployment):
    http, prompt = deployment.simple(worker=ONE_SLOT), "[pace:0.02]"
    low = http.submit(prompt, max_tokens=150, priority="low")
    with http.follow(low) as events:
        first = take_tokens(events, 3)
        urgent = http.run("now", max_tokens=3)
        assert text_of(first + take_tokens(events, 148)) == undisturbed(prompt, 150)
    job = http.job(low)
    assert urgent["finished_at"] < job["finished_at"]
    assert [each["outcome"] for each in job["attempt_history"]] == ["preempted", "completed"]
    assert sum(each["tokens"] for each in job["attempt_history"]) == 150


def test_an_idle_worker_gets_the_job_that_a_full_one_cannot_take(deployment):
    http = deployment.simple(worker=ONE_SLOT)
    occupy(http)
    idle = deployment.scripted_worker(*ONE_SLOT).id
    assert {http.run("x", max_tokens=1)["worker"] for _ in range(5)} == {idle}


def test_a_message_delivered_twice_runs_the_job_once(deployment):
    http = deployment.simple()
    job_id = occupy(http)
    with create_celery(RedisAddress.parse(deployment.redis_url)) as app:
        Dispatcher(app).send([(deployment.first_worker.id, 1)] * 5)
    assert http.run("after them", max_tokens=1)["status"] == "completed"
    assert (http.job(job_id)["attempts"], http.workers()[0]["running"]) == (1, 1)


def test_readers_are_limited_and_one_that_leaves_frees_its_place(deployment):
    http = deployment.simple("--max-readers", "1")
    job_id = occupy(http)
    with http.follow(job_id) as events:
        next(events)
        refused = http.post("/v1/jobs", json={"prompt": "x", "stream": True})
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "too_many_readers")
        assert len(http.get("/v1/jobs").json()["data"]) == 1
    wait_for(lambda: http.get(f"/v1/jobs/{job_id}?wait=0.01").status_code == 200, seconds=8)


def test_a_reader_that_stops_reading_holds_up_no_one(deployment):
    http = deployment.simple()
    job_id = http.submit("long", max_tokens=3000, logprobs=20)
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect((http.base_url.host, http.base_url.port))
        stalled.sendall(
            f"GET /v1/jobs/{job_id}/stream HTTP/1.0\r\nHost: localhost\r\n\r\n".encode()
        )
        assert text_of(http.events(job_id)) == undisturbed("long", 3000)
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        assert stalled.makefile("rb").read().count(b"event: token") == 3000


def test_retention_expires_everything_of_a_job_and_nothing_unfinished(deployment):
    http = deployment.simple("--retention", "3")
    unfinished = occupy(http)
    before = set(deployment.server.client.keys())
    body, headers = {"prompt": "x", "max_tokens": 2, "timeout": 99}, {"Idempotency-Key": "k"}
    job_id = http.post("/v1/jobs", json=body, headers=headers).json()["id"]
    wait_for(lambda: http.get(f"/v1/jobs/{job_id}").status_code == 404)
    # Its usage is meant to outlive it.
    wait_for(lambda: all("usage" in each for each in {*deployment.server.client.keys()} - before))
    assert http.job(unfinished)["status"] == "running"
    assert http.post("/v1/jobs", json=body, headers=headers).json()["id"] != job_id


def test_models_are_chosen_by_name_and_keep_taking_jobs_without_a_worker(deployment):
    def submit(**fields):
        response = http.post("/v1/jobs", json={"prompt": "x", "max_tokens": 1, **fields})
        return response.status_code, response.json().get("model") or response.json()["error"][
            "message"
        ]

    deployment.redis()
    http = deployment.client(deployment.api())
    assert (http.get("/health").status_code, http.get("/ready").status_code) == (200, 503)
    assert submit()[0] == 503

    workers = [deployment.scripted_worker("--name", name) for name in ("org/one", "two")]
    wait_for(lambda: len(http.workers()) == 2)
    assert [submit(model=name) for name in ("org/one", "one")] == [(202, "org/one")] * 2
    several = "Several models are served. Set model to one of: org/one, two."
    assert submit() == (400, several + CHOOSE_DEFAULT)
    assert submit(model="x") == (404, "The model 'x' is not served here. These are: org/one, two.")

    workers[0].terminate()
    assert [submit(), submit(model="one")] == [(202, "two"), (202, "org/one")]
    workers[1].terminate()
    assert http.get("/ready").status_code == 503
