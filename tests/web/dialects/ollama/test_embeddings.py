import math

import pytest

from tests.deployment import Deployment
from tests.scripted_embedder import numbers_for
from tests.web.dialects.ollama.clients import refusal
from tokenspool.web.dialects.ollama.embeddings import MAX_TEXTS
from tokenspool.web.submit.pooling import MAX_INPUTS

LONG = "the cat " * 20


@pytest.fixture(scope="module")
def http(redis_program):
    with Deployment() as own:
        yield own.simple(worker=("--task", "embed"))


def is_of(vector, text):
    """Tell whether a scripted vector, at any scale, is a text's. Its last number is a pid."""
    expected = numbers_for(text)
    return [each * expected[0] / vector[0] for each in vector[:-1]] == pytest.approx(expected, 1e-4)


def test_embed_gives_vectors_of_length_one_in_the_order_of_its_texts(client):
    texts = ["cat", "the small dog", "", "hello world"]
    answer = client.embed("embedder:latest", texts, options={"num_ctx": None})
    assert all(map(is_of, answer.embeddings, texts))
    assert [math.hypot(*each) for each in answer.embeddings] == pytest.approx([1] * 4)
    assert (answer.prompt_eval_count, answer.total_duration > 0) == (14, True)
    assert client.embed("embedder", "cat").embeddings == answer.embeddings[:1]
    assert len(client.embed("embedder", "cat", dimensions=3).embeddings[0]) == 3
    assert client.show("embedder").capabilities == ["embedding"]


def test_the_older_route_gives_one_vector_as_the_model_makes_it(client):
    assert client.embeddings("embedder", "cat").embedding[:-1] == numbers_for("cat")


def test_nothing_to_embed_gives_no_vectors(client):
    assert client.embed("embedder", []).embeddings == client.embed("embedder").embeddings == []
    assert client.embeddings("embedder").embedding == []


def test_a_long_text_is_cut_and_counted_unless_truncate_is_false(http):
    asked = {"input": ["cat", LONG], "options": {"num_ctx": 4}}
    response = http.post("/api/embed", json=asked)
    assert (response.json()["truncated"], response.headers["X-Ignored-Fields"]) == (
        1,
        "options.num_ctx",
    )
    job = http.job(response.headers["X-Job-Id"])
    assert job["expires_at"] - job["finished_at"] == pytest.approx(300, abs=1)
    message = refusal(http.post("/api/embed", json=asked | {"truncate": False}))
    assert "input[1] has 42 tokens. Split it, or set truncate to true" in message


def test_a_corpus_beyond_one_jobs_limit_makes_several(http):
    texts = ["cat"] * MAX_INPUTS + ["dog", LONG]
    response = http.post("/api/embed", json={"input": texts})
    vectors = response.json()["embeddings"]
    assert (len(vectors), len(response.headers["X-Job-Ids"].split(","))) == (len(texts), 2)
    assert all(map(is_of, vectors[-3:-1], ["cat", "dog"]))
    message = refusal(http.post("/api/embed", json={"input": texts, "truncate": False}))
    assert message.startswith(f"Counting from input[{MAX_INPUTS}]: ")
    assert str(MAX_TEXTS) in refusal(
        http.post("/api/embed", json={"input": ["a"] * (MAX_TEXTS + 1)})
    )


def test_token_ids_and_a_chat_are_refused(http):
    assert "input" in refusal(http.post("/api/embed", json={"input": [1, 2]}))
    assert "does not generate" in refusal(http.post("/api/generate", json={"prompt": "a"}))
