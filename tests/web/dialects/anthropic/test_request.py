"""The system messages of a chat, as Anthropic's types describe them."""

import pytest

from tests.scripted_worker import TOKENIZER, scripted_model
from tests.web.dialects.openai.clients import user
from tokenspool.web.dialects.anthropic.request import MessagesRequest
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.services.models import ServedModel

TEMPLATE = (
    "{{ reasoning_effort }}|{% for tool in tools or [] %}{{ tool.function.name }},{% endfor %}"
    "{% for message in messages %}|{{ message.content }}{% endfor %}"
)
MODEL = ServedModel("queue", scripted_model(template=TEMPLATE), 10_000)
ANSWER = {"role": "assistant", "content": "A"}


def system(**fields):
    return {"role": "system", **fields}


def tool(name):
    return {"name": name, "input_schema": {"type": "object"}}


def prompt(*messages, **fields):
    asked = MessagesRequest.read({"messages": list(messages), **fields})
    return TOKENIZER.decode(asked.plan(MODEL, "").prompt)


def test_a_system_message_with_clear_at_is_shown_until_the_user_s_next():
    first = [*user("Q"), system(content="S", clear_at="next_user_message")]
    assert prompt(*first) == "||Q|S"
    assert prompt(*first, ANSWER, *user("R")) == "||Q|A|R"
    assert prompt(*user("Q"), system(content="S", clear_at="never"), *user("R")) == "||Q|S|R"


def test_the_last_output_config_of_a_system_message_sets_the_effort():
    low, high = (system(output_config={"effort": each}) for each in ("low", "high"))
    chat = [high, *user("Q"), ANSWER, low, *user("R")]
    assert prompt(*chat, output_config={"effort": "max"}) == "low||Q|A|R"


def test_a_system_message_adds_and_removes_tools():
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    defined = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": tool("c")},
    }
    changes = [change("removal", "a"), change("removal", "b"), change("addition", "b"), defined]
    asked = {"messages": [*user("Q"), system(content=changes)], "tools": [tool("a"), tool("b")]}
    assert [each.name for each in MessagesRequest.read(asked).tool_set().offered] == ["b", "c"]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (system(output_config={}), "needs content"),
        (system(output_config={"effort": "low"}), "none of them has any content"),
        ({"role": "user", "content": "Q", "clear_at": "never"}, "Only a system message"),
    ],
)
def test_a_message_that_the_types_forbid_is_refused(message, words):
    with pytest.raises(ApiError) as caught:
        prompt(message)
    assert words in caught.value.message
