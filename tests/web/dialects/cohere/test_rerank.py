import asyncio
import json

import pytest

from benchmarks.rig import wait_for
from tests import batching
from tests.deployment import SHORT_LEASE, Deployment
from tests.scripted_embedder import CONTEXT, TOKENIZER, score_for
from tokenspool import AsyncClient, Client, JobFailedError
from tokenspool.tables.batch.answers import answer_of
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

QUERY = "a cat"
DOCUMENTS = ["a dog", "once upon a time", "", "hello world", "a dog"]
BODY = {"query": QUERY, "documents": DOCUMENTS}
TOKENS = sum(len(TOKENIZER.encode(QUERY, each)) for each in DOCUMENTS)
RERANK = ("--task", "rerank")
LONG = "the " * 40


@pytest.fixture(scope="module")
def http(redis_program):
    """A model that embeds, beside one that reranks."""
    with Deployment() as shared:
        shared.redis()
        api = shared.api()
        workers = shared.scripted_worker("--task", "embed"), shared.scripted_worker(*RERANK)
        client = shared.client(api).until_ready()
        wait_for(lambda: len(client.workers()) == len(workers))
        yield client


def rerank(http, path="/v1/rerank", **fields):
    response = http.post(path, json=BODY | fields)
    assert response.is_success, response.text
    return response.json()


def fetch(http, job_id, **query):
    return http.get(f"/v1/rerank/{job_id}", params=query).raise_for_status().json()


def ranking(documents=DOCUMENTS):
    scores = enumerate(score_for(QUERY, each) for each in documents)
    best = sorted(scores, key=lambda each: -each[1])
    return [{"index": index, "relevance_score": score} for index, score in best]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_each_route_gives_the_best_first_and_errors_that_cohere_s_and_jina_s_clients_read(
    http, path
):
    answer = rerank(http, path)
    assert answer["results"] == ranking()
    assert answer["usage"]["total_tokens"] == answer["meta"]["tokens"]["input_tokens"] == TOKENS
    refusal = http.post(path, json={"query": QUERY}).json()
    assert refusal["message"] == refusal["detail"] == refusal["error"]["message"]
    assert refusal["error"]["param"] == "documents"


def test_top_n_keeps_the_best_and_return_documents_repeats_them(http):
    best = [each | {"document": {"text": DOCUMENTS[each["index"]]}} for each in ranking()[:2]]
    assert rerank(http, top_n=2, return_documents=True)["results"] == best
    assert rerank(http, top_n=99)["results"] == ranking()


def test_an_object_is_read_by_its_text_or_its_rank_fields_and_comes_back_whole(http):
    document = {"text": "a dog", "a": "cat", "b": 7}
    for fields, text in ((None, "a dog"), (["a"], "cat"), (["b", "c", "a"], "b: 7\na: cat")):
        answer = rerank(http, documents=[document], rank_fields=fields, return_documents=True)
        assert answer["results"] == [ranking([text])[0] | {"document": document}]


@pytest.mark.parametrize(("fields", "kept"), [({}, CONTEXT - 5), ({"max_tokens_per_doc": 3}, 3)])
def test_a_long_document_is_scored_by_its_start_and_the_answer_says_so(http, fields, kept):
    answer = rerank(http, documents=[LONG, "a dog"], **fields)
    assert answer["results"] == ranking(["the " * kept, "a dog"])
    assert answer["inputs"] == {"total": 2, "scored": 2, "truncated": 1}
    assert "1 of 2 documents" in answer["meta"]["warnings"][0]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"documents": ["a", LONG], "truncation": "disabled"}, "documents[1]", "has 45 tokens"),
        ({"documents": [LONG], "truncation": False}, "documents[0]", "set truncation"),
        ({"documents": ["a" * 1_000_001]}, "documents[0]", "limit is 1,000,000"),
        ({"query": "a" * 1_000_001}, "query", "limit is 1,000,000"),
        ({"query": ""}, "query", "at least 1"),
        ({"documents": []}, "documents", "at least 1"),
        ({"documents": ["a"] * 2049}, "documents", "2,049 items, and the limit is 2,048"),
        ({"documents": ["a", 1]}, "documents[1]", "should be a valid"),
        ({"documents": [{"image": "a"}]}, "documents[0]", "has no 'text'"),
        ({"top_n": 0}, "top_n", "greater than or equal to 1"),
        ({"max_chunks_per_doc": 2}, "max_chunks_per_doc", "Send each chunk"),
        ({"use_activation": False}, "use_activation", "not supported"),
        ({"instruction": "Find the law."}, "instruction", "start of the query"),
        ({"max_tokens_per_query": 8}, "max_tokens_per_query", "Shorten the query"),
        ({"model": "embedder"}, "model", "does not rerank. Set model to one of: reranker"),
    ],
)
def test_a_request_that_cannot_be_met_is_a_400_that_says_why(http, fields, param, words):
    response = http.post("/v1/rerank", json=BODY | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_reranker_is_listed_as_one_and_does_nothing_else(http):
    listed = {each["id"]: each for each in http.get("/v1/models").json()["data"]}["reranker"]
    assert (listed["task"], listed["dimensions"], listed["default"]) == ("rerank", None, True)
    for path, body in (("/v1/embeddings", {"input": "a"}), ("/v1/jobs", {"prompt": "a"})):
        response = http.post(path, json=body | {"model": "reranker"})
        assert response.status_code == 400
        assert "reranker serves /v1/rerank, and does not" in response.text


def test_only_the_names_that_clients_send_unasked_mean_the_default_reranker(http):
    assert rerank(http, model="rerank-english-v3.0")["model"] == "reranker"
    assert http.post("/v1/rerank", json=BODY | {"model": "rerank-v3.5"}).status_code == 404


def test_a_call_is_a_job_that_is_read_again_and_that_its_idempotency_key_repeats(http):
    keyed = {"json": BODY | {"priority": 5}, "headers": {"Idempotency-Key": "kept"}}
    first, second = (http.post("/v2/rerank", **keyed).json() for _ in range(2))
    assert first == second == fetch(http, first["id"])
    job = http.job(first["id"])
    assert job["request"] == {"query": QUERY, "priority": 5, "inputs": len(DOCUMENTS)}
    assert (job["priority"], job["usage"]["prompt_tokens"]) == ("low", TOKENS)
    assert http.get(f"/v1/embeddings/{first['id']}").status_code == 404
    assert http.delete(f"/v1/jobs/{first['id']}").status_code == 204
    assert http.get(f"/v1/rerank/{first['id']}").status_code == 404


def test_the_python_clients_rerank_and_leave_no_job_unless_it_has_their_key(http):
    async def with_key():
        async with AsyncClient(http.url) as client:
            fields = {"top_n": 1, "return_documents": True, "metadata": {"by": "client"}}
            return await client.rerank(QUERY, ["a dog"], idempotency_key="own", **fields)

    with Client(http.url) as client:
        ranked = client.rerank(QUERY, DOCUMENTS, metadata={"by": "client"})
        assert [(r.index, r.relevance_score) for r in ranked] == [(*r.values(),) for r in ranking()]
        assert asyncio.run(with_key())[0].document == {"text": "a dog"}
        assert [job.request["inputs"] for job in client.list(metadata={"by": "client"})] == [1]
        with pytest.raises(JobFailedError, match="overflowed"):
            client.rerank(QUERY, ["the end"])


def test_a_batch_reranks_its_lines_with_the_default_reranker(http):
    bodies = [BODY | {"top_n": 2}, {"query": QUERY}]
    batch = batching.ended(http, batching.create(http, batching.lines_of(bodies), "/v1/rerank"))
    [line], [refused] = batching.each_once(http, batch, len(bodies))
    assert line["response"]["body"]["results"] == ranking()[:2]
    assert json.loads(answer_of(line)["output"]) == ranking()[:2]
    assert "documents" in refused["error"]["message"]
    assert batch["usage"]["input_tokens"] == TOKENS


def test_a_job_goes_on_from_the_scores_of_a_killed_worker_and_obeys_its_key(deployment):
    deployment.redis()
    keys = Keys(connect(deployment.redis_url))
    secrets = keys.create("one", max_jobs=1)[0], keys.create("other")[0]
    api = deployment.api()
    held = deployment.scripted_worker(*RERANK, "--hold", *SHORT_LEASE)
    headers = ({"Authorization": f"Bearer {secret}"} for secret in secrets)
    http, other = (deployment.client(api, headers=each).until_ready() for each in headers)
    documents = ["stop", "a small cat", "a dog", ""]
    submit = {"json": BODY | {"documents": documents, "background": True}}
    response = http.post("/rerank", **submit)
    job_id = response.json()["id"]
    assert (response.status_code, response.headers["Location"]) == (202, f"/v1/rerank/{job_id}")
    wait_for(lambda: fetch(http, job_id)["inputs"]["scored"] == 2)
    assert fetch(http, job_id)["results"] == []
    assert http.post("/rerank", **submit).status_code == 429
    assert other.get(f"/v1/rerank/{job_id}").status_code == 404

    held.kill()
    deployment.scripted_worker(*RERANK)
    assert fetch(http, job_id, wait=55)["results"] == ranking(documents)
    assert http.job(job_id)["attempts"] == 2
