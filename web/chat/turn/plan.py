"""From a conversation to the prompt and grammar of the assistant's next turn."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tokenspool.tasks.jobs.markup import search
from tokenspool.tasks.jobs.spec import ReasoningBudget
from tokenspool.tasks.jobs.view import ParserSettings, TurnView
from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.media import SentImages
from tokenspool.web.chat.turn.arguments import argument_types
from tokenspool.web.chat.turn.capabilities import Capabilities, capabilities_of
from tokenspool.web.chat.turn.formats import GENERIC
from tokenspool.web.chat.turn.grammar import NO_MARKUP, TurnFormat, binds_calls, turn_grammar
from tokenspool.web.chat.turn.history import Chat, shapes
from tokenspool.web.chat.turn.response_template import ResponseTemplate
from tokenspool.web.chat.turn.syntax import call_syntax, markup_of, mentions, thinking_syntax
from tokenspool.web.chat.turn.tools import ToolSet, in_plainer_words
from tokenspool.web.chat.turn.tools_in_text import with_tools_in_text
from tokenspool.web.chat.turn.unfinished import open_thought, with_thought
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.services.models import ServedModel

MAX_TAG_CHARACTERS = 256
# transformers' name for keeping spelled control tokens as text. Here it is true by default.
SANITIZE = "sanitize_control_tokens"


class Turn(NamedTuple):
    prompt: list[int]
    # The grammar is made on demand, since a request that only counts tokens needs none.
    make_grammar: Callable[[], str | None]
    reading: ParserSettings
    dropped_turns: int = 0
    tools: ToolSet = ToolSet()
    budget: ReasoningBudget | None = None
    digests: Sequence[str] = ()  # the digests of the prompt's images, in order
    images: SentImages = SentImages()  # all the request's images, also those of dropped turns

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
        more = {"reasoning_budget": self.budget, "images": [*self.digests]}
        return {"grammar": self.grammar, "markup": markup_of(self.reading), **more}


def plan_turn(
    model: ServedModel,
    messages: list[dict[str, Any]],
    tools: ToolSet,
    schema: dict[str, Any] | None,
    variables: dict[str, Any],
    params: tuple[str, str] = ("messages", "response_format"),
    owner: str = "",
    budget: int | None = None,
) -> Turn:
    """Make the next turn's prompt, grammar and parser settings.

    `variables` go to the template. `params` name the fields of `messages` and `schema`. `owner`
    is the key that asks, and `budget` the most tokens of reasoning.
    """
    capabilities = capabilities_of(model)
    variables = dict(variables)
    offered = [each.for_template() for each in tools.offered]
    thought = None
    if variables.get("continue_final_message") and capabilities.reasoning and messages[1:]:
        thought = open_thought(messages[-1], capabilities.reasoning)
    if thought is not None:
        messages = messages[:-1]
        variables |= {"continue_final_message": False, "add_generation_prompt": True}
    if variables.pop(SANITIZE, True):
        thought = model.control_tokens.as_text(thought, only_special=True)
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
            # Allowed several calls, a small model adds one that needs the first call's result, and
            # invents that result.
            tools = replace(tools, may_call_several=False)
    elif offered:
        variables["tools"] = offered
    # With no tools on offer no call is read, so past ones may be in a format that is not known.
    chats = shapes(messages, capabilities, calls, is_native or not offered)
    text = _render_first(partial(capabilities.demands.render, model), chats, params[0], variables)
    end = text[-MAX_TAG_CHARACTERS:].rstrip()
    form = _turn_format(capabilities, end)
    if thought is not None and (reasoning := form.reasoning or capabilities.reasoning):
        if form.is_answering:
            text = text.rstrip().removesuffix(form.answer.open)
        text, end = with_thought(text, thought, reasoning), reasoning.open
        form = replace(form, reasoning=reasoning, is_thinking=True, is_answering=False)
    prompt, digests = model.encode_chat(text, params[0])

    reading = _reading(capabilities, form, tools, None if is_bound or is_taught else own, end)
    if thought and thought.strip():
        reading["thinking"]["is_continued"] = True
    turn = Turn(prompt, lambda: None, reading, tools=tools, digests=digests)
    if budget is not None and "thinking" in reading:
        turn = turn._replace(budget={"tokens": budget, "closing": _closing(model, form, turn)})
    if not (is_bound or is_taught):
        return turn
    if variables.get("continue_final_message") and not form.is_thinking:
        form = replace(form, reasoning=None, answer=NO_MARKUP)
    grammar = partial(turn_grammar, form, tools, schema, params[1], is_taught, owner)
    return turn._replace(make_grammar=grammar)


def _turn_format(capabilities: Capabilities, prompt_end: str) -> TurnFormat:
    """Work out the format of the model's turn from the way in which the prompt ends."""
    opened = [each for each in capabilities.reasonings if prompt_end.endswith(each.open.rstrip())]
    reasoning, answer = opened[0] if opened else capabilities.reasoning, capabilities.answer
    is_answering = bool(answer.close) and prompt_end.endswith(answer.open)
    if is_answering or (
        reasoning and not reasoning.repeats and prompt_end.endswith(reasoning.close)
    ):
        reasoning = None
    calls = capabilities.calls or GENERIC
    return TurnFormat(calls, reasoning, bool(opened), capabilities.tag_ids, answer, is_answering)


def _closing(model: ServedModel, form: TurnFormat, turn: Turn) -> list[int]:
    """Return the tokens that close the reasoning, and that open the answer if no call may come."""
    close = form.reasoning.close if form.reasoning else ""
    if not search(turn.reading["thinking"]["close"], close, is_last=True):
        message = (
            f"The reasoning of {model.name.id} has no known closing tag, so it takes no budget."
        )
        raise invalid("thinking_token_budget", message, "unsupported_parameter")
    text = close + ("" if turn.tools.allowed else form.answer.open)
    # After a plain token, a tokenizer puts no space before the tag.
    anchor, both = (model.encode(f"\n{each}", add_special_tokens=False) for each in ("", text))
    is_apart = both[: len(anchor)] == anchor
    return both[len(anchor) :] if is_apart else model.encode(text, add_special_tokens=False)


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
    render: Callable[[Chat, str, dict[str, Any]], str],
    chats: Iterable[Chat],
    param: str,
    variables: dict[str, Any],
) -> str:
    """Render the first of the chats that the template takes, or raise its first refusal."""
    refusals: list[ApiError] = []
    last = None
    for chat in chats:
        for each in _with_tools_varied(variables) if chat != last else ():
            try:
                return render(chat, param, each)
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
    markups = [each.ignored for each in (own, capabilities.answer) if each and each.ignored]
    if markups:
        reading["ignored"] = "|".join(markups)
    if (lead := capabilities.answer.lead) and prompt_end.endswith(lead):
        reading["lead"] = lead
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
