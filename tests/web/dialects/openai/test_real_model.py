"""What only a real engine can show: grammars, and the probabilities of a prompt."""

import json
from typing import Literal

import pytest
from jsonschema import validate
from pydantic import BaseModel
from tokenizers import AddedToken

from benchmarks.rig import wait_for
from tests import batching
from tests.deployment import Deployment
from tests.tiny_models import EOS_ID, byte_level_tokenizer, save_tiny_model
from tests.web.dialects.openai import templates
from tests.web.dialects.openai.clients import (
    CHAT_TOOLS,
    RESPONSE_TOOLS,
    WEATHER,
    client_of,
    frames,
    user,
)

pytestmark = pytest.mark.real_worker

ANSWER_NOW = {"reasoning_effort": "none", "max_tokens": 400, "seed": 1}
# A model with random weights would otherwise make call after call.
SOON = {"logit_bias": {str(EOS_ID): 100}}


class Pet(BaseModel):
    tame: bool
    kind: Literal["cat", "dog"]


@pytest.fixture(scope="module")
def real(redis_program, tmp_path_factory):
    """Two workers of a Hermes model whose tags are tokens, two of them special."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>"])
    options = {"context": 8192, "chat_template": templates.HERMES, "tokenizer": tokenizer}
    folder = save_tiny_model(tmp_path_factory.mktemp("hermes"), **options)
    with Deployment() as own:
        own.redis()
        api = own.api()
        own.workers = [own.real_worker(folder, "--name", "m") for _ in "ab"]
        own.http, own.tag = own.client(api).until_ready(), tokenizer.token_to_id
        with client_of(own.http) as own.openai:
            yield own


@pytest.mark.slow
def test_the_clients_parse_calls_give_instances_of_the_schema(real):
    chat = real.openai.chat.completions.parse(
        model="m", messages=user("hi"), response_format=Pet, n=4, **ANSWER_NOW
    )
    assert all(isinstance(choice.message.parsed, Pet) for choice in chat.choices)
    assert chat.choices[0].message.content.startswith('{"tame": ')
    response = real.openai.responses.parse(
        model="m", input="hi", text_format=Pet, reasoning={"effort": "none"}
    )
    assert isinstance(response.output_parsed, Pet)


def test_json_object_gives_an_object_on_every_route(real):
    shape = {"response_format": {"type": "json_object"}, "logit_bias": {str(real.tag("}")): 100}}
    assert json.loads(real.http.run("hi", **shape)["text"]) == {}
    completion = real.http.post("/v1/completions", json={"prompt": "hi", **shape}).json()
    assert json.loads(completion["choices"][0]["text"]) == {}
    generated = real.http.post("/v2/models/m/generate", json={"text_input": "hi", **shape}).json()
    assert generated["text_output"] == "hi{}"


@pytest.mark.slow
def test_a_strict_answer_that_breaks_a_loosened_keyword_is_an_error_on_every_route(real):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    schema = {"type": "object", "properties": {"a": twins | {"uniqueItems": True}}}
    named = {"name": "n", "schema": schema | {"required": ["a"]}, "strict": True}
    shape = {"response_format": {"type": "json_schema", "json_schema": named}}
    function = {"name": "n", "parameters": named["schema"], "strict": True}
    tool, chat = {"type": "function", "function": function}, {"messages": user("hi"), **ANSWER_NOW}
    response = {"input": "hi", "text": {"format": {"type": "json_schema", **named}}}
    response["reasoning"], cause = {"effort": "none"}, "breaks its strict schema: at #/a"
    for path, body in [
        ("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": tool}),
        ("/v1/completions", {"prompt": "hi", "max_tokens": 99, **shape}),
        ("/v2/models/m/generate", {"text_input": "hi", **shape}),
    ]:
        answer = real.http.post(path, json=body)
        assert (answer.is_success, cause in answer.text) == (False, True), answer.text
    streamed = real.http.post("/v1/chat/completions", json=chat | shape | {"stream": True}).text
    assert (cause in streamed, "[DONE]" in streamed) == (True, False)
    assert real.http.post("/v1/responses", json=response).json()["status"] == "failed"
    for endpoint, body in [("/v1/jobs", {"prompt": "hi", **shape}), ("/v1/responses", response)]:
        batch_id = batching.create(real.http, batching.lines_of([body]), endpoint)
        output, (error,) = batching.each_once(real.http, batching.ended(real.http, batch_id), 1)
        assert (output, cause in json.dumps(error)) == ([], True)


def test_a_schema_binds_the_answer_and_not_the_reasoning(real):
    bias = {str(real.tag("<think>")): 100, str(real.tag("</think>")): 4}
    chat = real.openai.chat.completions.parse(
        model="m", messages=user("hi"), response_format=Pet, logit_bias=bias, n=4, seed=1
    )
    assert all(isinstance(choice.message.parsed, Pet) for choice in chat.choices)
    assert any(getattr(choice.message, "reasoning", None) for choice in chat.choices)


def test_a_required_or_named_call_is_made_even_by_random_weights(real):
    asked = {
        "model": "m",
        "messages": user("hi"),
        "tools": CHAT_TOOLS,
        "n": 8,
        **ANSWER_NOW,
        **SOON,
    }
    for choice, names in [("required", {"weather", "clock"}), (CHAT_TOOLS[0], {"weather"})]:
        shown = real.openai.chat.completions.create(**asked, tool_choice=choice)
        assert {each.finish_reason for each in shown.choices} == {"tool_calls"}
        for call in (each.message.tool_calls[0].function for each in shown.choices):
            assert call.name in names
            schema = WEATHER["parameters"] if call.name == "weather" else {"const": {}}
            validate(json.loads(call.arguments), schema)
    [call] = real.openai.responses.create(
        model="m",
        input="hi",
        tools=RESPONSE_TOOLS,
        tool_choice={"type": "function", "name": "clock"},
        reasoning={"effort": "none"},
    ).output
    assert (call.name, call.arguments) == ("clock", "{}")


def test_with_auto_a_strict_tool_binds_the_call_once_the_model_opens_one(real):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    asked = {"model": "m", "messages": user("hi"), "tools": tools, "parallel_tool_calls": False}
    eager = {str(real.tag("<tool_call>")): 100}
    [choice] = real.openai.chat.completions.create(**asked, **ANSWER_NOW, logit_bias=eager).choices
    [call] = choice.message.tool_calls
    validate(json.loads(call.function.arguments), WEATHER["parameters"])
    [choice] = real.openai.chat.completions.create(**asked, **ANSWER_NOW, **SOON).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


def test_echo_scores_a_prompt_as_the_model_scored_it_when_it_wrote_it(real):
    def complete(**fields):
        body = {"temperature": 0, "logprobs": 2, "echo": True, **fields}
        return real.http.post("/v1/completions", json=body)

    prompt = "the café cat"
    made = complete(prompt=prompt, max_tokens=6)
    table = made.json()["choices"][0]["logprobs"]
    assert (table["token_logprobs"][0], table["top_logprobs"][0]) == (None, None)
    assert table["text_offset"][:2] == [0, 0]
    assert table["text_offset"][table["tokens"].index(" cat")] == prompt.index(" cat")
    chunks = frames(complete(prompt=prompt, max_tokens=6, stream=True))[:-2]
    assert [t for c in chunks for t in c["choices"][0]["logprobs"]["tokens"]] == table["tokens"]

    written = [each["token_id"] for each in real.http.events(made.headers["X-Job-Id"])[:-1]]
    scored = complete(
        prompt=byte_level_tokenizer().encode(prompt).ids + written, max_tokens=0
    ).json()
    again = scored["choices"][0]["logprobs"]
    assert again["token_logprobs"][1:] == pytest.approx(table["token_logprobs"][1:], abs=1e-4)
    assert scored["usage"]["completion_tokens"] == 0


def test_the_extras_of_vllm_reach_the_engine_and_cached_tokens_are_counted(real):
    def usage(**extras):
        asked = {"model": "m", "messages": user("the cat " * 40), "max_tokens": 9, **SOON}
        return real.openai.chat.completions.create(**asked, extra_body=extras).usage

    assert usage().completion_tokens == 1
    assert usage(ignore_eos=True).completion_tokens == 9
    assert usage(min_tokens=4).completion_tokens == 5
    # Each worker has its own cache, so one of three calls meets a warm one.
    assert max(usage().prompt_tokens_details.cached_tokens for _ in range(3)) > 64
    extras = {"top_k": 3, "min_p": 0.1, "repetition_penalty": 1.2}
    made = real.http.post("/v1/completions", json={"prompt": "a", **extras})
    assert real.http.job(made.headers["X-Job-Id"])["request"].items() >= extras.items()


@pytest.mark.slow
def test_output_validates_after_a_takeover_in_its_middle(real):
    """It kills a worker, so it comes last."""
    wait_for(lambda: len(real.http.workers()) == 2)
    schema = {
        "type": "array",
        "items": {"enum": ["é", 1, None]},
        "minItems": 500,
        "maxItems": 500,
    }
    job = real.http.submit(
        "hi", response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    real.http.until_tokens(job, 10)
    running_on = real.http.job(job)["worker"]
    next(each for each in real.workers if each.id == running_on).kill()
    ended = real.http.result(job)
    assert [each["tokens"] > 0 for each in ended["attempt_history"]] == [True, True]
    validate(json.loads(ended["text"]), schema)
