"""What a model's chat template takes, and how the model writes, found by trying the template."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tokenspool.tasks.jobs.events import Token
from tokenspool.tasks.redis.records import compact
from tokenspool.web.chat.turn.formats import (
    ANSWER_FORMATS,
    CALL_FORMATS,
    GENERIC,
    REASONING_FORMATS,
    AnswerFormat,
    CallFormat,
    ReasoningFormat,
    dumps,
)
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.chat.turn.response_template import ResponseTemplate, read_response_template
from tokenspool.web.chat.turn.syntax import call_syntax, mentions
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.services.chat_template import REASONING_FIELDS
from tokenspool.web.http.services.models import ServedModel

QUESTION = {"role": "user", "content": "?"}
PROBE = {
    "name": "probe_offered",
    "description": "",
    "parameters": {"type": "object", "properties": {}},
}
ARGUMENTS = {"a": "probe_value"}
SYSTEMS = [{"role": "system", "content": f"probe_system_{number}"} for number in (1, 2)]


def past_calls(*ids: str, arguments: Any = ARGUMENTS) -> list[dict[str, Any]]:
    """Make a chat with one call for each id, and their results."""
    function = {"name": "probe_called", "arguments": arguments}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    result = {"role": "tool", "name": "probe_called", "content": "probe_result"}
    called = {"role": "assistant", "content": "", "tool_calls": calls}
    return [QUESTION, called, *(result | {"tool_call_id": each} for each in ids)]


# Mistral's template insists on an id of nine characters.
HISTORY = past_calls("012345678")


class Demands(NamedTuple):
    """Inputs that some templates fail without, though most do not need them."""

    reasoning: bool = False  # a reasoning field in every assistant's message
    variables: bool = False  # the variables `tools`, `functions` and `datetime`, even with no tools

    def render(
        self, model: ServedModel, chat: list[dict[str, Any]], param: str, variables: dict[str, Any]
    ) -> str:
        if self.reasoning:
            chat = [
                each | {"reasoning_content": ""}
                if each["role"] == "assistant" and not any(map(each.get, REASONING_FIELDS))
                else each
                for each in chat
            ]
        if self.variables:
            tools = variables.get("tools") or []
            # The date only: a time of day would change every prompt, and defeat the prefix cache.
            usual = {"functions": dumps(tools), "datetime": date.today().strftime("%b %d %Y")}
            variables = usual | variables | {"tools": tools}
        return model.render(chat, param, **variables)


@dataclass(frozen=True)
class Capabilities:
    demands: Demands
    shows_tools: bool
    shows_calls: bool  # whether it writes out the calls of earlier turns
    shows_results: bool
    shows_several_calls: bool  # whether it writes out several calls of one message
    shows_system: bool
    shows_later_system: bool
    needs_user_last: bool  # whether it drops the system message unless a user's comes last
    takes_any_id: bool
    wants_dumped_arguments: bool
    calls: CallFormat | None
    reasonings: list[ReasoningFormat]  # the likeliest first
    answer: AnswerFormat
    response_template: ResponseTemplate | None
    tag_ids: dict[str, int]  # the token id of each tag in its formats that is a single token
    silent_tags: dict[str, str]  # those tags that leave no text in a log, by token id

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return self.reasonings[0] if self.reasonings else None


_known: WeakKeyDictionary[ServedModel, Capabilities] = WeakKeyDictionary()


def capabilities_of(model: ServedModel) -> Capabilities:
    if model not in _known:
        _known[model] = _find(model)
    return _known[model]


def _find(model: ServedModel) -> Capabilities:
    demands = _demands(model)

    def render(messages: list[Any], with_tools: bool = True) -> str:
        tools = [{"type": "function", "function": PROBE}] if with_tools else None
        try:
            return demands.render(model, messages, "", {"tools": tools})
        except ApiError:
            return ""

    offer, arguments = render([QUESTION]), ARGUMENTS if render(HISTORY) else json.dumps(ARGUMENTS)
    history = render(past_calls("012345678", arguments=arguments))
    several = render(past_calls("012345678", "112345678", arguments=arguments))
    answered = [QUESTION, {"role": "assistant", "content": "!"}]
    systems = render([SYSTEMS[0], *answered, SYSTEMS[1], QUESTION], with_tools=False)
    answered_text = render([SYSTEMS[0], *answered], with_tools=False)

    added = model.control_tokens.added
    template = read_response_template(model.name.response_template)
    source = offer + str(model.name.chat_template)
    known = source + " ".join(token.content for token in added.values())
    reasonings = [each for each in REASONING_FORMATS if (each.sign or each.close) in known]
    reasonings += [template.reasoning] if template and template.reasoning else []
    answer = next((each for each in ANSWER_FORMATS if each.sign in known), AnswerFormat())
    calls = _call_format(history, offer + history + str(model.name.chat_template))
    written = f"{calls or GENERIC} {reasonings} {answer} {template}"
    tags = {
        n: t
        for n, t in added.items()
        if len(t.content.strip()) > 1 and mentions(written, t.content)
    }
    return Capabilities(
        demands=demands,
        shows_tools="probe_offered" in offer,
        shows_calls="probe_value" in history,
        shows_results="probe_result" in history,
        shows_several_calls=several.count("probe_value") > history.count("probe_value"),
        shows_system="probe_system" in render([SYSTEMS[0], QUESTION], with_tools=False),
        shows_later_system=all(each["content"] in systems for each in SYSTEMS),
        needs_user_last=bool(answered_text) and "probe_system" not in answered_text,
        takes_any_id=bool(render(past_calls("call_0123456789", arguments=arguments))),
        wants_dumped_arguments=isinstance(arguments, str),
        calls=calls,
        reasonings=reasonings,
        answer=answer,
        response_template=template,
        tag_ids={token.content: number for number, token in tags.items()},
        silent_tags={str(number): token.content for number, token in tags.items() if token.special},
    )


def _demands(model: ServedModel) -> Demands:
    chat = [QUESTION, {"role": "assistant", "content": "!"}, QUESTION]
    for demands in (Demands(), Demands(reasoning=True), Demands(variables=True)):
        with suppress(ApiError):
            demands.render(model, chat, "", {})
            return demands
    return Demands()


def _call_format(history: str, text: str) -> CallFormat | None:
    """Return the format that reads the call in `history` back, or else has its sign in `text`."""
    for calls in CALL_FORMATS:
        parser = OutputParser({"calls": call_syntax(replace(calls, other_before=""))})
        pieces = parser.push(Token(1, 0, history, 0))
        texts = [piece.text.replace(" ", "") for piece in pieces]
        if ("probe_called", compact(ARGUMENTS)) in pairwise(texts):
            return calls
    return next((each for each in CALL_FORMATS if each.sign and re.search(each.sign, text)), None)
