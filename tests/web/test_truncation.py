"""`--truncation`, by which an operator decides for the requests that do not say."""

import pytest

from benchmarks.rig import wait_for
from tests.deployment import Deployment

LONG = "the " * 400
CHAT = [
    {"role": "user", "content": LONG},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "a"},
]


@pytest.fixture(scope="module")
def http(redis_program):
    """Each task's model has the opposite of its usual default."""
    with Deployment() as shared:
        shared.redis()
        api = shared.api()
        shared.scripted_worker("--truncation", "auto", "--context", "200")
        shared.scripted_worker("--truncation", "auto", "--task", "embed")
        shared.scripted_worker("--truncation", "disabled", "--task", "rerank")
        client = shared.client(api).until_ready()
        wait_for(lambda: len(client.workers()) == 3)
        yield client


@pytest.mark.parametrize(
    ("path", "body", "unsaid"),
    [
        ("/v1/embeddings", {"input": LONG}, 200),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 2}, 200),
        ("/v1/responses", {"input": CHAT, "max_output_tokens": 2}, 200),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 2}, 200),
        ("/v1/rerank", {"query": "a", "documents": [LONG]}, 400),
    ],
)
def test_the_model_s_default_holds_unless_the_request_says_otherwise(http, path, body, unsaid):
    said = ({}, {"truncation": "auto"}, {"truncation": "disabled"})
    assert [http.post(path, json=body | each).status_code for each in said] == [unsaid, 200, 400]


def test_a_response_shows_the_truncation_that_held(http):
    response = http.post("/v1/responses", json={"input": "a", "max_output_tokens": 2})
    assert response.json()["truncation"] == "auto"
