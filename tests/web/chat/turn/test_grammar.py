"""The grammars of templates whose tags are plain text, and of those with no tools at all."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.scripted_worker import scripted_model
from tests.tiny_models import CHAT_TEMPLATE
from tests.web.dialects.openai.clients import CHAT_TOOLS, user
from tests.web.dialects.openai.templates import HERMES, LLAMA, THINKER
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.dialects.openai.chat.request import ChatRequest
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.structured import asked_schema

CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LISTED = f"<tool_call>[{CALL}]</tool_call>"
REQUIRED, ONE = {"tool_choice": "required"}, {"parallel_tool_calls": False}
ONLY_CLOCK = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": CHAT_TOOLS[1:]}}


@pytest.mark.parametrize(
    ("template", "fields", "allowed", "barred"),
    [
        (
            CHAT_TEMPLATE,
            REQUIRED,
            [LISTED, LISTED.replace(CALL, f"{CALL}, {CALL}")],
            ["hi", LISTED.replace("Oslo", "Rome"), LISTED.replace("}}", ', "x": 1}}')],
        ),
        (
            CHAT_TEMPLATE,
            {},
            ["hi", "{}", LISTED, f"Wait. {LISTED}"],
            [LISTED.replace("Oslo", "Rome"), LISTED.replace("weather", "sun"), f"{LISTED}a"],
        ),
        (CHAT_TEMPLATE, {}, [LISTED], [LISTED.replace(CALL, f"{CALL}, {CALL}")]),
        (LLAMA, REQUIRED, [LLAMA_CALL], [CALL]),
        (LLAMA, ONE, [LLAMA_CALL, "hi {"], [f"{LLAMA_CALL}; {LLAMA_CALL}"]),
        (HERMES, REQUIRED, [f"{TAGGED}\n{TAGGED}", f"<think>a</think>\n{TAGGED}"], [f"a{TAGGED}"]),
        (HERMES, ONE, ["a <b>", f"a\n{TAGGED}"], [f"{TAGGED}\n{TAGGED}", "<tool_call>x"]),
        (HERMES, {"tool_choice": ONLY_CLOCK}, [TAGGED.replace("weather", "clock")], [TAGGED]),
        (HERMES, {"response_format": {"type": "json_object"}}, ['{"a": 1}', TAGGED], ["hi"]),
        (THINKER, REQUIRED, [f"a\nb</think>\n\n{LISTED}"], [LISTED, "a</think>b"]),
    ],
)
def test_a_turns_grammar_allows_what_was_asked_and_no_more(template, fields, allowed, barred):
    asked = ChatRequest.read({"messages": user("hi"), "tools": CHAT_TOOLS, **fields})
    model = ServedModel("queue", scripted_model(template=template), 8192)
    turn = plan_turn(model, user("hi"), asked.tool_set(), asked_schema(asked.response_format), {})

    def fits(text):
        matcher = LLMatcher(LLTokenizer("byte"), turn.grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert [text for text in allowed + barred if fits(text)] == allowed
