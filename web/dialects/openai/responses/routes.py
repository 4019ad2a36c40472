"""The /v1/responses routes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, cast

from flask import Blueprint, request
from pydantic import Field
from typing_extensions import TypedDict

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.tasks.jobs.view import View
from tokenspool.web.dialects.openai.responses import open_responses
from tokenspool.web.dialects.openai.responses.conversation import Recall
from tokenspool.web.dialects.openai.responses.request import ResponseRequest, prepare_response
from tokenspool.web.dialects.openai.responses.stored import find_response, show_stored
from tokenspool.web.dialects.openai.responses.wire import (
    Replay,
    ResponseItemJson,
    ResponseJson,
    show_stream,
)
from tokenspool.web.http.access.callers import caller, find_job
from tokenspool.web.http.openapi.declarations import (
    IDEMPOTENT,
    After,
    DeletedJson,
    Headers,
    Order,
    PageJson,
    takes,
)
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.request.errors import invalid, quoted
from tokenspool.web.http.request.fields import MAX_TOKENS
from tokenspool.web.http.request.hangup import Hangup
from tokenspool.web.http.services import services
from tokenspool.web.relay.cursor import Updates
from tokenspool.web.submit.foreground import Call, Deferred, with_few_statuses
from tokenspool.web.submit.intake import accept
from tokenspool.web.submit.streams import SSE, Stream, admit_reader, chunked

routes = Blueprint("responses", __name__, url_prefix="/v1/responses")

MAX_PAGE_SIZE = 100
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]
SequenceNumber = Annotated[
    int, Field(ge=-1, le=MAX_TOKENS, description="The last sequence_number read.")
]

Answer = tuple[ResponseJson, Headers]


class InputTokensJson(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


@routes.post("")
@takes(ResponseRequest, IDEMPOTENT)
def create() -> Deferred[ResponseJson] | Answer | Stream:
    """Create a response."""
    body, shared = read_body(), services()
    queue, [job] = prepare_response(body, shared, caller())
    if body.get("background"):
        return _start(queue, job, body)
    call = Call(queue, [job], body)
    if body.get("stream"):
        return call.stream(partial(_events, call.ids[0], job.view))
    return call.answer(lambda ended: _restated(show_stored(ended[0], shared.store)), any_end=True)


@routes.post("/input_tokens")
@takes(ResponseRequest)
def input_tokens() -> InputTokensJson:
    """Count the tokens of a response's prompt."""
    asked, shared = ResponseRequest.read(read_body()), services()
    model = shared.models.choose(asked.model)
    turn = asked.plan(model, caller().owner, asked.recall(shared.store, caller()).items)
    return {"object": "response.input_tokens", "input_tokens": len(turn.prompt)}


@routes.get("/<response_id>")
def retrieve(
    response_id: str, *, stream: bool = False, starting_after: SequenceNumber = -1
) -> Answer | Stream:
    """Read a response, or resume its stream."""
    job = _find(response_id)
    if stream:
        return _stream(job.id, job.view, starting_after, admit_reader())
    return _show(job)


@routes.post("/<response_id>/cancel")
def cancel(response_id: str) -> Answer:
    """Cancel a response."""
    services().store.cancel(_find(response_id).id)
    return _show(_find(response_id))


@routes.delete("/<response_id>")
def delete(response_id: str) -> DeletedJson:
    """Cancel a response and erase it."""
    services().store.delete(_find(response_id).id)
    return {"id": response_id, "object": "response", "deleted": True}


@routes.get("/<response_id>/input_items")
def input_items(
    response_id: str, *, order: Order = "desc", limit: Limit = 20, after: After = ""
) -> PageJson[ResponseItemJson]:
    """List a response's conversation."""
    job = _find(response_id)
    items = Recall(services().store, caller()).input_items(job)[:: 1 if order == "asc" else -1]
    if after:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise invalid("after", f"after: the response has no input item {quoted(after)}.")
        items = items[ids.index(after) + 1 :]
    page = cast(list[ResponseItemJson], items[:limit])
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return PageJson(
        object="list", data=page, first_id=first, last_id=last, has_more=len(items) > limit
    )


def _find(response_id: str) -> Job:
    return find_response(response_id, services().store, caller())


def _show(job: Job) -> Answer:
    return _restated(show_stored(job, services().store)), {"X-Job-Id": job.id}


def _restated(response: ResponseJson) -> ResponseJson:
    is_asked = open_responses.HEADER in request.headers
    return open_responses.restate(response) if is_asked else response


def _events(job_id: str, view: View, updates: Updates, after: int = -1) -> Iterator[str]:
    is_open_responses = open_responses.HEADER in request.headers
    return show_stream(Replay(job_id, view), updates, services().store, after, is_open_responses)


def _start(queue: str, job: NewJob, body: dict[str, Any]) -> Answer | Stream:
    hangup = admit_reader() if body.get("stream") else None
    [job_id], is_repeat = accept(queue, [job], body)
    if hangup:
        return _stream(job_id, job.view, -1, hangup)
    # It was stored, so it is accepted, whatever happens to Redis now.
    with suppress(RedisAwayError):
        if is_repeat:
            return _show(find_job(job_id))
    return _restated(Replay(job_id, job.view).response("queued")), {"X-Job-Id": job_id}


def _stream(job_id: str, view: View, after: int, hangup: Hangup) -> Stream:
    updates = services().relay.follow([job_id], hangup=hangup, sees=caller().sees)
    chunks = _events(job_id, view, with_few_statuses(updates), after)
    return chunked(updates, chunks, SSE, {"X-Job-Id": job_id})
