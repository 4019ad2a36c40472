import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import pytest

from benchmarks.rig import wait_for
from tests.deployment import Deployment
from tests.scripted_worker import say, undisturbed
from tests.web.dialects.openai.clients import client_of, job_id, saying, user

CALLS = [
    *[("/v1/chat/completions", {"messages": user("[hold:1]"), "stream": s}) for s in (False, True)],
    *[("/v1/completions", {"prompt": "[hold:1]", "n": 2, "stream": s}) for s in (False, True)],
    *[("/v1/responses", {"input": "[hold:1]", "stream": s}) for s in (False, True)],
    *[(f"/v2/models/scripted/generate{s}", {"text_input": "[hold:1]"}) for s in ("", "_stream")],
]


@pytest.fixture(scope="module", autouse=True)
def queued_streams(redis_program):
    """They wait for their keep-alives while the other tests run."""
    with ThreadPoolExecutor() as threads, Deployment() as own:
        http = own.simple(worker=("--concurrency", "1"))
        http.until_tokens(blocker := http.submit("[hold:1]"), 1)
        client = client_of(http)
        chat = client.chat.completions.create(model="scripted", messages=saying("ok"), stream=True)
        response = client.responses.create(model="scripted", input=say("ok"), stream=True)

        def release_after_keep_alives():
            body = {"text_input": say("ok")}
            with http.stream("POST", "/v2/models/scripted/generate_stream", json=body) as stream:
                lines = filter(None, stream.iter_lines())
                waited = list(islice(lines, 3))
                http.cancel(blocker)
                return [json.loads(line[6:])["text_output"] for line in [*waited, *lines]]

        body = {"messages": saying("ok"), "stream": True}
        raw = threads.submit(http.post, "/v1/chat/completions", json=body)
        yield (
            threads.submit(list, chat),
            threads.submit(list, response),
            raw,
            threads.submit(release_after_keep_alives),
        )


@pytest.fixture(scope="module")
def two_slots(redis_program):
    with Deployment() as own:
        own.http = own.simple(worker=("--concurrency", "2"))
        yield own


def open_jobs(http, status="queued,running"):
    return [job["id"] for job in http.get(f"/v1/jobs?status={status}").json()["data"]]


@contextmanager
def connected(http, path, body, headers=""):
    """The client hangs up at the end of the block."""
    content = json.dumps(body)
    with socket.create_connection((http.base_url.host, http.base_url.port)) as client:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n"
        client.sendall(f"{head}{headers}\r\n{content}".encode())
        yield


@pytest.mark.parametrize("status", ["running", "queued"])
@pytest.mark.parametrize(("path", "body"), CALLS)
def test_a_hang_up_cancels_a_foreground_call(two_slots, path, body, status):
    http = two_slots.http
    blockers = [http.submit("[hold:1]") for _ in range(2 * (status == "queued"))]
    wait_for(lambda: len(open_jobs(http, "running")) == len(blockers))
    with connected(http, path, body):
        wait_for(lambda: len(open_jobs(http, status)) == body.get("n", 1))
        jobs = open_jobs(http, status)
    # A keep-alive would also find the socket closed, but only after ten seconds.
    assert {http.job(each, wait=8)["status"] for each in jobs} == {"cancelled"}
    for each in blockers:
        http.cancel(each)


def test_a_call_with_an_idempotency_key_goes_on_for_its_retry(two_slots):
    http, body = two_slots.http, {"prompt": "[pace:0.05]", "max_tokens": 20}
    with connected(http, "/v1/completions", body, "Idempotency-Key: k\r\n"):
        [first] = wait_for(lambda: open_jobs(http))
    again = http.post("/v1/completions", json=body, headers={"Idempotency-Key": "k"})
    assert again.headers["X-Job-Id"] == first
    assert again.json()["choices"][0]["text"] == undisturbed(body["prompt"], 20)


def test_a_hang_up_while_redis_is_away_still_cancels(two_slots):
    http = two_slots.http
    with connected(http, *CALLS[0]):
        [job] = wait_for(lambda: open_jobs(http, "running"))
        two_slots.server.kill()
    assert http.get(f"/v1/jobs/{job}").status_code == 503
    two_slots.server.start()
    assert http.until_ready().result(job)["status"] == "cancelled"


@pytest.mark.slow
def test_calls_and_resumed_streams_live_through_a_killed_worker_and_api(deployment):
    http, prompt, tokens = deployment.simple(), "[pace:0.3]", 20
    doomed_api = deployment.api()
    client, doomed = client_of(http), client_of(deployment.client(doomed_api).until_ready())
    text = undisturbed(f"user\n{prompt}\nassistant\n", tokens)
    asked = {"model": "scripted", "messages": user(prompt), "max_tokens": tokens}
    # The package builds its types on first use, which takes seconds on a busy machine.
    list(doomed.responses.create(model="scripted", input=say("a"), stream=True))
    with ThreadPoolExecutor() as threads:
        plain = threads.submit(client.chat.completions.create, **asked)
        wait_for(lambda: open_jobs(http))
        streamed = client.chat.completions.create(**asked, stream=True)
        stream = doomed.responses.create(
            model="scripted", input=prompt, max_output_tokens=tokens, background=True, stream=True
        )
        seen = [each.to_dict() for each in islice(stream, 5)]
        deployment.first_worker.kill()
        doomed_api.kill()
        deployment.scripted_worker()

        response_id = seen[0]["response"]["id"]
        resumed = client.responses.retrieve(response_id, stream=True, starting_after=4)
        seen += [each.to_dict() for each in resumed]
        chunks = list(streamed)
        assert plain.result().choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert "".join(each.get("delta", "") for each in seen) == text
    for shown in (plain.result(), chunks[0], client.responses.retrieve(response_id)):
        assert http.job(job_id(shown))["attempts"] == 2
    for after in range(len(seen)):
        again = client.responses.retrieve(response_id, stream=True, starting_after=after)
        assert [each.to_dict() for each in again] == seen[after + 1 :]
        with client.responses.stream(response_id=response_id, starting_after=after) as helper:
            assert [each.sequence_number for each in helper] == list(range(after + 1, len(seen)))


@pytest.mark.slow
def test_streams_wait_in_the_queue_through_several_keep_alives(queued_streams):
    chat, response, raw, triton = (each.result(120) for each in queued_streams)
    assert raw.text.count(": keep-alive\n\n") >= 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat) == "ok"
    assert response[-1].response.output[0].content[0].text == "ok"
    assert (triton[:3], "".join(triton)) == ([""] * 3, "ok")
