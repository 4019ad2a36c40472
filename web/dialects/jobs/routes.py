"""The /v1/jobs routes."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, Literal, cast

import gevent
from flask import Blueprint, request
from pydantic import Field

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.job import JOB_ID, OPEN, STATUSES, Job, Status
from tokenspool.tasks.jobs.listing import Listing, named_job
from tokenspool.tasks.jobs.spec import Priority
from tokenspool.tasks.jobs.store import LogPage
from tokenspool.tasks.jobs.view import View, is_turn
from tokenspool.tasks.jobs.words import Search
from tokenspool.web.chat.message import MessageReader
from tokenspool.web.dialects.jobs.request import JobRequest, make_job
from tokenspool.web.dialects.jobs.wire import (
    CONTENT_TYPES,
    FinishReason,
    JobJson,
    JobStateJson,
    read_through,
    show_job,
    show_message,
    show_stream,
    show_update,
)
from tokenspool.web.http.access.callers import caller, find_job, no_such_job, require_admin
from tokenspool.web.http.openapi.declarations import (
    IDEMPOTENT,
    Accepted,
    After,
    NoContent,
    PageJson,
    takes,
)
from tokenspool.web.http.request import query
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import invalid, quoted
from tokenspool.web.http.request.fields import MAX_TOKENS
from tokenspool.web.http.request.hangup import Hangup
from tokenspool.web.http.services import services
from tokenspool.web.submit.intake import accept, retention_of
from tokenspool.web.submit.streams import Stream, admit_reader, chunked, shortcut_for
from tokenspool.web.submit.waiting import Wait, await_job

routes = Blueprint("jobs", __name__, url_prefix="/v1/jobs")

MAX_PAGE_SIZE = 1000
MAX_SEARCH_CHARACTERS = 200
MAX_PAGE_BYTES = 16 * 2**20
# How long after an outage a live worker may still be filling in the end of a log.
REFILL_SECONDS = 2.0

JobStream = Annotated[Stream, *CONTENT_TYPES.values()]
Format = Literal["sse", "ndjson", "text"]
Deltas = Annotated[bool, Field(description="Each event also has its part of the message.")]
EventId = Annotated[int, Field(ge=0, le=MAX_TOKENS, description="The last event read.")]
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]
Statuses = Annotated[str, Field(description="One, or several joined by commas.")]
Words = Annotated[str, Field(description="An id, or whole words and quoted phrases of the job.")]
Owner = Annotated[str, Field(description="For admins: the name or id of an API key.")]
UrlToken = Annotated[str, Field(description="In place of a key, as in the job's own URLs.")]


@routes.post("")
@takes(JobRequest, IDEMPOTENT)
def submit(*, format: Format = "sse", deltas: Deltas = False) -> Accepted[JobJson] | JobStream:
    """Submit a job; with stream, also follow it."""
    body = read_body()
    asked = validate(JobRequest, body)
    model = services().models.choose(asked.model)
    retention = retention_of(asked.retention, services().settings)
    job = make_job(asked, body, model, retention, caller().owner)
    hangup = admit_reader() if asked.stream else None
    [job_id] = accept(model.queue, [job], body).ids
    headers = {"Location": f"/v1/jobs/{job_id}", "X-Job-Id": job_id}
    if hangup:
        reader = _reader_of(job_id, job.view) if deltas else None
        return _stream(job_id, 0, format, hangup, headers, reader)
    try:
        return _show(find_job(job_id)), 202, headers
    except RedisAwayError:
        # It was stored, so it is accepted, whatever has happened since.
        return show_job(job.as_submitted(job_id, model.name.id)), 202, headers


@routes.get("/<job_id>")
def get(job_id: str, *, wait: Wait = 0) -> JobJson:
    """Read a job, or wait so many seconds for its end."""
    return _show(await_job(job_id, wait))


@routes.get("/<job_id>/stream")
@takes(headers=("Last-Event-ID",), token=UrlToken)
def stream(
    job_id: str, *, after: EventId = 0, format: Format = "sse", deltas: Deltas = False
) -> JobStream | NoContent:
    """Follow a job's events; 204 when the reader has them all."""
    name, hangup = "after", admit_reader()
    # A browser reconnects to its original URL, so the header is newer than `after`.
    if header := request.headers.get("Last-Event-ID"):
        name, after = "Last-Event-ID", query.parse("Last-Event-ID", header, EventId)
    page = None
    # Any error status stops an EventSource for good, so an outage is waited out in the stream.
    with suppress(RedisAwayError):
        page = _find_log(job_id, after)
    if page and after > page.progress.last_event_id:
        last = page.progress.last_event_id
        raise invalid(name, f"{name} is {after}, and the job's last event is {last}.", "beyond_log")
    if page and after == page.progress.last_event_id and page.progress.status not in OPEN:
        return "", 204
    reader = _reader_of(job_id, find_job(job_id).view) if deltas else None
    return _stream(job_id, after, format, hangup, {"X-Job-Id": job_id}, reader)


@routes.post("/<job_id>/cancel")
@takes(token=UrlToken)
def cancel(job_id: str) -> JobJson | JobStateJson:
    """Cancel a job."""
    services().store.cancel(find_job(job_id).id)
    job = find_job(job_id)
    if caller().by_token:
        # The token is for cancelling, not for reading.
        reason = cast("FinishReason | None", job.finish_reason)
        return JobStateJson(id=job.id, status=job.status, finish_reason=reason)
    return _show(job)


@routes.delete("/<job_id>")
def delete(job_id: str) -> NoContent:
    """Cancel a job and erase it."""
    services().store.delete(find_job(job_id).id)
    return "", 204


@routes.get("")
@takes(status=Statuses)
def list_jobs(
    *,
    search: Words = "",
    owner: Owner = "",
    model: str = "",
    priority: Priority | None = None,
    limit: Limit = 20,
    after: After = "",
) -> PageJson[JobJson]:
    """List jobs, newest first; metadata.KEY=VALUE also filters."""
    query.refuse_others(("status", *query.parameters_of(list_jobs)), prefix="metadata.")
    if after and not JOB_ID.fullmatch(after):
        raise invalid("after", f"after must be a job's id, not {quoted(after)}.")
    if len(search) > MAX_SEARCH_CHARACTERS:
        raise invalid("search", f"search may have {MAX_SEARCH_CHARACTERS} characters.")
    named = [name for each in request.args.getlist("status") for name in each.split(",") if name]
    wanted = JobFilter(
        _listed_owner(owner),
        {query.parse("status", name, Status) for name in named} or STATUSES,
        model or None,
        priority,
        {k.partition(".")[2]: v for k, v in request.args.items() if k.startswith("metadata.")},
        Search(search) if search.strip() else None,
    )
    listing = Listing(services().store, wanted)
    if job_id := named_job(search):
        jobs: Iterator[Job] = filter(
            wanted.allows_job, filter(None, [services().store.get(job_id)])
        )
    else:
        jobs = listing.jobs(after or None, limit + 1)
    page: JsonArray[JobJson] = JsonArray()
    for job in islice(jobs, limit):
        after = job.id
        page.append(show_job(job))
        if page.spool.size > MAX_PAGE_BYTES:
            break
    next_after = after if any(jobs) else listing.stopped_at
    return {"data": page, "has_more": bool(next_after), "next_after": next_after}


def _listed_owner(name: str) -> str | None:
    if not name:
        return None if caller().sees_all else caller().owner
    require_admin("list jobs by owner")
    # If several keys have had this name, the latest one is meant.
    for each in reversed(services().keyring.refresh().keys):
        if name in (each.id, each.name):
            return each.id
    raise invalid("owner", f"No API key has the name or id {quoted(name)}.")


def _show(job: Job) -> JobJson:
    return {**show_job(job), **show_message(job, services().store)}


def _reader_of(job_id: str, view: View) -> MessageReader:
    return MessageReader(job_id, view["reading"] if is_turn(view) else {})


def _find_log(job_id: str, after: int) -> LogPage:
    while True:
        page = services().store.read(job_id, limit=0) if JOB_ID.fullmatch(job_id) else None
        if not page or not caller().sees(page.owner):
            raise no_such_job(job_id)
        may_refill = services().relay.seconds_since_outage < REFILL_SECONDS
        if after <= page.progress.last_event_id or not (
            may_refill and page.progress.status in OPEN
        ):
            return page
        gevent.sleep(0.1)


def _stream(
    job_id: str,
    after: int,
    form: str,
    hangup: Hangup,
    headers: dict[str, str],
    reader: MessageReader | None,
) -> Stream:
    shortcut = None if reader else shortcut_for(lambda _, tokens: show_update(tokens, form))
    updates = services().relay.follow(
        [job_id], 0 if reader else after, hangup=hangup, sees=caller().sees, shortcut=shortcut
    )
    unseen = read_through(updates, reader, after) if reader else updates
    return chunked(updates, show_stream(unseen, form, reader), CONTENT_TYPES[form], headers)
