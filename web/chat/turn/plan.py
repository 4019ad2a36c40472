"""From a conversation to the prompt and grammar of the assistant's next turn."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tokenspool.tasks.jobs.markup import search
from tokenspool.tasks.jobs.view import ParserSettings, TurnView
from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.turn.arguments import argument_types
from tokenspool.web.chat.turn.capabilities import Capabilities, capabilities_of
from tokenspool.web.chat.turn.formats import GENERIC
from tokenspool.web.chat.turn.grammar import TurnFormat, binds_calls, turn_grammar
from tokenspool.web.chat.turn.history import Chat, shapes
from tokenspool.web.chat.turn.response_template import ResponseTemplate
from tokenspool.web.chat.turn.syntax import call_syntax, markup_of, mentions, thinking_syntax
from tokenspool.web.chat.turn.tools import ToolSet, in_plainer_words
from tokenspool.web.chat.turn.tools_in_text import with_tools_in_text
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.services.models import ServedModel

MAX_TAG_CHARACTERS = 256
# transformers' name for keeping spelled control tokens as text. Here it is true by default.
SANITIZE = "sanitize_control_tokens"


class Turn(NamedTuple):
    prompt: list[int]
    make_grammar: Callable[[], str | None]  # Only a job needs it, and a count of tokens does not.
    reading: ParserSettings
    dropped_turns: int = 0
    tools: ToolSet = ToolSet()

    @property
    def view(self) -> TurnView:
        view: TurnView = {"reading": self.reading, "dropped_turns": self.dropped_turns}
        if self.tools.left_out:
            view["left_out"] = list(self.tools.left_out)
        if loosened := [f"{each.name}#/format" for each in self.tools.custom if each.has_grammar]:
            view["loosened"] = loosened
        return view

    @property
    def grammar(self) -> str | None:
        return self.make_grammar()

    @property
    def spec_fields(self) -> dict[str, Any]:
        return {"grammar": self.grammar, "markup": markup_of(self.reading)}


def plan_turn(
    model: ServedModel,
    messages: list[dict[str, Any]],
    tools: ToolSet,
    schema: dict[str, Any] | None,
    variables: dict[str, Any],
    params: tuple[str, str] = ("messages", "response_format"),
    owner: str = "",
) -> Turn:
    """Make the next turn's prompt, grammar and parser settings.

    `variables` go to the template. `params` name the fields of `messages` and `schema`. `owner`
    is the key that asks.
    """
    capabilities = capabilities_of(model)
    variables = dict(variables)
    offered = [each.for_template() for each in tools.offered]
    if variables.pop(SANITIZE, True):
        messages, offered, variables = _as_text(model, messages, offered, variables, params[0])

    is_bound = schema is not None or binds_calls(tools)
    own = capabilities.response_template
    # A response template's patterns can read calls, but no grammar can be made of them.
    is_native = bool(capabilities.calls or (own and own.calls and not (is_bound and offered)))
    calls = capabilities.calls or GENERIC
    is_taught = bool(offered) and not (is_native and capabilities.shows_tools)
    if is_taught:
        is_native = bool(capabilities.calls)
        messages = with_tools_in_text(messages, offered, calls)
        if not (is_native or tools.is_forced):
            # Left free, a small model adds the call that needs this one's result, and guesses that.
            tools = replace(tools, may_call_several=False)
    elif offered:
        variables["tools"] = offered
    # With no tools on offer no call is read, so past ones may be in a format that is not known.
    chats = shapes(messages, capabilities, calls, is_native or not offered)
    text = _render_first(model, chats, params[0], variables)
    prompt = model.encode(text, params[0], add_special_tokens=False)

    reasoning, end = capabilities.reasoning, text[-MAX_TAG_CHARACTERS:].rstrip()
    if reasoning and not reasoning.repeats and end.endswith(reasoning.close):
        reasoning = None
    is_thinking = bool(reasoning and end.endswith(reasoning.open.rstrip()))
    form = TurnFormat(calls, reasoning, is_thinking, capabilities.tag_ids)
    if not (is_bound or is_taught):
        return Turn(
            prompt, lambda: None, _reading(capabilities, form, tools, own, end), tools=tools
        )
    reading = _reading(capabilities, form, tools, None, end)
    if variables.get("continue_final_message") and not is_thinking:
        form = replace(form, reasoning=None)
    grammar = partial(turn_grammar, form, tools, schema, params[1], is_taught, owner)
    return Turn(prompt, grammar, reading, tools=tools)


def _as_text(
    model: ServedModel, messages: Chat, tools: Chat, variables: dict[str, Any], param: str
) -> tuple[Chat, Chat, dict[str, Any]]:
    """Mark the control tokens that the request spells, so that they stay text.

    An assistant's or a system's message may use tags such as <think>, which are not special.
    """
    as_text = model.control_tokens.as_text
    try:
        chat = [as_text(each, each["role"] in ("assistant", "system")) for each in paced(messages)]
        return chat, as_text(tools), as_text(variables)
    except RecursionError:
        raise invalid(param, f"{param}: a value is nested too deeply.") from None


def _render_first(
    model: ServedModel, chats: Iterable[Chat], param: str, variables: dict[str, Any]
) -> str:
    """Render the first of the chats that the template takes, or raise its first refusal."""
    refusals: list[ApiError] = []
    last = None
    for chat in chats:
        for each in _with_tools_varied(variables) if chat != last else ():
            try:
                return model.render(chat, param, **each)
            except ApiError as error:
                refusals.append(error)
        last = chat
    raise refusals[0]


def _with_tools_varied(variables: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the variables, and then the same with plainer tools, if there can be any."""
    yield variables
    if (plain := in_plainer_words(variables.get("tools"))) != variables.get("tools"):
        yield variables | {"tools": plain}


def _reading(
    capabilities: Capabilities,
    form: TurnFormat,
    tools: ToolSet,
    own: ResponseTemplate | None,
    prompt_end: str,
) -> ParserSettings:
    """Make the parser's settings: from the model's `own` template, and the rest from `form`."""
    reading: ParserSettings = {}
    if own and own.thinking:
        is_open = search(rf"(?:{own.thinking['open']})\s*\Z", prompt_end + "\n", is_last=True)
        reading["thinking"] = own.thinking | {"is_open": bool(is_open)}
    elif form.reasoning:
        reading["thinking"] = thinking_syntax(form.reasoning, form.is_thinking)
    markups = [each.ignored for each in (own, capabilities.reasoning) if each and each.ignored]
    if markups:
        reading["ignored"] = "|".join(markups)
    if tools.offered:
        reading["calls"] = calls = (own and own.calls) or call_syntax(form.calls)
        reading["names"] = [each.name for each in tools.allowed]
        if tools.custom:
            reading["custom"] = [each.name for each in tools.custom]
        if calls["body"] in ("tags", "whole"):
            reading["types"] = argument_types(tools.offered)
    if marks := {n: tag for n, tag in capabilities.silent_tags.items() if mentions(reading, tag)}:
        reading["marks"] = marks
    return reading
