import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.deployment import logged, take_tokens, text_of
from tests.scripted_worker import say, undisturbed

AWKWARD = "a\n\nb\r\rc\r\ndata: x\n\nid: 9\u2028\u0085\x00 é猫🙂 <script>"


def parse_sse(text):
    events = []
    for frame in text.split("\n\n")[:-1]:
        # splitlines() ends a line wherever any client might.
        fields = dict(line.split(": ", 1) for line in frame.splitlines())
        number = {"id": int(fields["id"])} if "id" in fields else {}
        events.append({"event": fields["event"], **number, **json.loads(fields["data"])})
    return events


def test_awkward_text_arrives_unchanged_in_every_format(http):
    response = http.post("/v1/jobs", json={"prompt": say(AWKWARD), "stream": True})
    job = http.job(response.headers["X-Job-Id"])
    assert response.headers["Content-Type"].startswith("text/event-stream")
    assert response.headers["Transfer-Encoding"] == "chunked"
    assert response.headers["X-Accel-Buffering"] == "no"
    assert logged(parse_sse(response.text)) == http.events(job["id"])
    assert text_of(http.events(job["id"])) == job["text"] == AWKWARD
    assert http.get(job["stream_url"], params={"format": "text"}).content == AWKWARD.encode()


def test_the_end_event_says_how_the_job_ended(http):
    job = http.run(say("ab"), stop="bc")
    assert http.events(job["id"])[-1] == {
        "event": "end",
        "id": 4,
        "status": "completed",
        "finish_reason": "stop",
        "text": "b",
        "usage": job["usage"],
        "error": None,
    }


def test_a_stream_resumes_from_every_offset(http):
    job = http.run("hi", max_tokens=5)
    whole = http.events(job["id"])
    assert [http.events(job["id"], after) for after in range(6)] == [whole[n:] for n in range(6)]
    answers = [http.get(job["stream_url"], params={"after": after}) for after in (6, 7, -1, "x")]
    assert [each.status_code for each in answers] == [204, 400, 400, 400]


@pytest.mark.parametrize("header", [0, 4])
def test_last_event_id_wins_over_after(http, header):
    job = http.run("hi", max_tokens=5)
    response = http.get(f"{job['stream_url']}?after=2", headers={"Last-Event-ID": str(header)})
    assert parse_sse(response.text)[0]["id"] == header + 1


def test_readers_who_come_at_any_moment_all_get_every_event_once(http):
    def read(job_id, delay):
        time.sleep(delay)
        return http.events(job_id)

    draw = random.Random(1)
    with ThreadPoolExecutor(24) as pool:
        for _ in range(6):
            job_id = http.submit("race", max_tokens=60)
            seen = pool.map(read, [job_id] * 24, [draw.uniform(0, 0.15) for _ in range(24)])
            assert {text_of(events) for events in seen} == {undisturbed("race", 60)}


def test_tokens_arrive_before_the_end_and_a_hang_up_does_not_stop_the_job(http):
    body = {"prompt": "[pace:0.02]", "max_tokens": 50, "stream": True}
    with http.stream("POST", "/v1/jobs?format=ndjson", json=body) as response:
        first = take_tokens(map(json.loads, response.iter_lines()), 2)
    rest = http.events(response.headers["X-Job-Id"], after=2)
    assert text_of(first + rest) == undisturbed("[pace:0.02]", 50)


def test_a_failure_in_mid_stream_never_looks_like_success(http):
    job_id = http.submit("[fail:2]")
    end = http.events(job_id)[-1]
    assert (end["status"], end["error"]["code"]) == ("failed", "generation_failed")
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(f"/v1/jobs/{job_id}/stream?format=text")


def test_logprobs_come_with_each_token(http):
    token = http.events(http.submit("hi", max_tokens=1, logprobs=2))[0]
    own = {"token_id": token["token_id"], "text": token["text"], "logprob": token["logprob"]}
    assert (token["top_logprobs"][0], len(token["top_logprobs"])) == (own, 2)


@pytest.mark.slow
def test_a_quiet_stream_repeats_its_status(http):
    job_id = http.submit("[hold:1]")
    with http.follow(job_id) as events:
        take_tokens(events, 1)
        assert next(events) == {"event": "status", "status": "running", "queue_position": None}
    http.cancel(job_id)
