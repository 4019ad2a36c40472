"""The /v1/jobs routes."""

from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import gevent
from flask import Blueprint, Response, jsonify, request

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.job import JOB_ID, OPEN, STATUSES, Job
from tokenspool.tasks.jobs.store import LogPage
from tokenspool.tasks.jobs.view import View, is_turn
from tokenspool.web.chat.message import MessageReader
from tokenspool.web.dialects.jobs.request import JobRequest, make_job
from tokenspool.web.dialects.jobs.search import Search
from tokenspool.web.dialects.jobs.wire import (
    CONTENT_TYPES,
    read_through,
    show_job,
    show_message,
    show_stream,
    show_update,
)
from tokenspool.web.http.access.callers import caller, find_job, no_such_job
from tokenspool.web.http.request import query
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import invalid, quoted
from tokenspool.web.http.request.fields import MAX_TOKENS
from tokenspool.web.http.request.hangup import Hangup
from tokenspool.web.http.request.wire import wire_json
from tokenspool.web.http.services import services
from tokenspool.web.submit.intake import accept
from tokenspool.web.submit.retention import retention_of
from tokenspool.web.submit.streams import admit_reader, chunked, shortcut_for
from tokenspool.web.submit.waiting import await_job

routes = Blueprint("jobs", __name__, url_prefix="/v1/jobs")

MAX_PAGE_SIZE = 1000
MAX_PAGE_BYTES = 16 * 2**20
# How long after an outage a live worker may still be filling in the end of a log.
REFILL_SECONDS = 2.0


@routes.post("")
def submit() -> Response:
    body = read_body()
    asked = validate(JobRequest, body)
    form, has_deltas = _stream_format(), query.flag("deltas")
    model = services().models.choose(asked.model)
    retention = retention_of(asked.retention, services().settings)
    job = make_job(asked, body, model, retention, caller().owner)
    hangup = admit_reader() if asked.stream else None
    [job_id] = accept(model.queue, [job], body).ids
    headers = {"Location": f"/v1/jobs/{job_id}", "X-Job-Id": job_id}
    if hangup:
        reader = _reader_of(job_id, job.view) if has_deltas else None
        return _stream(job_id, 0, form, hangup, headers, reader)
    try:
        response = _show(find_job(job_id))
    except RedisAwayError:
        # It was stored, so it is accepted, whatever has happened since.
        response = jsonify(show_job(job.as_submitted(job_id, model.name.id)))
    response.status_code = 202
    response.headers.update(headers)
    return response


@routes.get("/<job_id>")
def get(job_id: str) -> Response:
    return _show(await_job(job_id))


@routes.get("/<job_id>/stream")
def stream(job_id: str) -> Response:
    form, hangup = _stream_format(), admit_reader()
    # A browser reconnects to its first URL, so the header knows better.
    name = "Last-Event-ID" if request.headers.get("Last-Event-ID") else "after"
    after = query.parse_integer(
        name, request.headers.get(name) or request.args.get(name) or "0", 0, MAX_TOKENS
    )
    page = None
    # Any error status stops an EventSource for good, so an outage is waited out in the stream.
    with suppress(RedisAwayError):
        page = _find_log(job_id, after)
    if page and after > page.progress.last_event_id:
        last = page.progress.last_event_id
        raise invalid(name, f"{name} is {after}, and the job's last event is {last}.", "beyond_log")
    if page and after == page.progress.last_event_id and page.progress.status not in OPEN:
        return Response(status=204)
    reader = _reader_of(job_id, find_job(job_id).view) if query.flag("deltas") else None
    return _stream(job_id, after, form, hangup, {"X-Job-Id": job_id}, reader)


@routes.post("/<job_id>/cancel")
def cancel(job_id: str) -> Response:
    services().store.cancel(find_job(job_id).id)
    job = find_job(job_id)
    if caller().by_token:
        # The token is for cancelling, not for reading.
        return jsonify(id=job.id, status=job.status, finish_reason=job.finish_reason)
    return _show(job)


@routes.delete("/<job_id>")
def delete(job_id: str) -> Response:
    services().store.delete(find_job(job_id).id)
    return Response(status=204)


@routes.get("")
def list_jobs() -> Response:
    query.refuse_others(("status", "limit", "after", "search"), prefix="metadata.")
    limit, after = query.integer("limit", 20, 1, MAX_PAGE_SIZE), request.args.get("after") or None
    if after and not JOB_ID.fullmatch(after):
        raise invalid("after", f"after must be a job's id, not {quoted(after)}.")
    named = [name for text in request.args.getlist("status") for name in text.split(",") if name]
    wanted = {query.one_of("status", name, STATUSES) for name in named} or STATUSES
    filters = {k.partition(".")[2]: v for k, v in request.args.items() if k.startswith("metadata.")}

    def matches(metadata: dict[str, Any]) -> bool:
        found = {name: metadata[name] for name in filters if name in metadata}
        return {k: v if isinstance(v, str) else wire_json(v) for k, v in found.items()} == filters

    store, who = services().store, caller()
    statuses = [status for status in STATUSES if status in wanted]
    ids = store.newest(None if who.sees_all else who.owner, statuses, after, matches)
    search = Search(store, request.args.get("search", ""))
    found = (job for job in map(store.get, search.among(ids)) if job and who.sees(job.owner))
    jobs = (job for job in found if job.status in wanted and matches(job.metadata))
    page: JsonArray[Any] = JsonArray()
    for job in islice(jobs, limit):
        after = job.id
        page.append(show_job(job))
        if page.spool.size > MAX_PAGE_BYTES:
            break
    next_after = after if any(jobs) else search.stopped_at
    return jsonify(data=page, has_more=bool(next_after), next_after=next_after)


def _show(job: Job) -> Response:
    return jsonify(show_job(job) | show_message(job, services().store))


def _stream_format() -> str:
    return query.one_of("format", request.args.get("format") or "sse", list(CONTENT_TYPES))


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
) -> Response:
    relay, who = services().relay, caller()
    shortcut = None if reader else shortcut_for(lambda _, tokens: show_update(tokens, form))

    def chunks() -> Generator[str, None, None]:
        updates = relay.follow(
            [job_id], 0 if reader else after, hangup=hangup, sees=who.sees, shortcut=shortcut
        )
        with closing(updates):
            unseen = read_through(updates, reader, after) if reader else updates
            yield from show_stream(unseen, form, reader)

    return chunked(chunks(), CONTENT_TYPES[form], headers)
