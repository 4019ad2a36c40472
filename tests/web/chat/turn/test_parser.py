import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenspool.tasks.jobs.events import Token
from tokenspool.web.chat.turn.formats import HERMES, LLAMA, THINK
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.chat.turn.syntax import call_syntax, thinking_syntax

MAY_THINK = thinking_syntax(THINK, False)
TAGGED = {"thinking": MAY_THINK, "calls": call_syntax(HERMES), "names": ["f"]}
BARE = {"calls": call_syntax(LLAMA), "names": ["f", "g"]}
HARD = json.dumps({"a": {"b": '}"</tool_call>\\'}, "c": [{}]})


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def call(name, arguments="{}"):
    return [("call", name), ("arguments", arguments)]


def read(how, texts):
    reader, joined = OutputParser(how), []
    pieces = [piece for text in texts for piece in reader.push(Token(1, 9, text, 0))]
    for kind, text in pieces + reader.finish(""):
        goes_on = joined and joined[-1][0] == kind != "call"
        joined.append((kind, joined.pop()[1] + text if goes_on else text))
    return joined


F = f'{{"name": "f", "arguments": {HARD}}}'
CASES = [
    (TAGGED, "<think>\na < b\n</think>\n\nyes\n", [("reasoning", "a < b"), ("text", "yes\n")]),
    (TAGGED, "<think>\n\n</think>\n\nyes", [("text", "yes")]),
    (TAGGED, "<think>cut </thi", [("reasoning", "cut </thi")]),
    (
        {"thinking": thinking_syntax(THINK, True)},
        "so</think>yes",
        [("reasoning", "so"), ("text", "yes")],
    ),
    (TAGGED, f"Wait.\n{tagged(F)}\nDone", [("text", "Wait."), *call("f", HARD), ("text", "Done")]),
    (TAGGED, f"{tagged(F)}\n{tagged(F)}\n", call("f", HARD) * 2),
    (TAGGED, tagged('{"arguments": {"a": 1}, "name": "f"}'), call("f", '{"a": 1}')),
    (TAGGED, tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), call("f", '{"a": 1}')),
    (TAGGED, tagged('{"name": "f"}'), call("f")),
    (TAGGED, '<tool_call>{"name": "f", "arguments": {"a": "cu', call("f", '{"a": "cu')),
    (
        BARE,
        ' {"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}',
        call("f") + call("g"),
    ),
    (BARE, '{"type": "function", "name": "g", "parameters": {}}\n', call("g")),
]
ONLY_TEXT = [
    ({}, " <think>a</think> <tool_call> "),
    (TAGGED, " <thin air <tool_ca"),
    (TAGGED, f"a \n{tagged('no JSON')} b"),
    (TAGGED, tagged('{"name": 3}')),
    (TAGGED, '<tool_call>{"name": "f'),
    (BARE, ' {"name": "Ada", "parameters": {}} is a record'),
    (BARE, '{"age": {"name": "f"}}'),
    (BARE, " \n"),
]


@pytest.mark.parametrize(
    ("how", "text", "pieces"), CASES + [(how, text, [("text", text)]) for how, text in ONLY_TEXT]
)
def test_a_text_comes_apart_the_same_way_wherever_its_tokens_end(how, text, pieces):
    assert read(how, text) == pieces
    for cut in range(len(text) + 1):
        assert read(how, [text[:cut], text[cut:]]) == pieces


SCRAPS = ["<think>", "</think>", "<tool_call>", "</tool_call>", F, '"name"', *'<{}":\\ \n;f']


@given(st.sampled_from([TAGGED, BARE]), st.lists(st.sampled_from(SCRAPS), max_size=20))
def test_any_jumble_of_tags_reads_the_same_whole_and_by_characters(how, scraps):
    assert read(how, ["".join(scraps)]) == read(how, "".join(scraps))


def test_arguments_and_json_that_is_no_call_are_passed_on_before_their_end():
    opened = OutputParser(BARE).push(Token(1, 9, '{"name": "f", "parameters": {"a', 0))
    assert opened == call("f", '{"a')
    assert OutputParser(BARE).push(Token(1, 9, '{"age": 3', 0))[-1].text.endswith("3")


def test_tags_that_are_special_tokens_count_although_they_have_no_text():
    reader = OutputParser({"thinking": MAY_THINK, "marks": {"1": "<think>", "2": "</think>"}})
    tokens = [Token(1, *each, 0) for each in [(1, ""), (9, "a"), (2, ""), (9, "b")]]
    assert [p for token in tokens for p in reader.push(token)] == [
        ("reasoning", "a"),
        ("text", "b"),
    ]
    assert reader.reasoning_tokens == 3


def test_a_cut_off_call_is_no_success():
    reader = OutputParser(TAGGED)
    reader.finish('<tool_call>{"name": "f", "arguments": {"a": "cu')
    assert reader.finish_reason("stop") == "length"
