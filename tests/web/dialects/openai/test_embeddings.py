import asyncio
import math

import openai
import pytest

from benchmarks.rig import wait_for
from tests import batching
from tests.deployment import SHORT_LEASE, Deployment
from tests.scripted_embedder import CONTEXT, DIMENSIONS, TOKENIZER, numbers_for
from tokenspool import AsyncClient, Client, JobFailedError
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

TEXTS = ["a cat", "once upon a time there lived a dog", "", "hello world", "a cat"]
TOKENS = sum(len(TOKENIZER.encode(text)) for text in TEXTS)
EMBED = ("--task", "embed")
IDS = {"input_format": "token_ids"}


@pytest.fixture(scope="module")
def http(redis_program):
    """A model that generates, beside one that embeds."""
    with Deployment() as shared:
        shared.redis()
        api = shared.api()
        workers = shared.scripted_worker(), shared.scripted_worker(*EMBED)
        client = shared.client(api).until_ready()
        wait_for(lambda: len(client.workers()) == len(workers))
        yield client


def as_user(rig, api, key):
    return rig.client(api, headers={"Authorization": f"Bearer {key}"})


def embed(http, inputs, **fields):
    response = http.post("/v1/embeddings", json={"input": inputs, **fields})
    assert response.is_success, response.text
    return response.json()


def fetch(http, job_id, **query):
    return http.get(f"/v1/embeddings/{job_id}", params=query).raise_for_status().json()


def numbers_in(answer):
    assert [each["index"] for each in answer["data"]] == list(range(len(answer["data"])))
    return [each["embedding"][:-1] for each in answer["data"]]


def test_the_openai_package_gets_each_text_s_vector_in_order(http):
    # It asks for base64, which its own strict validation would refuse.
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0) as client:
        answer = client.embeddings.create(model="embedder", input=TEXTS)
    assert numbers_in(answer.model_dump()) == list(map(numbers_for, TEXTS))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (TOKENS, TOKENS)


@pytest.mark.parametrize(("given", "meant"), [([7, 8], [[7, 8]]), ([[7], [8, 9]], [[7], [8, 9]])])
def test_token_ids_are_taken_as_they_are_only_if_the_request_says_that_they_are_the_model_s(
    http, given, meant
):
    assert numbers_in(embed(http, given, **IDS)) == list(map(numbers_for, meant))
    # LangChain's OpenAIEmbeddings makes this call, with the ids of OpenAI's tokenizer.
    with (
        openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0) as client,
        pytest.raises(openai.BadRequestError, match=r"ctx_length=False.*input_format"),
    ):
        client.embeddings.create(model="embedder", input=given)


@pytest.mark.slow
def test_the_most_inputs_come_back_in_their_order(http):
    inputs = [[number % 50] * (1 + number % 7) for number in range(2048)]
    assert numbers_in(embed(http, inputs, **IDS)) == list(map(numbers_for, inputs))


def test_dimensions_keeps_the_first_numbers_and_scales_them_to_a_length_of_1(http):
    first = numbers_for("a cat")[:3]
    [shortened] = embed(http, "a cat", dimensions=3)["data"]
    assert shortened["embedding"] == pytest.approx([each / math.hypot(*first) for each in first])
    assert numbers_in(embed(http, "a cat", dimensions=DIMENSIONS)) == [numbers_for("a cat")]


def test_truncation_keeps_a_text_s_start_and_its_closing_token(http):
    answer = embed(http, ["the " * 40, "a cat"], truncation="auto")
    assert numbers_in(answer) == [numbers_for("the " * (CONTEXT - 2)), numbers_for("a cat")]
    assert answer["inputs"] == {"total": 2, "embedded": 2, "truncated": 1}


def test_a_named_prompt_goes_before_each_text(http):
    assert numbers_in(embed(http, "a cat", prompt_name="query")) == [numbers_for("tell me: a cat")]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": ["a", "the " * 15]}, "input[1]", "has 17 tokens. Split it, or set truncation"),
        ({"input": "a" * 1_000_001, "truncation": "auto"}, "input[0]", "limit is 1,000,000"),
        ({"input": []}, "input", "at least 1"),
        ({"input": ["a"] * 2049}, "input", "2,049 items, and the limit is 2,048"),
        ({"input": ["a", 1]}, "input[", "should be a valid"),
        ({"input": [[1], [99999]]} | IDS, "input[1]", "token id 99999 is not from 0 to"),
        (IDS, "input_format", "input has text"),
        ({"dimensions": 9}, "dimensions", "embedder has 8"),
        ({"dimensions": 5}, "dimensions", "embedder was trained for 3, 4"),
        ({"dimensions": 0}, "dimensions", "greater than or equal to 1"),
        ({"encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        ({"prompt_name": "passage"}, "prompt_name", "It has: query."),
        ({"truncate_prompt_tokens": -1}, "truncate_prompt_tokens", "Set truncation"),
        ({"add_special_tokens": False}, "add_special_tokens", "Send token ids"),
        ({"normalize": False}, "normalize", "false is not supported"),
        ({"model": "scripted"}, "model", "does not make embeddings. Set model to one of: embedder"),
    ],
)
def test_a_request_that_cannot_be_met_is_a_400_that_says_why(http, fields, param, words):
    response = http.post("/v1/embeddings", json={"input": "a"} | fields)
    error = response.json()["error"]
    assert response.status_code == 400
    assert error["param"].startswith(param)
    assert words in error["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/jobs", {"prompt": "a"}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v2/models/embedder/generate", {"text_input": "a"}),
    ],
)
def test_an_embedding_model_is_not_asked_to_generate(http, path, body):
    response = http.post(path, json=body | {"model": "embedder"} if "v1" in path else body)
    assert response.status_code == 400
    assert "does not generate text. Set model to one of: scripted" in response.text


def test_each_task_has_a_default_model_of_its_own(http):
    assert http.run("a", max_tokens=1)["model"] == "scripted"
    assert embed(http, "a")["model"] == "embedder"
    listed = [
        (each["id"], each["task"], each["dimensions"], each["default"])
        for each in http.get("/v1/models").json()["data"]
    ]
    assert listed == [("scripted", "generate", None, True), ("embedder", "embed", 8, True)]


def test_a_call_s_job_is_read_again_by_its_id_and_is_kept_for_minutes_unless_it_has_a_key(http):
    def kept(answer):
        job = http.job(answer["id"])
        return round(job["expires_at"] - job["finished_at"])

    answer = embed(http, TEXTS, encoding_format="base64")
    assert fetch(http, answer["id"]) == answer
    assert http.job(answer["id"])["usage"]["completion_tokens"] == 0
    keyed = {"json": {"input": TEXTS}, "headers": {"Idempotency-Key": "kept"}}
    first, second = (http.post("/v1/embeddings", **keyed).json() for _ in range(2))
    assert first == second
    assert (kept(answer), kept(first), kept(embed(http, "a", retention="1h"))) == (300, 86400, 3600)
    assert http.delete(f"/v1/jobs/{answer['id']}").status_code == 204
    for job_id in (answer["id"], http.run("a", max_tokens=1)["id"]):
        assert http.get(f"/v1/embeddings/{job_id}").status_code == 404


def test_the_python_clients_embed_and_leave_no_job_unless_it_has_their_key(http):
    async def with_key():
        async with AsyncClient(http.url) as client:
            return await client.embed("a cat", idempotency_key="own", metadata={"by": "client"})

    with Client(http.url) as client:
        vectors = client.embed(TEXTS, metadata={"by": "client"}) + asyncio.run(with_key())
        assert [each[:-1] for each in vectors] == list(map(numbers_for, [*TEXTS, "a cat"]))
        assert [job.request["inputs"] for job in client.list(metadata={"by": "client"})] == [1]
        assert client.embed([[7, 8]])[0][:-1] == numbers_for([7, 8])
        with pytest.raises(JobFailedError, match="overflowed"):
            client.embed(["the end"])


def test_an_embedding_model_s_tokens_can_be_counted(http):
    counted = http.post("/tokenize", json={"model": "embedder", "prompt": "a cat"}).json()
    assert (counted["tokens"], counted["max_model_len"]) == (TOKENIZER.encode("a cat").ids, CONTEXT)


def test_a_vector_that_overflows_fails_its_own_job(http):
    response = http.post("/v1/embeddings", json={"input": ["a", "the end"]})
    assert (response.status_code, response.json()["error"]["code"]) == (422, "generation_failed")
    assert numbers_in(embed(http, "a")) == [numbers_for("a")]


def test_a_job_goes_on_from_the_vectors_of_a_killed_worker_and_obeys_its_key(deployment):
    deployment.redis()
    keys = Keys(connect(deployment.redis_url))
    secrets = keys.create("one", max_jobs=1)[0], keys.create("other")[0]
    api = deployment.api()
    held = deployment.scripted_worker(*EMBED, "--hold", *SHORT_LEASE)
    http, other = (as_user(deployment, api, secret).until_ready() for secret in secrets)
    texts = ["stop", "a small cat", "a dog", "a"]
    submit = {"json": {"input": texts, "background": True}}
    response = http.post("/v1/embeddings", **submit)
    job_id = response.json()["id"]
    assert (response.status_code, response.headers["Location"]) == (202, f"/v1/embeddings/{job_id}")
    wait_for(lambda: fetch(http, job_id)["inputs"]["embedded"] == 2)
    assert fetch(http, job_id)["data"] == []
    assert http.post("/v1/embeddings", **submit).status_code == 429
    assert other.get(f"/v1/embeddings/{job_id}").status_code == 404
    cancelled = other.post("/v1/embeddings", **submit).json()["id"]
    other.cancel(cancelled)
    assert [fetch(other, cancelled)[name] for name in ("status", "data")] == ["cancelled", []]

    held.kill()
    heir = deployment.scripted_worker(*EMBED)
    answer = fetch(http, job_id, wait=55)
    assert numbers_in(answer) == list(map(numbers_for, texts))
    pids = [heir.popen.pid, held.popen.pid, held.popen.pid, heir.popen.pid]
    assert [each["embedding"][-1] for each in answer["data"]] == pids


def test_a_batch_embeds_its_lines_with_the_default_embedding_model(http):
    bodies = [{"input": TEXTS}, {"input": "the " * 40}, {"input": "a", "model": "scripted"}]
    batch_id = batching.create(http, batching.lines_of(bodies), "/v1/embeddings")
    batch = batching.ended(http, batch_id)
    [line], errors = batching.each_once(http, batch, len(bodies))
    assert numbers_in(line["response"]["body"]) == list(map(numbers_for, TEXTS))
    codes = sorted(each["error"]["code"] for each in errors)
    assert codes == ["context_length_exceeded", "unsupported_task"]
    assert (batch["usage"]["input_tokens"], batch["usage"]["output_tokens"]) == (TOKENS, 0)


def test_a_batch_s_line_of_token_ids_needs_input_format_too(http):
    bodies = [{"input": [7, 8]} | IDS, {"input": [7, 8]}]
    batch = batching.ended(http, batching.create(http, batching.lines_of(bodies), "/v1/embeddings"))
    [line], [refused] = batching.each_once(http, batch, len(bodies))
    assert numbers_in(line["response"]["body"]) == [numbers_for([7, 8])]
    assert "input_format" in refused["error"]["message"]
