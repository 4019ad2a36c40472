"""A job's log as a response and its events.

The events depend on nothing but the job's id, view and log. So their sequence numbers are the same
for every reader, in every API process, before and after a takeover.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import View, as_response
from tokenspool.tasks.redis.records import dump_large, load_large
from tokenspool.web.chat.message import call_id
from tokenspool.web.chat.turn.calls import Piece
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.dialects.openai.choices import DONE, KEEP_ALIVE
from tokenspool.web.dialects.openai.jobs import created
from tokenspool.web.dialects.openai.logprobs import LogprobJson, listed
from tokenspool.web.dialects.openai.responses.items import item_id, output_text, reasoning_text
from tokenspool.web.dialects.openai.responses.open_responses import restate_event
from tokenspool.web.dialects.openai.responses.tools import namespaces_in
from tokenspool.web.http.request.answers import JsonArray, in_chunks, json_pieces
from tokenspool.web.http.request.wire import response_id, wire_json
from tokenspool.web.relay.cursor import Lost, Status, Update
from tokenspool.web.submit.foreground import retry_through_outage

Event = dict[str, Any]

ITEM_OF = {"text": "message", "reasoning": "reasoning"}
BODY_OF = {"function_call": "arguments", "custom_tool_call": "input"}
CONTENT_OF = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


ResponseStatus = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]


class ContentPartJson(TypedDict):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str
    logprobs: NotRequired[list[LogprobJson] | None]


class MediaPartJson(TypedDict):
    type: Literal["input_image", "input_file", "input_audio"]
    image_url: NotRequired[str | None]
    file_id: NotRequired[str | None]


class ResponseItemJson(TypedDict):
    id: str
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
    ]
    status: Literal["in_progress", "completed", "incomplete"]
    role: NotRequired[str | None]
    content: NotRequired[list[ContentPartJson | MediaPartJson] | None]
    call_id: NotRequired[str | None]
    name: NotRequired[str | None]
    namespace: NotRequired[str | None]
    arguments: NotRequired[str | None]
    input: NotRequired[str | None]
    output: NotRequired[str | list[ContentPartJson | MediaPartJson] | None]


class ResponseUsageJson(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class RepeatedSettings(TypedDict):
    background: bool
    previous_response_id: str | None
    metadata: dict[str, Any]


class ResponseJson(RepeatedSettings):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    status: ResponseStatus
    model: str
    output: list[ResponseItemJson]
    completed_at: int | None
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    usage: ResponseUsageJson | None


@dataclass
class OutputItem:
    kind: str
    id: str
    index: int
    call: dict[str, str]
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: JsonArray[LogprobJson] | None = None

    def part(self) -> dict[str, Any]:
        text = "".join(self.texts)
        is_message = self.kind == "message"
        return (
            output_text(text) | {"logprobs": self.logprobs or []}
            if is_message
            else reasoning_text(text)
        )

    def shown(self, is_new: bool = False) -> dict[str, Any]:
        head = {"id": self.id, "type": self.kind, "status": self.status}
        if self.call:
            return head | self.call | {BODY_OF[self.kind]: "".join(self.texts)}
        own: dict[str, Any] = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return {**head, **own, "content": [] if is_new else [self.part()]}

    def event(self, name: str, **fields: Any) -> Event:
        place = {"item_id": self.id, "output_index": self.index}
        return {
            "type": f"response.{name}",
            **place,
            **({} if self.call else {"content_index": 0}),
            **fields,
        }

    def added(self) -> list[Event]:
        item = {"output_index": self.index, "item": self.shown(is_new=True)}
        part = [] if self.call else [self.event("content_part.added", part=self.part())]
        return [{"type": "response.output_item.added", **item}, *part]

    def grow(self, text: str, logprobs: list[LogprobJson]) -> Event:
        self.texts.append(text)
        if logprobs and self.kind == "message":
            self.logprobs = self.logprobs or JsonArray()
            self.logprobs.extend(logprobs)
        more = {"logprobs": logprobs} if self.kind == "message" else {}
        return self.event(f"{CONTENT_OF[self.kind]}.delta", delta=text, **more)

    def done(self, status: str) -> list[Event]:
        self.status = status
        whole: dict[str, Any] = {BODY_OF.get(self.kind, "text"): "".join(self.texts)}
        whole |= {"logprobs": self.logprobs or []} if self.kind == "message" else {}
        part = [] if self.call else [self.event("content_part.done", part=self.part())]
        item = {
            "type": "response.output_item.done",
            "output_index": self.index,
            "item": self.shown(),
        }
        return [self.event(f"{CONTENT_OF[self.kind]}.done", **whole), *part, item]


class Replay:
    """Builds a response and its events from a log's events, given in order from the first."""

    def __init__(self, job_id: str, view: View):
        self.id = response_id(job_id)
        view = as_response(view)
        self.job_id, self._model = job_id, view["model"]
        self._is_background = view["shown"]["background"]
        # This is kept as JSON, since parsed tools would take many times the memory while a stream
        # waits.
        self._shown = dump_large(view["shown"])
        self._parser = OutputParser(view["reading"])
        self._namespaces = namespaces_in(view["shown"]["tools"])
        self._only_prompt = view.get("only_prompt", False)
        self._items: list[OutputItem] = []
        # Tokens that have had no text yet, such as the first bytes of a character.
        self._unshown: list[Token] = []

    def start(self) -> list[Event]:
        status: ResponseStatus = "queued" if self._is_background else "in_progress"
        return [{"type": "response.created", "response": self.response(status)}]

    def token(self, token: Token) -> list[Event]:
        if self._only_prompt:
            return []
        self._unshown.append(token)
        return self._take(self._parser.push(token))

    def end(self, end: End, finished_at: float | None) -> list[Event]:
        if self._only_prompt:
            usage = end.usage | {"completion_tokens": 0}
            end = end._replace(text="", finish_reason="stop", usage=usage)
        events = self._take(self._parser.finish(end.text))
        is_cut_short = self._parser.finish_reason(end.finish_reason) == "length"
        status = "incomplete" if is_cut_short and end.status == "completed" else end.status
        if end.status == "completed" and not self._only_prompt:
            events += [] if self._items else self._open("message")
            events += self._items[-1].done(status)
        elif self._items:
            self._items[-1].status = "incomplete"
        response = self.response(cast(ResponseStatus, status))
        response["usage"] = self._usage(end.usage)
        if status == "completed" and finished_at:
            response["completed_at"] = int(finished_at)
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if end.error:
            response["error"] = {"code": "server_error", "message": end.error["message"]}
        name = "incomplete" if status == "cancelled" else status
        return [*events, {"type": f"response.{name}", "response": response}]

    def response(self, status: ResponseStatus) -> ResponseJson:
        return {
            "id": self.id,
            "object": "response",
            "created_at": created(self.job_id),
            "status": status,
            "model": self._model,
            "output": [cast(ResponseItemJson, item.shown()) for item in self._items],
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **cast(RepeatedSettings, load_large(self._shown)),
        }

    def _take(self, pieces: list[Piece]) -> list[Event]:
        events = []
        for kind, text in pieces:
            if kind == "call":
                is_custom = text in self._parser.custom
                events += self._open("custom_tool_call" if is_custom else "function_call", text)
            elif kind in ITEM_OF and not (self._items and self._items[-1].kind == ITEM_OF[kind]):
                events += self._open(ITEM_OF[kind])
            if kind != "call":
                events.append(self._items[-1].grow(text, listed(self._unshown)))
            self._unshown.clear()
        return events

    def _open(self, kind: str, name: str = "") -> list[Event]:
        events = self._items[-1].done("completed") if self._items else []
        index = len(self._items)
        call: dict[str, str] = {}
        if kind in BODY_OF:
            call = {"call_id": call_id(self.job_id, index), "name": name}
            call |= self._namespaces.get(name, {})
        self._items.append(OutputItem(kind, item_id(kind, self.job_id, f"o{index}"), index, call))
        return events + self._items[-1].added()

    def _usage(self, usage: dict[str, int]) -> ResponseUsageJson:
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {
                "cached_tokens": usage["cached_tokens"],
                "cache_write_tokens": 0,
            },
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        }


def show_stream(
    replay: Replay,
    updates: Iterable[tuple[int, Update]],
    store: Store,
    after: int,
    is_open_responses: bool,
) -> Generator[str, None, None]:
    """Yield the response's events whose sequence number is above `after`."""
    made = 0

    def frames(events: list[Event]) -> Iterator[str]:
        nonlocal made
        events = list(map(restate_event, events)) if is_open_responses else events
        numbered, made = enumerate(events, made), made + len(events)
        pieces = (each for n, event in numbered if n > after for each in _pieces(event, n))
        return in_chunks(pieces)

    yield from frames(replay.start())
    for _, update in updates:
        if isinstance(update, list):
            chunks = frames([event for token in update for event in replay.token(token)])
            yield next(chunks, KEEP_ALIVE)
            yield from chunks
        elif isinstance(update, Status):
            yield KEEP_ALIVE
        elif isinstance(update, End):
            finished_at = retry_through_outage(lambda: store.finished_at(replay.job_id))
            yield from frames(replay.end(update, finished_at))
            if after >= made:
                message = f"starting_after is {after}, and the last event is {made - 1}."
                yield _error(Lost("beyond_log", message), made)
            elif is_open_responses:
                yield DONE
        else:
            yield _error(update, made)


def _pieces(event: Event, number: int) -> Iterator[str]:
    """Yield an event's frame. Any but a delta may repeat a long request or all logprobs."""
    if "delta" in event:
        yield _frame(event, number)
        return
    yield f"event: {event['type']}\ndata: "
    yield from map(bytes.decode, json_pieces(event | {"sequence_number": number}))
    yield "\n\n"


def _frame(event: Event, number: int) -> str:
    return f"event: {event['type']}\ndata: {wire_json(event | {'sequence_number': number})}\n\n"


def _error(lost: Lost, number: int) -> str:
    """Make an error frame, with its fields both at the top level and nested under `error`.

    The event's type has them at the top level, but clients raise only for the nested form.
    """
    error = {**lost._asdict(), "param": None}
    return _frame({"type": "error", **error, "error": error | {"type": "job_error"}}, number)
