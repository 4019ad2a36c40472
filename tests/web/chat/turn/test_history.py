"""Chats that a strict template would refuse, or would drop a part of."""

import re

import pytest

from scripts.round_trip import model_with
from tests.web.chat.turn.families import OBJECT, family
from tokenspool.web.chat.request import ChatMessage
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.chat.turn.tools import Function, ToolSet
from tokenspool.web.dialects.openai.responses.items import CallItem, MessageItem
from tokenspool.web.http.request.errors import ApiError

PLAIN = family(f"<tool_call>{OBJECT}</tool_call>")


def refusing(condition, messages="messages"):
    refusal = "{{ raise_exception('No.') }}"
    return f"{{% for m in {messages} %}}{{% if {condition} %}}{refusal}{{% endif %}}{{% endfor %}}"


SPOKEN = "messages if m.role in ('user', 'assistant') and not m.tool_calls"
ALTERNATES = refusing("(m.role == 'user') != loop.index0 is even", SPOKEN)
STRICT = {
    "alternates": ALTERNATES + PLAIN,
    "no system": refusing("m.role == 'system'") + PLAIN,
    "system first": refusing("m.role == 'system' and not loop.first") + PLAIN,
    "drops systems": PLAIN.replace("m in messages", "m in messages if m.role != 'system'"),
    "system before a user": PLAIN.replace(
        "m in messages",
        "m in messages if m.role != 'system' or (m == messages[0] and messages[-1].role == 'user')",
    ),
    "nine": refusing("m.role == 'tool' and m.tool_call_id | length != 9") + PLAIN,
    "one call": refusing("m.tool_calls and m.tool_calls[1:]") + PLAIN,
    "drops calls": PLAIN.replace("call in m.tool_calls", "call in m.tool_calls[:1]"),
    "dumped": PLAIN.replace("arguments | tojson", "arguments + ''"),
    "no tools": refusing("m.role not in ('user', 'assistant')") + ALTERNATES + family(""),
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments):
    return {"id": f"call_{number:024}", "function": {"name": "f", "arguments": arguments}}


CHAT = [
    said("system", "w1"),
    said("developer", "w2"),
    said("assistant", "w3", tool_calls=[]),
    said("user", "w4"),
    said("user", "w5"),
    said("assistant", None, tool_calls=[call(1, '{"a": "w6"}'), call(2, '{"a": "w7"}')]),
    said("tool", "w8", tool_call_id=call(1, "")["id"]),
    said("tool", "w9", tool_call_id=call(2, "")["id"]),
    said("user", "w10"),
    said("assistant", [{"type": "refusal", "refusal": "w11"}]),
    said("system", "w12"),
    said("user", "w13"),
    said("assistant", None, function_call={"name": "w14", "arguments": None}),
    said("function", "w15"),
]


def prompt_of(template, chat):
    model = model_with(template)
    messages = [ChatMessage.model_validate(each).for_template() for each in chat]
    prompt = plan_turn(model, messages, ToolSet(), None, {}).prompt
    return model.tokenizer.decode(prompt, skip_special_tokens=False)


@pytest.mark.parametrize("name", STRICT)
def test_every_part_of_an_untidy_chat_reaches_a_strict_templates_prompt(name):
    prompt = prompt_of(STRICT[name], CHAT)
    order = list(range(1, 16))
    if name in ("one call", "drops calls"):
        order[6:8] = [8, 7]
    assert list(dict.fromkeys(map(int, re.findall(r"w(\d+)", prompt)))) == order
    assert ("<|role|>tool:w9" in prompt) == (name != "no tools")


def test_a_template_that_takes_the_chat_gets_it_as_it_is():
    roles = re.findall(r"<\|role\|>(\w+)", prompt_of(PLAIN, CHAT))
    renamed = {"developer": "system", "function": "tool"}
    assert roles[:-1] == [renamed.get(each["role"], each["role"]) for each in CHAT]


def test_arguments_that_were_cut_off_are_taken_back():
    template = refusing("m.tool_calls and m.tool_calls[0].function.arguments is string") + PLAIN
    chat = [said("user", "a"), said("assistant", None, tool_calls=[call(1, '{"a": "cut')])]
    assert "cut" in prompt_of(template, chat)


def test_a_chat_of_only_a_system_message_gets_the_user_that_its_template_demands():
    template = refusing("messages[-1].role == 'system'") + PLAIN
    assert "system:a<|done|><|role|>user:...<|done|>" in prompt_of(template, [said("system", "a")])


def test_a_call_may_have_null_for_its_id():
    called = said("assistant", None, tool_calls=[call(1, "{}") | {"id": None}])
    chat = [said("user", "a"), called, said("tool", "b", tool_call_id=None)]
    assert "<|role|>tool:b" in prompt_of(STRICT["nine"], chat)


@pytest.mark.parametrize(
    ("given", "writing", "shown"),
    [
        ({"enum": [1, 2], "default": 1}, "'default: ' + v.default", "default: 1"),
        ({"type": ["string", "null"]}, "'is ' + v.type if v.type else v.anyOf[1].type", "null"),
    ],
)
def test_a_parameter_that_a_template_fails_on_is_shown_in_plainer_words(given, writing, shown):
    each = "{% for t in tools or [] %}{% for v in t.function.parameters.properties.values() %}"
    model = model_with(f"{each}{{{{ {writing} }}}}{{% endfor %}}{{% endfor %}}{PLAIN}")
    tools = [Function(name="f", parameters={"type": "object", "properties": {"type": given}})]
    turn = plan_turn(model, [said("user", "a")], ToolSet(tools, tools), None, {})
    assert model.tokenizer.decode(turn.prompt).startswith(f"{shown}Offered: ")


def test_a_chat_that_no_shape_helps_gets_the_templates_own_reason():
    with pytest.raises(ApiError, match="refuses these: No"):
        prompt_of(refusing("'bad' in m.content") + PLAIN, [said("user", "bad")])


def test_a_responses_input_may_have_a_refusal_and_null_arguments():
    refused = MessageItem.model_validate(said("assistant", [{"type": "refusal", "refusal": "No"}]))
    assert refused.kept()["content"][0]["text"] == "No"
    called = CallItem(type="function_call", call_id="1", name="f", arguments=None)
    assert called.kept()["arguments"] == "{}"


def test_a_model_that_knows_no_tools_gets_a_result_from_the_user_under_its_calls_name():
    prompt = prompt_of(family(""), CHAT[4:7])
    assert prompt.endswith(
        "]</tool_call><|done|><|role|>user:f returned: w8\n\n"
        "If that is enough, answer in plain words.<|done|><|role|>assistant:"
    )
