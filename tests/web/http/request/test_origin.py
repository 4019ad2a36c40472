import re

import pytest

JOB = {"prompt": "a", "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "model": "scripted"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/jobs", JOB),
        ("/v1/jobs", JOB | {"stream": True}),
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/messages", CHAT),
    ],
)
def test_a_clients_request_id_comes_back_and_is_on_its_job(http, path, body):
    response = http.post(path, json=body, headers={"X-Request-Id": "order/7:a"})
    assert response.headers["X-Request-Id"] == "order/7:a"
    assert http.result(response.headers["X-Job-Id"])["request_id"] == "order/7:a"


@pytest.mark.parametrize("given", [b"", b"two words", b"x" * 129, "é".encode()])
def test_an_id_is_made_for_a_request_that_has_no_sane_one(http, given):
    first, second = (http.post("/v1/jobs", json=JOB, headers={"X-Request-Id": given}) for _ in "ab")
    assert re.fullmatch("req_[0-9a-f]{24}", made := first.headers["X-Request-Id"])
    assert http.result(first.json()["id"])["request_id"] == made
    assert http.result(second.json()["id"])["request_id"] != made


@pytest.mark.parametrize("path", ["/", "/health", "/v1/jobs", "/nowhere", "/api/chat"])
def test_every_answer_has_an_id_that_a_page_may_read(locked, path):
    headers = locked.anonymous.get(path, headers={"Origin": "https://app.example"}).headers
    assert headers["X-Request-Id"].startswith("req_")
    assert "X-Request-Id" in headers["Access-Control-Expose-Headers"].split(", ")


def test_a_retry_with_another_id_gets_the_same_job_which_keeps_the_first(http):
    first, retry = (
        http.post("/v1/jobs", json=JOB, headers={"Idempotency-Key": "ids", "X-Request-Id": each})
        for each in ("first", "retry")
    )
    assert (retry.json()["id"], retry.headers["X-Request-Id"]) == (first.json()["id"], "retry")
    assert http.result(retry.json()["id"])["request_id"] == "first"
