"""Reshaping a chat for a template that would refuse it, or silently drop a part of it."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.turn.capabilities import Capabilities
from tokenspool.web.chat.turn.formats import CallFormat, dumps
from tokenspool.web.chat.turn.tools_in_text import with_calls_in_text
from tokenspool.web.http.services.chat_template import REASONING_FIELDS

Chat = list[dict[str, Any]]

# It stands where a template demands a turn that the chat does not have.
FILLER = "..."


def shapes(
    messages: Chat, capabilities: Capabilities, calls: CallFormat, is_native: bool
) -> Iterator[Chat]:
    """Yield the chat in ever plainer shapes, to be tried in order. None leaves any text out.

    `calls` is the format of the coming turn, and `is_native` says that it is the template's own.
    """
    chat = _with_system_placed(_with_results_paired(messages, capabilities), capabilities)
    if is_native and capabilities.shows_calls and capabilities.shows_results:
        shaped = chat if capabilities.shows_several_calls else _one_call_a_message(chat)
        shaped = _with_dumped_arguments(shaped) if capabilities.wants_dumped_arguments else shaped
    else:
        # Many templates write out any role, though their model has never seen a tool's.
        knows_results = capabilities.shows_results and calls == capabilities.calls
        shaped = with_calls_in_text(chat, calls, knows_results)
    yield shaped
    yield _alternating(shaped)
    yield _alternating(with_calls_in_text(chat, calls, keeps_results=False))


def _with_results_paired(messages: Chat, capabilities: Capabilities) -> Chat:
    """Give each call an id that the template takes, and each result its call's id and name."""
    chat: Chat = []
    waiting: dict[str, list[dict[str, Any]]] = {}  # the calls with no result, by the client's id
    for place, message in enumerate(paced(messages)):
        if message.get("tool_calls"):
            calls, waiting = [], {}
            for index, call in enumerate(paced(message["tool_calls"])):
                made = hashlib.sha256(f"{place} {index}".encode()).hexdigest()[:9]
                calls.append(call | {"id": (capabilities.takes_any_id and call["id"]) or made})
                waiting.setdefault(call["id"], []).append(calls[-1])
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            given = message.get("tool_call_id")
            key = given if isinstance(given, str) and given in waiting else next(iter(waiting))
            call = waiting[key].pop(0)
            if not waiting[key]:
                del waiting[key]
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        chat.append(message)
    return chat


def _with_system_placed(chat: Chat, capabilities: Capabilities) -> Chat:
    """Join the opening system messages, and give to the user any that the template cannot place."""
    if capabilities.shows_later_system or not chat:
        return chat
    has_place = capabilities.shows_system and (
        chat[-1]["role"] == "user" or not capabilities.needs_user_last
    )
    placed: Chat = []
    for is_asking, group in groupby(chat, lambda each: each["role"] in ("system", "user")):
        run = list(group)
        if is_asking and not placed and has_place:
            count = next((i for i, each in enumerate(run) if each["role"] != "system"), len(run))
            placed, run = [_joined(run[:count])] if count else [], run[count:]
        has_system = any(each["role"] == "system" for each in run)
        placed += [_joined(run) | {"role": "user"}] if has_system else run
    return placed


def _one_call_a_message(chat: Chat) -> Chat:
    """Turn a message with several calls into one message for each, before that call's result."""
    split: Chat = []
    waiting: dict[str, Chat] = {}
    for message in paced(chat):
        if message["role"] == "tool":
            split += waiting.pop(str(message.get("tool_call_id")), [])
        else:
            split += [each for messages in waiting.values() for each in messages]
            waiting = {}
        first, *others = message.get("tool_calls") or [None]
        split.append(message | {"tool_calls": [first]} if others else message)
        for call in others:
            own = {"role": "assistant", "content": "", "tool_calls": [call]}
            waiting.setdefault(call["id"], []).append(own)
    return split + [each for messages in waiting.values() for each in messages]


def _with_dumped_arguments(chat: Chat) -> Chat:
    def dumped(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": dumps(function["arguments"])}}

    return [
        each | {"tool_calls": [*map(dumped, each["tool_calls"])]} if "tool_calls" in each else each
        for each in chat
    ]


def _alternating(chat: Chat) -> Chat:
    """Make the user and the assistant take turns, beginning with the user."""
    said = [
        each
        for each in chat
        if each["role"] != "assistant" or each["content"] or "tool_calls" in each
    ]
    turns: Chat = []
    for role, group in groupby(said, lambda each: each["role"]):
        last = turns[-1]["role"] if turns else "system"
        if role == "assistant" and last == "system":
            turns.append({"role": "user", "content": FILLER})
        elif role == "user" and turns and (last == "tool" or "tool_calls" in turns[-1]):
            turns.append({"role": "assistant", "content": FILLER})
        run = list(group)
        turns += run if role == "tool" else [_joined(run)]
    if all(each["role"] == "system" for each in turns):
        turns.append({"role": "user", "content": FILLER})
    return turns


def _joined(run: Chat) -> dict[str, Any]:
    """Join messages into one. gpt-oss allows no reasoning beside both text and calls."""
    joined = run[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in run)))}
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        dropped = REASONING_FIELDS if joined["content"] else ()
        return {k: v for k, v in joined.items() if k not in dropped} | {"tool_calls": calls}
    return joined
