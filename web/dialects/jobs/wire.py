"""A job and its events as /v1/jobs shows them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Annotated, Any, Literal, cast

from typing_extensions import TypedDict

from tokenspool.tasks.jobs import job as stored
from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.job import Job, PastAttempt
from tokenspool.tasks.jobs.spec import Kind, Priority
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.timings import PromptProgress, Timings
from tokenspool.tasks.jobs.view import is_embedding, is_rerank, is_turn
from tokenspool.tasks.jobs.waiting import WaitingReasonJson
from tokenspool.web.chat.message import AssistantMessageJson, MessageReader
from tokenspool.web.http.access.gate import job_url
from tokenspool.web.http.openapi.declarations import fields_of
from tokenspool.web.http.request.errors import ErrorJson
from tokenspool.web.http.request.hangup import HungUpError
from tokenspool.web.http.request.wire import wire_json, wire_text
from tokenspool.web.http.services import services
from tokenspool.web.relay.cursor import Lost, Status, Update
from tokenspool.web.submit.pooling import count_done
from tokenspool.web.submit.streams import SSE

# Makes a frame of an event's name, its id, and its data's fields as JSON without the braces.
Frame = Callable[[str, int | None, str], str]

CONTENT_TYPES = {"sse": SSE, "ndjson": "application/x-ndjson", "text": "text/plain; charset=utf-8"}


FinishReason = Literal["stop", "length", "cancelled", "timeout", "error"]


class JobUsageJson(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class JobStateJson(TypedDict):
    """All that a job's cancel token gets to see."""

    id: str
    status: stored.Status
    finish_reason: FinishReason | None


class MessageFields(TypedDict, total=False):
    message: AssistantMessageJson | None
    message_finish_reason: str | None


class OutcomeJson(JobStateJson):
    model: str
    text: str
    message: AssistantMessageJson | None
    message_finish_reason: str | None
    dropped_turns: int
    usage: JobUsageJson
    error: ErrorJson | None
    attempts: int
    attempt_history: list[Annotated[dict[str, Any], fields_of(PastAttempt, "Attempt")]]
    worker: str | None
    last_event_id: int
    priority: Priority
    metadata: dict[str, Any]
    request: dict[str, Any]
    created_at: float
    started_at: float | None
    finished_at: float | None
    timings: Annotated[dict[str, Any], fields_of(Timings, "Timings")]


class JobInputsJson(TypedDict):
    """What a job embeds or reranks. `excerpts` are the starts of its first few inputs."""

    total: int
    done: int
    truncated: int
    excerpts: list[str]


class JobJson(OutcomeJson):
    kind: Kind
    inputs: JobInputsJson | None
    batch_id: str | None
    owner: str | None
    request_id: str | None
    expires_at: float | None
    queue_position: int | None
    waiting_reason: WaitingReasonJson | None
    prompt_progress: Annotated[dict[str, Any], fields_of(PromptProgress, "PromptProgress")] | None
    webhook: dict[str, Any] | None
    stream_url: str
    cancel_url: str


def show_job(job: Job) -> JobJson:
    return {
        **show_outcome(job),
        "kind": job.kind,
        "inputs": _show_inputs(job),
        "batch_id": cast("str | None", job.view.get("batch_id")),
        "owner": services().keyring.name_of(job.owner),
        "request_id": job.request_id,
        "expires_at": job.expires_at,
        "queue_position": job.queue_position,
        "waiting_reason": job.waiting_reason,
        "prompt_progress": job.prompt_progress._asdict() if job.prompt_progress else None,
        "webhook": job.webhook,
        "stream_url": job_url(job, "stream"),
        "cancel_url": job_url(job, "cancel"),
    }


def _show_inputs(job: Job) -> JobInputsJson | None:
    view = job.view
    if not (is_embedding(view) or is_rerank(view)):
        return None
    return {
        "total": len(view["places"]),
        "done": count_done(job, len(view["places"]), services().store),
        "truncated": view["truncated"],
        "excerpts": view.get("excerpts", []),
    }


def show_outcome(job: Job) -> OutcomeJson:
    """Show the fields that still hold once the job is gone, as in a batch's results."""
    return {
        "id": job.id,
        "status": job.status,
        "model": job.model,
        "text": job.text,
        "message": None,
        "message_finish_reason": None,
        "dropped_turns": cast(int, job.view.get("dropped_turns", 0)),
        "finish_reason": cast("FinishReason | None", job.finish_reason),
        "usage": {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.completion_tokens,
            "cached_tokens": job.cached_tokens,
        },
        "error": show_error(job.error),
        "attempts": job.attempts,
        "attempt_history": [vars(attempt) for attempt in job.history],
        "worker": job.worker,
        "last_event_id": job.last_event_id,
        "priority": job.priority,
        "metadata": job.metadata,
        "request": job.request,
        "created_at": job.created_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
        "timings": job.timings._asdict(),
    }


def show_message(job: Job, store: Store) -> MessageFields:
    """Show a chat's answer taken apart, once its job has ended, or return no fields."""
    if job.is_open or not is_turn(job.view):
        return {}
    reader = MessageReader(job.id, job.view["reading"])
    message = reader.whole(store.answer_events(job))
    reason = job.finish_reason or ""
    if job.status == "completed":
        reason = reader.parser.finish_reason(reason)
    return {"message": message, "message_finish_reason": reason}


def show_error(error: dict[str, str] | None) -> ErrorJson | None:
    return cast(ErrorJson, {"type": "job_error", "param": None, **error}) if error else None


def show_stream(
    updates: Iterable[tuple[int, Update]], form: str, reader: MessageReader | None = None
) -> Generator[str, None, None]:
    """Yield a job's frames. With a `reader`, each event of the log has its `delta`."""
    for _, update in updates:
        yield show_update(update, form, reader)
        # A body that is broken off is the one error that every HTTP client notices.
        unfinished = form == "text" and isinstance(update, End) and update.status != "completed"
        if unfinished or isinstance(update, Lost):
            raise HungUpError


def show_update(update: Update, form: str, reader: MessageReader | None = None) -> str:
    if form == "text":
        return _bare_text(update)
    return _frames(update, _sse if form == "sse" else _ndjson, reader)


def read_through(
    updates: Iterable[tuple[int, Update]], reader: MessageReader, after: int
) -> Iterator[tuple[int, Update]]:
    """Feed the tokens up to `after` to the reader unsent, since later deltas depend on them."""
    for index, update in updates:
        if isinstance(update, list):
            for token in update:
                if token.id <= after:
                    reader.delta(token)
            update = [token for token in update if token.id > after]
        yield index, update


def _bare_text(update: Update) -> str:
    if isinstance(update, list):
        return "".join(token.text for token in update)
    return update.text if isinstance(update, End) else ""


def _frames(update: Update, frame: Frame, reader: MessageReader | None) -> str:
    if isinstance(update, list) and reader:
        return "".join(
            frame("token", each.id, f"{_token(each)}, {_fields({'delta': reader.delta(each)})}")
            for each in update
        )
    if isinstance(update, list) and frame is _sse and not update[0].logprobs:
        # A token is by far the commonest frame, so it is written here without further calls.
        return "".join(
            [
                f'id: {n}\nevent: token\ndata: {{"token_id": {id_}, "text": {wire_text(text)}}}\n\n'
                for n, id_, text, _, _ in update
            ]
        )
    if isinstance(update, list):
        return "".join([frame("token", each.id, _token(each)) for each in update])
    if isinstance(update, Status):
        shown: dict[str, Any] = {"status": update.status, "queue_position": update.queue_position}
        if update.prompt_progress:
            shown["prompt_progress"] = update.prompt_progress._asdict()
        return frame("status", None, _fields(shown))
    if isinstance(update, Lost):
        return frame("error", None, _fields({"error": show_error(update._asdict())}))
    data = update._asdict() | {"error": show_error(update.error)}
    del data["id"]
    return frame(
        "end", update.id, _fields(data | {"delta": reader.delta(update)} if reader else data)
    )


def _token(token: Token) -> str:
    fields = f'"token_id": {token.token_id}, "text": {wire_text(token.text)}'
    if not token.logprobs:
        return fields
    own, *top = token.logprobs
    others = [
        {"token_id": each.token_id, "text": each.text, "logprob": each.logprob} for each in top
    ]
    return f"{fields}, {_fields({'logprob': own.logprob, 'top_logprobs': others})}"


def _fields(data: dict[str, Any]) -> str:
    return wire_json(data)[1:-1]


def _sse(event: str, number: int | None, fields: str) -> str:
    head = "" if number is None else f"id: {number}\n"
    return f"{head}event: {event}\ndata: {{{fields}}}\n\n"


def _ndjson(event: str, number: int | None, fields: str) -> str:
    head = "" if number is None else f' "id": {number},'
    return f'{{"event": "{event}",{head} {fields}}}\n'
