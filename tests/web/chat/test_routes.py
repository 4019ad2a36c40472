"""What the chat-like routes have in common."""

import pytest

from benchmarks.rig import wait_for
from tests.web.dialects.openai.clients import refusal, saying, user

ROUTES = {
    "/v1/jobs": ("messages", "max_tokens"),
    "/v1/chat/completions": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
    "/v1/messages": ("messages", "max_tokens"),
}
LONG = [*user("x" * 3000), {"role": "assistant", "content": "a"}] * 4 + user("last")


def job_of(http, response):
    assert response.is_success, response.text
    return http.result(response.headers["X-Job-Id"])


@pytest.mark.parametrize("path", ROUTES)
def test_a_chat_beyond_the_context_is_refused_unless_it_asks_for_truncation(http, path):
    messages, limit = ROUTES[path]
    body = {messages: LONG, limit: 2}
    error = refusal(http.post(path, json=body))
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 8192 tokens" in error["message"]

    cut = job_of(http, http.post(path, json=body | {"truncation": "auto"}))
    short = job_of(http, http.post(path, json=body | {messages: LONG[4:]}))
    assert (cut["dropped_turns"], short["dropped_turns"]) == (2, 0)
    assert cut["message"] == {"role": "assistant", "content": short["text"]}

    alone = {messages: user("x" * 9000), "truncation": "auto"}
    assert refusal(http.post(path, json=alone))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("store", "seconds"), [(False, 60), (True, 86400), (None, 86400)])
def test_a_chat_that_is_not_to_be_stored_is_erased_after_a_minute(http, store, seconds):
    body = {"messages": user("a"), "max_tokens": 1, "store": store}
    job = job_of(http, http.post("/v1/chat/completions", json=body))
    assert round(job["expires_at"] - job["finished_at"]) == seconds


def test_an_unstored_choice_is_kept_while_its_call_waits_for_another(http):
    def kept_for(job):
        return round(job["expires_at"] - job["finished_at"])

    body = {"prompt": ["a", "[hold:1]"], "store": False, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        ids = response.headers["X-Job-Ids"].split(",")
        assert kept_for(http.result(ids[0])) == 86400
    wait_for(lambda: [kept_for(http.result(each)) for each in ids] == [60, 60])


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/messages", "/v1/messages"),
        ("/v1/audio/speech", None),
    ],
)
def test_an_unknown_route_says_what_is_served(http, path, hint):
    error = refusal(http.post(path, json={}), 404)
    assert error["code"] == "not_found"
    assert all(each in error["message"] for each in (*ROUTES, "/tokenize", "/openapi.json"))
    assert (f"Did you mean '{hint}'" if hint else "'/v1/audio/speech'. These") in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_in_the_reasoning_ends_no_route_s_answer(families, stream):
    chat = saying("Step 1. Step 2.\n</think>\n\nYes. No")
    asked = {"model": "thinker", "stop": [".", "\n"], "stream": stream}
    for path, field in (
        ("chat/completions", "messages"),
        ("responses", "input"),
        ("jobs", "messages"),
    ):
        answer = families.post(f"/v1/{path}", json=asked | {field: chat})
        message = families.result(answer.headers["X-Job-Id"])["message"]
        assert (message["reasoning"], message["content"]) == ("Step 1. Step 2.", "Yes"), path
