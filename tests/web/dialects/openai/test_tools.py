import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.scripted_worker import TOKENIZER, say, scripted_model
from tests.web.dialects.openai import templates
from tests.web.dialects.openai.clients import (
    CHAT_TOOLS,
    RESPONSE_TOOLS,
    frames,
    refusal,
    response_events,
    saying,
    user,
)
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.dialects.openai.chat.request import ChatRequest
from tokenspool.web.dialects.openai.responses.items import as_messages
from tokenspool.web.http.services.models import ServedModel

PATH = "/v1/chat/completions"
CALLS = [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
SAID = {
    "hermes": "<think>\nhm\n</think>\n\nLet me look.\n"
    + "\n".join(
        f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in CALLS
    ),
    "llama": "; ".join(f'{{"name": "{n}", "parameters": {a}}}' for n, a in CALLS),
    "thinker": '</think><tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}, '
    '{"name": "clock", "arguments": {}}]</tool_call>',
    "xml": "<tool_call>weather\n<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
    "<tool_call>clock</tool_call>",
}


@pytest.mark.parametrize("model", SAID)
def test_chat_calls_come_back_parsed_plain_and_streamed(families, families_client, model):
    asked = {"model": model, "messages": saying(SAID[model]), "tools": CHAT_TOOLS}
    plain = ChatCompletion.model_validate(families.post(PATH, json=asked).json(), strict=True)
    for chunk in frames(families.post(PATH, json=asked | {"stream": True}))[:-1]:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    with families_client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for choice in (plain.choices[0], streamed.choices[0]):
        calls = choice.message.tool_calls
        assert [(each.function.name, each.function.arguments) for each in calls] == CALLS
        assert len({each.id for each in calls}) == 2
        assert choice.finish_reason == "tool_calls"
        assert (choice.message.content or "") == ("Let me look." if model == "hermes" else "")


@pytest.mark.parametrize("model", SAID)
def test_response_calls_come_back_parsed_and_can_be_answered(families, families_client, model):
    asked = {"model": model, "input": say(SAID[model]), "tools": RESPONSE_TOOLS}
    events = response_events(families.post("/v1/responses", json=asked | {"stream": True}))
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    with families_client.responses.stream(**asked) as stream:
        first = stream.get_final_response()
    *before, one, two = first.output
    assert [item.type for item in before] == (["reasoning", "message"] if model == "hermes" else [])
    assert [(one.name, one.arguments), (two.name, two.arguments)] == CALLS

    closing = "</think>" if model == "thinker" else ""
    result = {
        "type": "function_call_output",
        "call_id": one.call_id,
        "output": say(closing + "Cold."),
    }
    create = families_client.responses.create
    chained = create(**asked | {"input": [result]}, previous_response_id=first.id)
    resent = create(**asked | {"input": [*user(asked["input"]), *done, result]})
    assert chained.output_text == resent.output_text == "Cold."
    assert chained.usage.input_tokens == resent.usage.input_tokens
    items = families_client.responses.input_items.list(chained.id, order="asc")
    assert [each.type for each in items][-3:] == [*["function_call"] * 2, "function_call_output"]


@pytest.mark.parametrize(("model", "text"), [("hermes", "<think>\nab\n"), ("thinker", "ab\n")])
def test_reasoning_comes_apart_from_the_answer(families_client, model, text):
    asked = {"model": model, "messages": saying(f"{text}</think>\n\nyes")}
    shown = families_client.chat.completions.create(**asked)
    message = shown.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("ab", "ab", "yes")
    assert (
        0 < shown.usage.completion_tokens_details.reasoning_tokens < shown.usage.completion_tokens
    )
    chunks = families_client.chat.completions.create(**asked, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert "".join(each.get("reasoning_content", "") for each in deltas) == "ab"
    assert "".join(each.get("content", "") for each in deltas) == "yes"
    response = families_client.responses.create(model=model, input=asked["messages"])
    assert (response.output[0].content[0].text, response.output_text) == ("ab", "yes")


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_can_be_turned_off_through_the_template(families, fields):
    asked = {"model": "hermes", "messages": saying("<think>a</think>b"), **fields}
    [choice] = families.post(PATH, json=asked).json()["choices"]
    assert choice["message"]["content"] == "<think>a</think>b"


@pytest.mark.parametrize(
    ("tools", "choice", "param"),
    [
        ([], "required", "tool_choice"),
        (CHAT_TOOLS[:1], CHAT_TOOLS[1], "tool_choice"),
        (CHAT_TOOLS * 2, "auto", "tools"),
        (
            [{"type": "function", "function": {"name": "f", "parameters": {"not": {}}}}],
            "required",
            "tools",
        ),
        ([{"type": "function", "function": {"name": 'a"b'}}], "auto", "tools[0].function.name"),
    ],
)
def test_tools_that_make_no_sense_are_a_400(families, tools, choice, param):
    asked = {"model": "hermes", "messages": user("hi"), "tools": tools, "tool_choice": choice}
    assert refusal(families.post(PATH, json=asked))["param"] == param


@pytest.mark.parametrize("template", [templates.HERMES, templates.LLAMA, templates.THINKER])
def test_the_prompt_has_the_tools_the_earlier_calls_and_their_results(template):
    called = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}
    history = [
        *user("hi"),
        {"role": "assistant", "content": None, "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "1", "content": "Sunny"},
    ]
    asked = ChatRequest.read({"messages": history, "tools": CHAT_TOOLS, "tool_choice": "required"})
    messages = [each.for_template() for each in asked.messages]
    model = ServedModel("queue", scripted_model(template=template), 8192)
    prompt = TOKENIZER.decode(plan_turn(model, messages, asked.tool_set(), None, {}).prompt)
    for part in ("The weather in a city", json.dumps({"city": "Lima"}), "Sunny"):
        assert prompt.count(part) == 1


def test_the_items_of_one_turn_become_one_message():
    items = [
        {"type": "reasoning", "content": [{"text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"text": "Wait."}]},
        *[{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}] * 2,
    ]
    [message] = as_messages(items)
    assert (message["reasoning_content"], message["content"]) == ("hm", "Wait.")
    assert len(message["tool_calls"]) == 2


def test_a_stop_string_inside_arguments_is_shown_as_cut_short(families):
    asked = {"model": "xml", "stop": ["sl"]}
    chat = asked | {"messages": saying(SAID["xml"]), "tools": CHAT_TOOLS}
    assert families.post(PATH, json=chat).json()["choices"][0]["finish_reason"] == "length"
    response = asked | {"input": say(SAID["xml"]), "tools": RESPONSE_TOOLS}
    shown = families.post("/v1/responses", json=response).json()
    assert (shown["status"], shown["output"][-1]["status"]) == ("incomplete", "incomplete")
