"""A job's log as Ollama's answer: one object, or lines that each hold a token."""

import json
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.job import Job
from tokenspool.tasks.jobs.view import TurnView
from tokenspool.tasks.redis.records import load_large
from tokenspool.web.chat.message import call_id
from tokenspool.web.chat.turn.calls import Piece
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.dialects.openai.logprobs import ChanceJson, listed
from tokenspool.web.http.access.callers import no_such_job
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.errors import ApiError, as_api_error
from tokenspool.web.relay.cursor import Lost, Status, Update
from tokenspool.web.submit.foreground import check_completed
from tokenspool.web.submit.streams import Stream

NDJSON = "application/x-ndjson"
Lines = Annotated[Stream, NDJSON]
# With no spaces, since scripts look for `"done":true`.
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class OllamaRefusalJson(TypedDict):
    error: str


class OllamaFunctionJson(TypedDict):
    index: int
    name: str
    arguments: dict[str, Any]


class OllamaCallJson(TypedDict):
    id: str
    function: OllamaFunctionJson


class OllamaReplyJson(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[OllamaCallJson]]


class OllamaLogprobJson(ChanceJson):
    top_logprobs: NotRequired[list[ChanceJson]]


class Durations(TypedDict, total=False):
    """In nanoseconds. load_duration is the wait for a slot, which includes the model's loading."""

    total_duration: int
    load_duration: int
    prompt_eval_duration: int
    eval_duration: int


class OllamaAnswerJson(Durations):
    """A chat's has `message`, and a prompt's has `response`. A stream's last line has the rest."""

    model: str
    created_at: str
    message: NotRequired[OllamaReplyJson]
    response: NotRequired[str]
    thinking: NotRequired[str]
    done: bool
    done_reason: NotRequired[Literal["stop", "length", "load", "unload"]]
    context: NotRequired[list[int]]
    logprobs: NotRequired[JsonArray[OllamaLogprobJson]]
    prompt_eval_count: NotRequired[int]
    prompt_eval_cached_count: NotRequired[int]
    eval_count: NotRequired[int]
    truncated: NotRequired[bool]


@dataclass(frozen=True)
class Form:
    """What a request decides about its answer's shape."""

    model: str  # as the client wrote it
    is_chat: bool
    shows_thinking: bool = True
    has_context: bool = False

    def answer(
        self, text: str = "", thinking: str = "", calls: Sequence[OllamaCallJson] = (), **more: Any
    ) -> OllamaAnswerJson:
        said: dict[str, Any] = {"thinking": thinking} if thinking and self.shows_thinking else {}
        if self.is_chat:
            said |= {"tool_calls": calls} if calls else {}
            said = {"message": {"role": "assistant", "content": text, **said}}
        else:
            said = {"response": text, **said}
        head = {"model": self.model, "created_at": timestamp(time.time())}
        return cast(OllamaAnswerJson, head | said | {"done": False} | more)


@dataclass
class Said:
    """What the model has said since the last line."""

    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[OllamaCallJson] = field(default_factory=list)


class Reply:
    """Reads one job's log from its first event, either whole or as a stream, but not both."""

    def __init__(
        self, form: Form, job_id: str, view: TurnView, prompt: list[int], eos_ids: Sequence[int]
    ):
        self._form, self._job_id, self._eos_ids = form, job_id, eos_ids
        self._view = view
        self._parser = OutputParser(self._view["reading"])
        self._context = list(prompt) if form.has_context else None
        self._said = Said()
        self._call: list[str] = []  # the name of the one being written, then its arguments' pieces
        self._calls_read = self._calls_shown = 0

    def whole(self, log: Iterable[Token | End], job: Job) -> OllamaAnswerJson:
        logprobs: JsonArray[OllamaLogprobJson] = JsonArray()
        for event in log:
            if isinstance(event, End):
                more = {"logprobs": logprobs} if logprobs.spool.size else {}
                return self._last(event, job, **more)
            logprobs.extend(self._read(event))
        raise no_such_job(self._job_id)

    def lines(self, tokens: Iterable[Token]) -> str:
        """Write a line for each token that shows something, else one to keep the stream open."""
        lines = []
        for token in tokens:
            more = {"logprobs": logprobs} if (logprobs := self._read(token)) else {}
            if more or self._said.text or self._said.thinking or self._said.calls:
                lines.append(line(self._flush(**more)))
        return "".join(lines) or line(self._form.answer())

    def last_line(self, end: End, job: Job | None) -> str:
        return line(self._last(end, job))

    def _read(self, token: Token) -> list[OllamaLogprobJson]:
        if self._context is not None:
            self._context.append(token.token_id)
        self._take(self._parser.push(token))
        if not token.logprobs or token.token_id in self._eos_ids:
            return []
        [shown] = listed([token])
        return [cast(OllamaLogprobJson, {k: v for k, v in shown.items() if v != []})]

    def _take(self, pieces: list[Piece]) -> None:
        for kind, text in pieces:
            if kind != "arguments":
                self._close_call()
            target = {"text": self._said.text, "reasoning": self._said.thinking}
            target.get(kind, self._call).append(text)
        if self._parser.calls > self._calls_read:
            self._close_call()

    def _close_call(self) -> None:
        """Show a call whole, as Ollama does. One whose arguments are no object is shown as text."""
        if not self._call:
            return
        name, text, arguments = self._call[0], "".join(self._call[1:]), None
        self._call = []
        self._calls_read += 1
        with suppress(ValueError):
            arguments = load_large(text)
        if not isinstance(arguments, dict):
            self._said.text.append(f'{{"name": {_encode(name)}, "arguments": {text}')
            return
        function = OllamaFunctionJson(index=self._calls_shown, name=name, arguments=arguments)
        self._said.calls.append(
            {"id": call_id(self._job_id, self._calls_shown), "function": function}
        )
        self._calls_shown += 1

    def _flush(self, **more: Any) -> OllamaAnswerJson:
        said, self._said = self._said, Said()
        return self._form.answer("".join(said.text), "".join(said.thinking), said.calls, **more)

    def _last(self, end: End, job: Job | None, **more: Any) -> OllamaAnswerJson:
        check_completed(end)
        self._take(self._parser.finish(end.text))
        self._close_call()
        is_cut = self._parser.finish_reason(end.finish_reason) == "length"
        more |= {} if self._context is None else {"context": self._context}
        more |= {"truncated": True} if self._view.get("dropped_turns") else {}
        return self._flush(
            done=True,
            done_reason="length" if is_cut else "stop",
            **more,
            **(durations(job) if job else {}),
            prompt_eval_count=end.usage["prompt_tokens"],
            prompt_eval_cached_count=end.usage["cached_tokens"],
            eval_count=end.usage["completion_tokens"],
        )


def show_stream(
    reply: Reply, updates: Iterable[tuple[int, Update]], read_job: Callable[[], Job | None]
) -> Generator[str, None, None]:
    try:
        for _, update in updates:
            if isinstance(update, list | Status):
                yield reply.lines(update if isinstance(update, list) else ())
            elif isinstance(update, Lost):
                check_completed(update)
            else:
                yield reply.last_line(update, read_job())
    except ApiError as error:
        yield error_line(error)


def durations(job: Job) -> Durations:
    total = (job.finished_at or job.created_at) - job.created_at
    waited, reading = job.timings.queue_seconds or 0, job.timings.prompt_seconds or 0
    return {
        "total_duration": nanoseconds(total),
        "load_duration": nanoseconds(waited),
        "prompt_eval_duration": nanoseconds(reading),
        "eval_duration": nanoseconds(total - waited - reading),
    }


def nanoseconds(seconds: float) -> int:
    """Round to the store's milliseconds, but never to none, since clients divide by a duration."""
    return max(1, round(seconds * 1000)) * 10**6


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def line(value: object) -> str:
    return _encode(value) + "\n"


def error_line(error: Exception) -> str:
    return line(OllamaRefusalJson(error=as_api_error(error).message))
