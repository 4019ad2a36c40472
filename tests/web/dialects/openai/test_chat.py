import openai
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.scripted_worker import say
from tests.web.dialects.openai.clients import frames, job_id, refusal, saying, user

PATH = "/v1/chat/completions"
AWKWARD = "é 🙂\n\ndata: x\r\u2028 \x00 <think> end "


def test_models_are_listed_and_retrieved(client, http):
    [listed] = http.get("/v1/models").json()["data"]
    assert Model.model_validate(listed, strict=True).max_model_len == 8192
    assert [each.id for each in client.models.list()] == ["scripted"]
    assert client.models.retrieve("scripted").id == "scripted"
    with pytest.raises(openai.NotFoundError, match="These are: scripted"):
        client.models.retrieve("org/other")


def test_a_chat_completion_is_a_view_of_an_ordinary_job(http):
    body = {"messages": saying(AWKWARD), "metadata": {"a": "b"}, "service_tier": "flex", "odd": 1}
    response = http.post(PATH, json=body)
    shown = ChatCompletion.model_validate(response.json(), strict=True)
    job = http.job(response.headers["X-Job-Id"])
    assert shown.choices[0].message.content == job["text"] == AWKWARD
    assert shown.choices[0].finish_reason == "stop"
    assert shown.usage.completion_tokens == job["usage"]["completion_tokens"]
    assert shown.usage.prompt_tokens == job["usage"]["prompt_tokens"]
    assert abs(shown.created - job["created_at"]) < 30
    assert (job["metadata"], job["priority"]) == ({"a": "b"}, "low")


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_stream_has_the_role_a_chunk_for_each_token_the_reason_and_usage(http, logprobs):
    body = {"messages": saying(AWKWARD), "stream": True, "stream_options": {"include_usage": True}}
    *raw, done = frames(http.post(PATH, json=body | {"logprobs": logprobs}))
    role, *tokens, end, usage = [ChatCompletionChunk.model_validate(c, strict=True) for c in raw]
    assert done == "[DONE]"
    assert role.choices[0].delta.role == "assistant"
    assert "".join(each.choices[0].delta.content or "" for each in tokens) == AWKWARD
    assert len(tokens) == usage.usage.completion_tokens
    assert all(bool(each.choices[0].logprobs) == logprobs for each in tokens)
    assert (end.choices[0].finish_reason, usage.choices) == ("stop", [])
    assert len({each["id"] for each in raw}) == 1


def test_text_held_back_for_a_stop_string_arrives_at_the_end(client):
    asked = {"model": "scripted", "messages": saying("one ST"), "stop": "STOP"}
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.content == "one ST"
    assert client.chat.completions.create(**asked).choices[0].message.content == "one ST"


def test_n_choices_are_n_jobs_with_their_own_seeds_and_one_prompt_in_the_usage(client, http):
    asked = {"model": "scripted", "messages": user("hi"), "max_completion_tokens": 4, "n": 3}
    raw = client.chat.completions.with_raw_response.create(**asked, seed=2**64 - 2)
    jobs = [http.job(each) for each in raw.headers["X-Job-Ids"].split(",")]
    assert [job["request"]["seed"] for job in jobs] == [2**64 - 2, 2**64 - 1, 0]
    shown = raw.parse()
    assert [(c.index, c.finish_reason) for c in shown.choices] == [(i, "length") for i in range(3)]
    assert shown.usage.completion_tokens == 12
    assert shown.usage.prompt_tokens == jobs[0]["usage"]["prompt_tokens"]
    texts = ["", "", ""]
    for chunk in client.chat.completions.create(**asked, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [choice.message.content for choice in shown.choices]


def test_log_probabilities_carry_bytes_and_alternatives(client):
    shown = client.chat.completions.create(
        model="scripted", messages=saying("é"), logprobs=True, top_logprobs=3
    )
    first, second, _ = shown.choices[0].logprobs.content
    assert (bytes(first.bytes + second.bytes), first.token) == ("é".encode(), "bytes:\\xc3")
    assert [each.logprob for each in first.top_logprobs] == [-0.5, -1.5, -2.5]


def test_bodies_as_clients_really_send_them_work(http):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": say("ok")}]
    messages = [
        {"role": "developer", "content": "x", "name": "n"},
        {"role": "assistant", "content": None, "tool_calls": None, "refusal": None},
        {"role": "user", "content": parts},
    ]
    nulls = dict.fromkeys(("n", "tools", "stream", "stream_options", "audio", "logprobs", "seed"))
    body = {"messages": messages, "max_tokens": 10.0, "stop": [""], "functions": [], **nulls}
    assert http.post(PATH, json=body).json()["choices"][0]["message"]["content"] == "ok"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0]"),
        ({"n": 129}, "n"),
        ({"priority": False}, "priority"),
        ({"messages": user("x" * 9000), "max_tokens": 9000}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].custom.name"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"n": 128, "messages": [{"role": "user", "content": "", "x": "x" * 2**21}]}, "n"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_the_field(http, fields, param):
    assert refusal(http.post(PATH, json={"messages": user("hi")} | fields))["param"] == param


def test_a_failed_job_is_an_error_that_the_client_does_not_retry(client, http):
    asked = {"model": "scripted", "messages": user("[fail:2]"), "metadata": {"test": "failing"}}
    with pytest.raises(openai.UnprocessableEntityError, match="as scripted"):
        client.with_options(max_retries=2).chat.completions.create(**asked)
    assert len(http.get("/v1/jobs?metadata.test=failing").json()["data"]) == 1
    with pytest.raises(openai.APIError, match="as scripted"):
        list(client.chat.completions.create(**asked, stream=True))


def test_a_stream_whose_job_is_cancelled_never_looks_like_success(client, http):
    stream = client.chat.completions.create(
        model="scripted", messages=user("[hold:1]"), stream=True
    )
    http.cancel(job_id(next(stream)))
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)


def test_an_idempotency_key_gives_the_same_completion(http):
    body, key = {"messages": user("hi"), "max_tokens": 3, "n": 2}, {"Idempotency-Key": "chat"}
    first = http.post(PATH, json=body, headers=key).json()
    assert http.post(PATH, json=body, headers=key).json() == first
    assert (
        frames(http.post(PATH, json=body | {"stream": True}, headers=key))[0]["id"] == first["id"]
    )
    assert refusal(http.post(PATH, json=body | {"n": 1}, headers=key), 422)
