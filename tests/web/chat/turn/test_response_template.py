import pytest

from scripts.round_trip import FUNCTIONS, QUESTION, model_with, read_back
from tests.web.chat.turn.families import NAME, TEMPLATES, family
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.chat.turn.tools import ToolSet

TEMPLATE = family(f"<|act|>{NAME}<|acted|>", thought="<|muse|>THOUGHT<|mused|>", answer="<|say|>")
NAMED = {
    "open_pattern": r"<\|act\|>(?P<name>[\w-]+)",
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
EACH = {"function": {"name": "{name}", "arguments": "{arguments}"}}
LAX = {"unquoted_keys": True, "string_delims": [["«", "»"]]}
TAGS = {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</\w+>"}
ARGUMENTS = '{"code": "7", "days": 2}'
BODIES = [
    (NAMED | {"content": "json"}, f"get-weather {ARGUMENTS}"),
    (NAMED | {"content": "json", "content_args": LAX}, "get-weather{code:«7», days:2}"),
    (
        NAMED | {"content": "xml-inline", "content_args": TAGS},
        "get-weather<code>7</code><days>2</days>",
    ),
    (NAMED | {"content": "kv-lines"}, "get-weather\ncode: 7\ndays: 2\n"),
    (
        {"open": "<|act|>", "content": "json", "transform": {"function": "{content}"}},
        f'{{"name": "get-weather", "arguments": {ARGUMENTS}}}',
    ),
    (
        {
            "open": "<|act|>",
            "content": "python-call-list",
            "transform": EACH,
            "transform_each": True,
        },
        "[get.weather(code='7', days=2)]",
    ),
]


def described(calls):
    fields = {
        "thinking": {"open": "<|muse|>", "close": "<|mused|>"},
        "tool_calls": {"close": "<|acted|>", "repeats": True, **calls},
        "content": {"open": "<|say|>", "close": ["<|done|>", "</s>"]},
    }
    return {"start_anchor": "<|role|>assistant:", "fields": fields}


def read(model, text):
    turn = plan_turn(model, [QUESTION], ToolSet(FUNCTIONS, FUNCTIONS), None, {})
    return read_back(model, turn.reading, model.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(("calls", "body"), BODIES)
def test_a_model_of_no_known_family_is_read_by_its_own_response_template(calls, body):
    text = f"<|muse|>Hm.<|mused|><|say|>Wait.<|act|>{body}<|acted|>\n<|act|>{body}<|acted|><|done|>"
    name = "get.weather" if "." in body else "get-weather"
    assert read(model_with(TEMPLATE, described(calls)), text) == {
        "reasoning": "Hm.",
        "text": "Wait.",
        "calls": [(name, {"code": "7", "days": 2})] * 2,
    }


def test_reasoning_that_the_prompt_opens_and_an_unreadable_call_are_not_lost():
    template = TEMPLATE.replace("assistant:{% endif", "assistant:<|muse|>\n{% endif")
    found = read(model_with(template, described(BODIES[-1][0])), "Hm.<|mused|><|act|>[f(1<|acted|>")
    assert found == {"reasoning": "Hm.", "text": "[f(1", "calls": []}


@pytest.mark.parametrize("broken", ["x", {"version": 2}, described({"open_pattern": "("})])
def test_a_response_template_that_cannot_be_followed_leaves_the_familys_format(broken):
    found = read(model_with(TEMPLATES["mistral"], broken), "[TOOL_CALLS]clock[ARGS]{}")
    assert found["calls"] == [("clock", {})]
