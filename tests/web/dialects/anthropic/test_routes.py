import importlib

import pytest
from pydantic import TypeAdapter

from tests.scripted_worker import say, undisturbed
from tests.web.dialects.openai.clients import WEATHER, frames, refusal, saying, user

pytestmark = pytest.mark.slow

PATH = "/v1/messages"
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [
    {
        "name": "weather",
        "description": WEATHER["description"],
        "input_schema": WEATHER["parameters"],
    },
    {"name": "clock", "input_schema": {"type": "object"}, **CACHED},
]
CALLS = [("weather", {"city": "Oslo"}), ("clock", {})]
TURN = (
    "<think>\nhm\n</think>\n\nLet me look.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def anthropic():
    """Its import takes seconds, which every process that collects these tests would pay."""
    return importlib.import_module("anthropic")


@pytest.fixture(scope="module")
def client(anthropic, families):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    where = {"base_url": families.url, "api_key": "unused", "timeout": 60, "max_retries": 0}
    with anthropic.Anthropic(**where, http_client=transport) as made:
        yield made


def both_ways(families, client, **asked):
    """The message, after checking that its stream is the same and that both fit the package."""
    asked = {"model": "hermes", "max_tokens": 500} | asked
    types = importlib.import_module("anthropic.types")
    events = TypeAdapter(types.RawMessageStreamEvent)
    plain = types.Message.model_validate(families.post(PATH, json=asked).json(), strict=True)
    for event in frames(families.post(PATH, json=asked | {"stream": True})):
        assert event["type"] == "ping" or events.validate_python(event, strict=True)
    with client.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()

    def gist(message):
        own = {"id": True, "content": {"__all__": {"id", "signature", "parsed_output"}}}
        return message.model_dump(exclude=own, exclude_none=True)

    assert gist(streamed) == gist(plain)
    return streamed


def test_a_message_is_a_job_and_the_defaults_of_agents_are_taken(families, client):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: 1"},
        {"type": "text", "text": "Be brief.", **CACHED},
    ]
    document = {"type": "document", "source": {"type": "text", "data": "a"}}
    asked = {
        "model": "hermes",
        "system": system,
        "messages": user([document, {"type": "text", "text": "b", **CACHED}]),
        "thinking": {"type": "adaptive"},
        "betas": ["context-management-2025-06-27"],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    raw = client.beta.messages.with_raw_response.create(
        **asked, max_tokens=3, metadata={"user_id": "u"}, service_tier="auto"
    )
    message, job = raw.parse(), families.job(raw.headers["X-Job-Id"])
    prompt = "system\nBe brief.\nuser\na\nb\nassistant\n"
    assert message.content[0].text.strip() == undisturbed(prompt, 3).strip()
    assert (message.stop_reason, job["metadata"]) == ("max_tokens", {"user_id": "u"})
    counted = client.beta.messages.count_tokens(**asked).input_tokens
    assert counted == message.usage.input_tokens == job["usage"]["prompt_tokens"]


def test_thinking_and_calls_come_as_blocks_and_are_taken_back(families, client):
    asked = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = both_ways(families, client, messages=saying(TURN), **asked)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("hm", "Let me look.", "tool_use")
    assert thought.signature
    assert [(each.name, each.input) for each in calls] == CALLS

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "down", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": calls[1].id,
            "content": [{"type": "text", "text": "9"}],
        },
    ]
    chat = [*saying(TURN), {"role": "assistant", "content": first.content}, *user(results)]
    second = client.messages.create(model="hermes", max_tokens=4, messages=chat, **asked)
    tools = [
        {"type": "function", "function": each}
        for each in (WEATHER, {"name": "clock", "parameters": {"type": "object"}})
    ]
    same = [
        *saying(TURN),
        families.job(f"job_{first.id[-40:]}")["message"],
        {"role": "tool", "tool_call_id": calls[0].id, "content": "Error: down"},
        {"role": "tool", "tool_call_id": calls[1].id, "content": "9"},
    ]
    counted = families.post("/tokenize", json={"model": "hermes", "messages": same, "tools": tools})
    assert second.usage.input_tokens == counted.json()["count"]


def calling(client, call, **more):
    chat = saying(f"<tool_call>\n{call}\n</tool_call>")
    asked = {"model": "hermes", "max_tokens": 900, "messages": chat, "tools": TOOLS}
    return client.messages.create(**asked, **more)


@pytest.mark.parametrize(
    "arguments",
    ['{"a": Oslo}', '{"a": "\\ud83d"}', '{"a": %s}' % ("[" * 300 + "]" * 300)],
    ids=["no JSON", "half a character", "too deep"],
)
def test_arguments_that_are_no_input_come_back_as_text_unless_cut_off(client, arguments):
    call = f'{{"name": "clock", "arguments": {arguments}}}'
    whole, cut = calling(client, call), calling(client, call, stop_sequences=["}"])
    assert [each.input for each in whole.content] == [{"INVALID_JSON": arguments}]
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_call_whose_name_no_answer_could_hold_is_text(client):
    message = calling(client, '{"arguments": {}, "name": "\\ud83d"}')
    assert [each.type for each in message.content] == ["text"]


def test_the_packages_tool_runner_and_threads_work_with_their_defaults(anthropic, client):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tell the weather."""
        return say(f"Rain in {city}.")

    asked = {"model": "llama", "max_tokens": 500, "tools": [weather], "max_iterations": 2}
    call = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    runner = client.beta.messages.tool_runner(**asked, messages=saying(call))
    assert runner.until_done().content[0].text == "Rain in Oslo."

    thread = client.beta.messages.thread(model="llama", max_tokens=2)
    counts = [thread.send(*user("a")).usage.input_tokens for _ in range(3)]
    assert counts[0] < counts[1] < counts[2]


@pytest.mark.parametrize(
    ("said", "fields", "text", "reason", "sequence"),
    [
        ("é ok", {"stop_sequences": ["no"]}, "é ok", "end_turn", None),
        ("a b é the end", {"stop_sequences": ["end", "é the"]}, "a b ", "stop_sequence", "é the"),
        ("xyz", {"max_tokens": 2}, "xy", "max_tokens", None),
        ("", {}, "", "end_turn", None),
        ("hm</think>Yes.", {"model": "thinker"}, "Yes.", "end_turn", None),
        (
            "no</think>Hi",
            {"model": "thinker", "stop_sequences": ["no", "x" * 20]},
            "Hi",
            "end_turn",
            None,
        ),
        (
            "so, no</think>\n\nA\nno",
            {"model": "thinker", "stop_sequences": ["so, no", "\n"]},
            "A",
            "stop_sequence",
            "\n",
        ),
    ],
)
def test_a_message_says_why_it_stopped(families, client, said, fields, text, reason, sequence):
    message = both_ways(families, client, messages=saying(said), **fields)
    assert [each.text for each in message.content] == [text]
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_a_result_that_has_failed_reads_as_an_error(families):
    def counted(content, **more):
        result = {"type": "tool_result", "tool_use_id": "a", "content": content, **more}
        return families.post(
            f"{PATH}/count_tokens", json={"model": "hermes", "messages": user([result])}
        )

    assert counted("down", status="failed").json() == counted("Error: down").json()
    assert counted("down", status="completed").json() == counted("down").json()
    assert "status" in refusal(counted("down", status="running"))["message"]


def test_max_tokens_beyond_the_context_ends_at_the_context(client):
    message = client.messages.create(model="llama", max_tokens=32000, messages=user("x" * 8170))
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 8192


def test_a_last_message_of_the_assistant_is_continued(client):
    chat = [*user("a"), {"role": "assistant", "content": "Once"}]
    message = client.messages.create(model="llama", max_tokens=2, messages=chat)
    assert message.content[0].text == undisturbed("user\na\nassistant\nOnce", 2)


def test_a_job_that_fails_raises_plain_and_streamed(anthropic, client):
    asked = {"model": "llama", "max_tokens": 9, "messages": user("[fail:2]")}
    with pytest.raises(anthropic.UnprocessableEntityError, match="as scripted"):
        client.messages.create(**asked)
    with pytest.raises(anthropic.APIStatusError, match="as scripted"):
        list(client.messages.create(**asked, stream=True))


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"messages": user([{"type": "image"}])}, 400, "messages[0].content[0]"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, 400, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, 400, "there are no tools"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_1"}]}}, 400, "edits[0].type"),
        ({"messages": user("x" * 9000)}, 400, "prompt is too long"),
        ({"model": "claude"}, 404, "These are: "),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_the_cause(
    anthropic, families, fields, status, words
):
    response = families.post(PATH, json={"model": "hermes", "messages": user("a")} | fields)
    assert words in refusal(response, status)["message"]
    anthropic.types.ErrorResponse.model_validate(response.json(), strict=True)


def test_max_tokens_of_0_computes_the_prompt_and_answers_nothing(families, client):
    message = both_ways(families, client, messages=user("a"), max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    job = families.job(f"job_{message.id[-40:]}")
    assert (job["status"], job["usage"]["completion_tokens"]) == ("completed", 1)
    assert message.usage.input_tokens == job["usage"]["prompt_tokens"]
    assert message.usage.output_tokens == 0


def test_a_server_s_tool_beside_the_client_s_is_left_out_and_named(families):
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    asked = {"model": "hermes", "messages": user("a"), "max_tokens": 3}
    both, own = (families.post(PATH, json=asked | {"tools": each}) for each in (tools, TOOLS))
    assert both.headers["X-Tools-Left-Out"] == "web_search_20250305"
    assert both.json()["content"] == own.json()["content"]
