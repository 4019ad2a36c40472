"""A job's log as one of Anthropic's messages, and as its events."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import MessageView
from tokenspool.tasks.redis.records import load_large
from tokenspool.web.chat.message import call_id
from tokenspool.web.chat.turn.calls import Piece
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.http.access.callers import no_such_job
from tokenspool.web.http.request.errors import ApiError, ErrorJson, RefusalJson
from tokenspool.web.http.request.wire import public_id, wire_json
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.relay.cursor import Lost, Status, Update
from tokenspool.web.submit.foreground import check_completed

Event = dict[str, Any]

BLOCK_OF = {"text": "text", "reasoning": "thinking", "call": "tool_use", "arguments": "tool_use"}
DELTA_OF = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
# The one key of a call's input, when the model's arguments were no JSON. It holds their text.
INVALID_JSON = "INVALID_JSON"
PING: Event = {"type": "ping"}

StopReason = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
]


class ContentBlockJson(TypedDict):
    type: Literal["text", "thinking", "tool_use"]
    text: NotRequired[str | None]
    thinking: NotRequired[str | None]
    signature: NotRequired[str | None]
    id: NotRequired[str | None]
    name: NotRequired[str | None]
    input: NotRequired[dict[str, Any] | None]


class MessageUsageJson(TypedDict):
    """input_tokens leaves out those that were read from the cache."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Ending(TypedDict):
    stop_reason: StopReason
    stop_sequence: str | None


class AnthropicMessageJson(Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlockJson]
    usage: MessageUsageJson


class AnthropicRefusalJson(RefusalJson):
    type: Literal["error"]


@dataclass
class OutputBlock:
    head: dict[str, Any]
    texts: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def kind(self) -> str:
        return str(self.head["type"])

    def shown(self) -> dict[str, Any]:
        text = "".join(self.texts)
        if self.kind != "tool_use":
            return self.head | {self.kind: text}
        try:
            # Unlike json.loads, it refuses what an answer could not hold, such as half an emoji.
            arguments = load_large(text)
        except ValueError:
            # Arguments that were cut off have no object, and the stop reason says so.
            arguments = {INVALID_JSON: text} if self.is_whole else {}
        return self.head | {"input": arguments}


class Reply:
    """Builds a message and its events from a log's events, given in order from the first."""

    def __init__(self, job_id: str, job: NewJob, model: ServedModel):
        self._job_id, self._model = job_id, model
        self._stops, self._is_open_ended = job.spec.stop, job.spec.is_open_ended
        self._id, self._view = public_id("msg_", job_id), cast(MessageView, job.view)
        self._usage = _usage(len(job.spec.prompt), 0, 0)
        self._begin()

    def _begin(self) -> None:
        self._parser = OutputParser(self._view["reading"])
        self._blocks: list[OutputBlock] = []
        self._token_ids: list[int] = []
        self._characters = self._calls = 0
        self._ending = cast(Ending, dict.fromkeys(("stop_reason", "stop_sequence")))

    def message(self) -> AnthropicMessageJson:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._view["model"],
            "content": [cast(ContentBlockJson, block.shown()) for block in self._blocks],
            **self._ending,
            "usage": self._usage,
        }

    def whole(self, log: Iterable[Token | End]) -> AnthropicMessageJson:
        self._begin()  # An outage may have cut an earlier try short.
        for event in log:
            if isinstance(event, End):
                self.end(event)
                return self.message()
            self.token(event)
        raise no_such_job(self._job_id)

    def token(self, token: Token) -> list[Event]:
        if self._view.get("only_prompt"):
            return []
        self._token_ids.append(token.token_id)
        self._characters += len(token.text)
        return self._take(self._parser.push(token))

    def end(self, end: End) -> list[Event]:
        check_completed(end)
        if only_prompt := self._view.get("only_prompt"):
            usage = end.usage | {"completion_tokens": 0}
            end = end._replace(text="", finish_reason="length", usage=usage)
        events = self._take(self._parser.finish(end.text))
        events += [] if self._blocks or only_prompt else self._open("text")
        reason = self._parser.finish_reason(end.finish_reason)
        sequence = self._stop_sequence(end) if reason == "stop" else None
        is_full = end.finish_reason == "length" and self._is_open_ended
        names: dict[str, StopReason] = {
            "stop": "stop_sequence" if sequence else "end_turn",
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if is_full else "max_tokens",
        }
        self._ending = {"stop_reason": names[reason], "stop_sequence": sequence}
        counts = (end.usage[f"{name}_tokens"] for name in ("prompt", "cached", "completion"))
        self._usage = _usage(*counts)
        last = {"type": "message_delta", "delta": self._ending, "usage": self._usage}
        return [*events, *self._close(is_whole=reason != "length"), last, {"type": "message_stop"}]

    def _take(self, pieces: list[Piece]) -> list[Event]:
        events = []
        for kind, text in pieces:
            if kind == "reasoning" and not self._view["shows_thinking"]:
                continue
            if kind == "call" or not self._blocks or self._blocks[-1].kind != BLOCK_OF[kind]:
                events += self._open(BLOCK_OF[kind], text)
            if kind != "call":
                self._blocks[-1].texts.append(text)
                name, key = DELTA_OF[BLOCK_OF[kind]]
                events.append(self._event("delta", delta={"type": name, key: text}))
        return events

    def _open(self, kind: str, name: str = "") -> list[Event]:
        events = self._close()
        head = {"type": kind} | ({"signature": ""} if kind == "thinking" else {})
        if kind == "tool_use":
            head |= {"id": call_id(self._job_id, self._calls), "name": name}
            self._calls += 1
        self._blocks.append(block := OutputBlock(head))
        return [*events, self._event("start", content_block=block.shown())]

    def _close(self, is_whole: bool = True) -> list[Event]:
        if not self._blocks:
            return []
        self._blocks[-1].is_whole = is_whole
        if self._blocks[-1].kind != "thinking":
            return [self._event("stop")]
        # Nothing checks the signature, but clients send back only the thinking that has one.
        self._blocks[-1].head["signature"] = self._id
        signature = {"type": "signature_delta", "signature": self._id}
        return [self._event("delta", delta=signature), self._event("stop")]

    def _event(self, name: str, **fields: Any) -> Event:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _stop_sequence(self, end: End) -> str | None:
        """Find the stop sequence in the text that the log leaves out. Reasoning may have others."""
        if not (stops := self._stops):
            return None
        # After a plain token, a first space is kept.
        tokenizer, anchor = self._model.tokenizer, self._model.encode("a", add_special_tokens=False)
        logged = len(tokenizer.decode(anchor)) + self._characters + len(end.text)
        text = tokenizer.decode(anchor + self._token_ids)[logged:]
        return min((stop for stop in stops if stop in text), key=text.find, default=None)


def show_stream(reply: Reply, updates: Iterable[tuple[int, Update]]) -> Generator[str, None, None]:
    yield _frames([{"type": "message_start", "message": reply.message()}])
    try:
        for _, update in updates:
            if isinstance(update, list):
                yield _frames([event for token in update for event in reply.token(token)])
            elif isinstance(update, Status):
                yield _frames([])
            elif isinstance(update, Lost):
                check_completed(update)
            else:
                yield _frames(reply.end(update))
    except ApiError as error:
        yield _frames([dict(show_error(error))])


def show_error(error: ApiError) -> AnthropicRefusalJson:
    """Put one of our errors in Anthropic's shape, with the words that its clients look for."""
    shown = error.describe()
    shown["type"] = ERROR_TYPES.get(error.status, shown["type"])
    if error.code == "context_length_exceeded":
        shown["message"] = f"prompt is too long: {error.message}"
    details = {"error_code": error.code}
    return {"type": "error", "error": cast(ErrorJson, {**shown, "details": details})}


def _usage(prompt: int, cached: int, output: int) -> MessageUsageJson:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _frames(events: list[Event]) -> str:
    """Write events, or a ping where there are none, so that a quiet stream stays open."""
    return "".join(f"event: {e['type']}\ndata: {wire_json(e)}\n\n" for e in events or [PING])
