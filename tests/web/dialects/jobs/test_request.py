"""Bodies: those that clients really send work, and bad ones get an error that names the cause."""

import json

import pytest
from pydantic import ValidationError

from tests.scripted_worker import TOKENIZER, undisturbed
from tests.tiny_models import BOS_ID
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.start import connect
from tokenspool.web.dialects.jobs.request import JobRequest
from tokenspool.web.http.request.body import MAX_BODY_BYTES

USER = [{"role": "user", "content": "hi"}]
PLAIN = json.dumps({"prompt": "hi", "max_tokens": 3}).encode()


@pytest.fixture
def spec_of(http, shared_deployment):
    store = Store(connect(shared_deployment.redis_url))
    return lambda **fields: store.spec(http.run(**{"max_tokens": 1} | fields)["id"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[1]"),
        ({"prompt": [1, -1]}, "prompt[1]"),
        ({"prompt": [1, 10**6]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": "a\ud800"}, "prompt"),
        ({"messages": USER}, "prompt"),
        ({"prompt": None, "messages": []}, "messages"),
        ({"prompt": None, "messages": [{"content": "x"}]}, "messages[0].role"),
        ({"prompt": None, "messages": [{"role": "robot"}]}, "messages[0].role"),
        (
            {"prompt": None, "messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": float("inf")}, "top_p"),
        ({"top_p": 1.1}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"1000000": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        ({"logit_bias": {"1": float("-inf")}}, "logit_bias.1"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"stop": ["\udc00"]}, "stop[0]"),
        ({"metadata": {"a": "x" * 17_000}}, "metadata"),
        ({"metadata": {"\ud800": 1}}, "metadata"),
        ({"metadata": []}, "metadata"),
        ({"priority": "urgent"}, "priority"),
        ({"timeout": 0}, "timeout"),
        ({"stream": "yes"}, "stream"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_field_is_a_400_that_names_it(http, fields, param):
    response = http.post("/v1/jobs", content=json.dumps({"prompt": "hi"} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert param.partition("[")[0].partition(".")[0] in error["message"]
    assert error.keys() == {"message", "type", "code", "param"}
    assert len(error["message"]) < 300


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"prompt=hi",
        b"\xff\xfe\xfd",
        b"[" * 10**5,
        b'{"a":' * 99 + b"1" + b"}" * 99,
    ],
    ids=lambda body: ascii(body[:12]),
)
def test_a_body_that_is_no_usable_object_is_a_400(http, body):
    response = http.post("/v1/jobs", content=body)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


def test_an_unknown_field_gets_the_nearest_name(http):
    error = http.post("/v1/jobs", json={"prompt": "hi", "max_token": 5}).json()["error"]
    assert error["message"] == "'max_token' is not a field. Did you mean 'max_tokens'?"


def test_a_job_beyond_the_context_is_refused_with_both_numbers(http):
    error = http.post("/v1/jobs", json={"prompt": [5] * 8000, "max_tokens": 193}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert all(number in error["message"] for number in ("8000", "193", "8192"))
    assert http.run([5] * 8190)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("prompt", [[5] * 8192, "x" * 900_000, "x" * 1_000_001], ids=len)
def test_a_prompt_that_leaves_no_room_is_never_cut(http, prompt):
    error = http.post("/v1/jobs", json={"prompt": prompt}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_over_the_limit_is_a_413(http, is_chunked):
    body = PLAIN + b" " * (MAX_BODY_BYTES + 2**16)
    response = http.post("/v1/jobs", content=iter([body]) if is_chunked else body)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (lambda: b"\xef\xbb\xbf" + PLAIN, "application/json"),
        (lambda: PLAIN.decode().encode("utf-16"), "application/json"),
        (lambda: PLAIN, "application/x-www-form-urlencoded"),
        (lambda: PLAIN, None),
        (lambda: PLAIN, "application/json; charset=utf-8"),
        (lambda: iter([PLAIN[:5], PLAIN[5:]]), "application/json"),
    ],
)
def test_a_body_is_read_however_it_is_sent(http, content, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    job = http.post("/v1/jobs", content=content(), headers=headers).json()
    assert http.result(job["id"])["text"] == undisturbed("hi", 3)


def test_null_is_as_good_as_leaving_a_field_out(http):
    body = dict.fromkeys(JobRequest.model_fields) | {"prompt": "hi", "max_completion_tokens": 3.0}
    assert http.run(**body)["text"] == undisturbed("hi", 3)


@pytest.mark.parametrize(
    ("stop", "kept"), [("a", ["a"]), (["a", "b"], ["a", "b"]), ([], []), ([""], [])]
)
def test_stop_may_be_a_string_or_a_list(spec_of, stop, kept):
    assert spec_of(prompt="hi", stop=stop).stop == kept


def test_a_chat_gets_one_bos_and_takes_parts_and_the_developer_role(spec_of):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "be", "name": None},
        {"role": "user", "content": parts},
    ]
    prompt = spec_of(messages=messages).prompt
    assert (prompt[0], prompt.count(BOS_ID)) == (BOS_ID, 1)
    assert TOKENIZER.decode(prompt) == "system\nbe\nuser\none\ntwo\nassistant\n"
    assert spec_of(prompt="hi").prompt.count(BOS_ID) == 1


def test_every_sampling_field_reaches_the_spec(spec_of):
    fields = {
        "min_tokens": 1,
        "temperature": 0.5,
        "top_p": 0.6,
        "top_k": 7,
        "min_p": 0.1,
        "seed": 2**64 - 1,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "repetition_penalty": 1.4,
        "ignore_eos": True,
        "logprobs": 2,
    }
    spec = spec_of(prompt=[3.0, 4], logit_bias={"9": -2}, **fields)
    assert {name: getattr(spec, name) for name in fields} == fields
    assert (spec.prompt, spec.logit_bias) == ([3, 4], {9: -2})


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": [1] * 1000}] * 1000},
        {"prompt": ["x"] * 1000},
        {"logit_bias": {f"x{n}": 1 for n in range(1000)}},
    ],
    ids=lambda body: next(iter(body)),
)
def test_a_thousand_bad_items_cost_no_more_than_one(body):
    with pytest.raises(ValidationError) as failure:
        JobRequest.model_validate(body)
    assert failure.value.error_count() <= 2


def test_a_huge_key_over_many_items_is_refused_briefly(http):
    for body in ({"k" * 4_000_000: [None] * 500_000}, {f"k{n}": 1 for n in range(1001)}):
        response = http.post("/v1/jobs", json=body)
        assert (response.status_code, len(response.content) < 1000) == (400, True)
