"""What coding agents send to OpenAI's routes."""

import json

import pytest
from openai.types.chat import ChatCompletion

from tests.scripted_worker import say
from tests.web.dialects.openai.clients import EVENT, WEATHER, frames, refusal, saying, user

PATCH = 'Add "é" 😀\n\tto C:\\a'
EDIT = {"name": "edit", "description": "Edits."}
LARK = {"syntax": "lark", "definition": 'start: "Add" /.+/'}
SPACE = {
    "type": "namespace",
    "name": "met",
    "description": "The met office.",
    "tools": [{"type": "function", **WEATHER}, {"type": "custom", "name": "note"}],
}
TOOLS = [SPACE, {"type": "custom", **EDIT, "format": {"type": "grammar", **LARK}}]
CALLS = [("met.weather", {"city": "Oslo"}), ("edit", {"input": PATCH}), ("met.note", {"input": ""})]
ITEMS = [
    {
        "type": "function_call",
        "namespace": "met",
        "name": "weather",
        "arguments": '{"city": "Oslo"}',
    },
    {"type": "custom_tool_call", "name": "edit", "input": PATCH},
    {"type": "custom_tool_call", "namespace": "met", "name": "note", "input": ""},
]


def calling(calls):
    written = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in written)


def test_calls_to_namespaces_and_custom_tools_come_back_in_their_form(families):
    asked = {"model": "hermes", "input": say(calling(CALLS)), "tools": TOOLS}
    streamed = families.post("/v1/responses", json=asked | {"stream": True})
    assert streamed.headers["X-Schema-Loosened"] == "edit#/format"
    events = [EVENT.validate_python(each, strict=True).to_dict() for each in frames(streamed)]
    output = events[-1]["response"]["output"]
    own = [{k: v for k, v in e.items() if k not in ("id", "call_id", "status")} for e in output]
    assert own == ITEMS
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert (len(deltas) > 5, "".join(deltas)) == (True, PATCH)

    results = [
        {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "Done."}
        for each in output
    ]
    as_functions = [
        {"type": "function_call", "call_id": e["call_id"], "name": n, "arguments": json.dumps(a)}
        for e, (n, a) in zip(output, CALLS, strict=True)
    ]
    counts = {
        families.post("/v1/responses/input_tokens", json=asked | more).json()["input_tokens"]
        for more in (
            {"input": results, "previous_response_id": events[0]["response"]["id"]},
            {"input": [*user(asked["input"]), *output, *results]},
            {"input": [*user(asked["input"]), *as_functions, *results]},
        )
    }
    assert len(counts) == 1


def test_tools_that_an_item_adds_are_offered_from_then_on(families):
    added = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    first = families.post("/v1/responses", json={"model": "hermes", "input": [added, *saying("a")]})
    asked = {"model": "hermes", "input": say(calling(CALLS[:1]))}
    second = families.post(
        "/v1/responses", json=asked | {"previous_response_id": first.json()["id"]}
    )
    assert second.json()["output"][0].items() >= ITEMS[0].items()


def test_a_chat_completion_takes_custom_tools_too(families):
    tools = [{"type": "custom", "custom": EDIT | {"format": {"type": "grammar", "grammar": LARK}}}]
    asked = {"model": "hermes", "messages": saying(calling(CALLS[1:2])), "tools": tools}
    plain = families.post("/v1/chat/completions", json=asked)
    [call] = ChatCompletion.model_validate(plain.json(), strict=True).choices[0].message.tool_calls
    assert (call.custom.name, call.custom.input) == ("edit", PATCH)
    assert plain.headers["X-Schema-Loosened"] == "edit#/format"
    chunks = frames(families.post("/v1/chat/completions", json=asked | {"stream": True}))[:-1]
    parts = [part for each in chunks for part in each["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(part["custom"]["input"] for part in parts) == PATCH

    asked["messages"] += [plain.json()["choices"][0]["message"]]
    tokens = families.post("/tokenize", json=asked).json()["tokens"]
    prompt = families.post("/detokenize", json={"model": "hermes", "tokens": tokens}).json()
    assert "must fit this lark grammar" in prompt["prompt"]
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in prompt["prompt"]


def test_hosted_tools_are_left_out_and_named_unless_one_is_demanded(families):
    asked = {"model": "hermes", "input": "a", "max_output_tokens": 3, "tools": [SPACE]}
    hosted = asked | {"tools": [{"type": "web_search"}, SPACE, {"type": "mcp"}]}
    own, both = (families.post("/v1/responses", json=each) for each in (asked, hosted))
    assert both.headers["X-Tools-Left-Out"] == "mcp, web_search"
    assert "X-Tools-Left-Out" not in own.headers
    for name in ("tools", "usage"):
        assert both.json()[name] == own.json()[name]
    demanded = families.post("/v1/responses", json=hosted | {"tool_choice": {"type": "web_search"}})
    assert refusal(demanded)["param"].startswith("tool_choice")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": user("x" * 8160), "max_tokens": 32000}),
        ("chat/completions", {"messages": user("x" * 8160), "max_completion_tokens": 100}),
        ("completions", {"prompt": "x" * 8180, "max_tokens": 32000}),
        ("responses", {"input": "x" * 8160, "max_output_tokens": 32000}),
    ],
)
def test_a_limit_beyond_the_context_means_the_rest_of_it(http, path, body):
    assert http.post(f"/v1/{path}", json=body).json()["usage"]["total_tokens"] == 8192


def test_a_limit_beyond_the_context_makes_truncation_drop_no_turn_that_fits(http):
    chat = [*user("a"), {"role": "assistant", "content": "b"}, *saying("c")]
    body = {"messages": chat, "max_tokens": 32000, "truncation": "auto"}
    answer = http.post("/v1/chat/completions", json=body)
    assert http.job(answer.headers["X-Job-Id"])["dropped_turns"] == 0


def test_prewarm_computes_the_prompt_and_answers_nothing(http, client):
    asked = {"model": "scripted", "input": "a", "prompt_cache_options": {"prewarm": True}}
    response = client.responses.create(**asked)
    assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 0)
    assert http.job(f"job_{response.id[-40:]}")["usage"]["completion_tokens"] == 1
    events = [each.type for each in client.responses.create(**asked, stream=True)]
    assert events == ["response.created", "response.completed"]


def test_a_chat_completion_is_read_again_by_its_id(http, client):
    asked = {"model": "scripted", "messages": user("a"), "max_tokens": 3}
    for n in (1, 3):
        made = client.chat.completions.create(**asked, n=n)
        assert client.chat.completions.retrieve(made.id) == made
    unstored = client.chat.completions.create(**asked, store=False).id
    for other in (unstored, http.submit("a", max_tokens=1), "chatcmpl-1"):
        error = refusal(http.get(f"/v1/chat/completions/{other}"), 404)
        assert error["code"] == "chat_completion_not_found"

    body = {"messages": user("[hold:1]"), "stream": True}
    with http.stream("POST", "/v1/chat/completions", json=body) as running:
        path = f"/v1/chat/completions/chatcmpl-{running.headers['X-Job-Id'][4:]}"
        assert refusal(http.get(path), 409)["code"] == "not_ended"
    assert refusal(http.get(path, params={"wait": 30}), 422)["code"] == "job_cancelled"
