"""A job's log as an assistant's message, whole or in deltas, in the form of chat completions."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.view import ParserSettings
from tokenspool.web.chat.turn.calls import Piece
from tokenspool.web.chat.turn.parser import OutputParser

# Clients know the reasoning under one of these names: DeepSeek's, or vLLM's and OpenRouter's.
REASONING = ("reasoning_content", "reasoning")


class FunctionCallJson(TypedDict):
    name: str
    arguments: str


class ChatCallJson(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCallJson


class AssistantMessageJson(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[list[ChatCallJson] | None]
    refusal: NotRequired[None]


def call_id(job_id: str, index: int) -> str:
    """Make a tool call's id. OpenAI refuses one over 40 characters, should the chat move there."""
    return f"call_{job_id[-24:]}{index}"


class MessageReader:
    """Reads one log, from its first event. It is used once: for `whole`, or for deltas."""

    def __init__(self, job_id: str, reading: ParserSettings):
        self.parser = OutputParser(reading)
        self._job_id = job_id
        self._calls = 0

    def delta(self, event: Token | End) -> dict[str, Any]:
        return self._join(self._pieces(event))

    def whole(self, events: Iterable[Token | End]) -> AssistantMessageJson:
        message = self._join(_in_runs(piece for event in events for piece in self._pieces(event)))
        for call in message.get("tool_calls", ()):
            del call["index"]
        blank = {"role": "assistant", "content": None if self._calls else ""}
        return cast(AssistantMessageJson, blank | message)

    def _pieces(self, event: Token | End) -> list[Piece]:
        if isinstance(event, Token):
            return self.parser.push(event)
        return self.parser.finish(event.text)

    def _join(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        for kind, text in pieces:
            if kind in ("text", "reasoning"):
                for name in REASONING if kind == "reasoning" else ("content",):
                    delta[name] = delta.get(name, "") + text
                continue
            calls = delta.setdefault("tool_calls", [])
            if kind == "call":
                named = {"id": call_id(self._job_id, self._calls), "type": "function"}
                function = {"name": text, "arguments": ""}
                calls.append({"index": self._calls, **named, "function": function})
                self._calls += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": self._calls - 1, "function": {"arguments": text}})
        return delta


def _in_runs(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Join neighbours of one kind. Adding each to the message would copy it once a token."""
    for kind, run in groupby(pieces, key=lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        for text in texts if kind == "call" else ["".join(texts)]:
            yield Piece(kind, text)
