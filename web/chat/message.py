"""The parts of a message that a client sends, and reading a job's log as the assistant's reply."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar, Literal, NotRequired, Self, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.view import ParserSettings
from tokenspool.web.chat.turn.calls import Piece
from tokenspool.web.chat.turn.parser import OutputParser

# Clients know the reasoning under one of these names: DeepSeek's, or vLLM's and OpenRouter's.
REASONING = ("reasoning_content", "reasoning")


@dataclass(frozen=True)
class Image:
    """An image in any dialect's message or tool result, as it was sent: nothing is decoded yet."""

    kind: ClassVar[str] = "images"

    source: Literal["data", "url", "file"]
    value: str = field(repr=False)  # its bytes in base64, its URL, or an uploaded file's id
    media_type: str = ""  # what the client says that its bytes are

    @classmethod
    def at(cls, url: str) -> Self:
        """Make the image at a URL. A `data:` URL holds its bytes."""
        head, is_inline, data = url.partition(";base64,")
        if is_inline and head.startswith("data:"):
            return cls("data", data, head.removeprefix("data:"))
        return cls("url", url)


@dataclass(frozen=True)
class Attachment:
    """Something that no model here can take."""

    kind: Literal["files", "audio"]


Part = str | Image | Attachment
# The `content` of a message that is given to `plan_chat`.
Content = str | list[Part]


def joined(parts: Iterable[Part]) -> Content:
    """Make a message's content, which is plain text unless a part is something else."""
    listed = list(parts)
    texts = [part for part in listed if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(listed) else listed


class FunctionCallJson(TypedDict):
    name: str
    arguments: str


class CustomCallJson(TypedDict):
    name: str
    input: str


class ChatCallJson(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCallJson


class ChatCustomCallJson(TypedDict):
    id: str
    type: Literal["custom"]
    custom: CustomCallJson


class AssistantMessageJson(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[list[ChatCallJson | ChatCustomCallJson] | None]
    refusal: NotRequired[None]


def call_id(job_id: str, index: int) -> str:
    """Make a tool call's id. OpenAI refuses one over 40 characters, should the chat move there."""
    return f"call_{job_id[-24:]}{index}"


class MessageReader:
    """Reads one job's log from its first event, either whole or as deltas, but not both."""

    def __init__(self, job_id: str, reading: ParserSettings):
        self.parser = OutputParser(reading)
        self._job_id = job_id
        self._calls, self._is_custom = 0, False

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
                self._is_custom = text in self.parser.custom
            form, body = ("custom", "input") if self._is_custom else ("function", "arguments")
            if kind == "call":
                named = {"id": call_id(self._job_id, self._calls), "type": form}
                calls.append({"index": self._calls, **named, form: {"name": text, body: ""}})
                self._calls += 1
            elif calls:
                calls[-1][form][body] += text
            else:
                calls.append({"index": self._calls - 1, form: {body: text}})
        return delta


def _in_runs(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Join neighbouring pieces of one kind, so that the message is not copied for each token."""
    for kind, run in groupby(pieces, key=lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        for text in texts if kind == "call" else ["".join(texts)]:
            yield Piece(kind, text)
