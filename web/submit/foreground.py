"""A call whose client waits for its jobs. When the client leaves, they are cancelled."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import gevent
from flask import Response, jsonify, request

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.events import End
from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import ApiError, as_api_error
from tokenspool.web.http.request.hangup import HungUpError
from tokenspool.web.http.services import services
from tokenspool.web.relay.cursor import GONE, Lost, Status, Updates
from tokenspool.web.relay.shortcut import Shortcut, ShowTokens
from tokenspool.web.submit.intake import accept
from tokenspool.web.submit.rejoining import note_for
from tokenspool.web.submit.streams import SSE, Stream, admit_reader, chunked, shortcut_for

T = TypeVar("T")
Show = Callable[[list[Job]], T]

RETRY_EVERY = 0.2
# The relay repeats a status after ten quiet seconds, so a keep-alive comes within fifteen.
QUIET_SECONDS = 4
# How long a Redis outage may last before a finished job's answer, or a cancel, is given up.
MAX_READ_SECONDS = 60
MAX_CANCEL_SECONDS = 3600
# A header that is too long makes nginx answer 502.
MAX_IDS_IN_HEADER = 32


class Deferred(Response, Generic[T]):
    """What a view returns in place of waiting, so that the request's body is freed meanwhile.

    `make` must not hold on to that body either. Its response holds a `T`, as JSON.
    """

    def __init__(self, make: Callable[[], Response]):
        self.make = make


class Call:
    def __init__(self, queue: str, jobs: Sequence[NewJob], body: dict[str, Any]):
        self._services, self._sees, self._hangup = services(), caller().sees, admit_reader()
        # The first of several jobs must not expire while the call waits for the last.
        usual, asked = self._services.settings.retention, jobs[0].retention
        self._retention = asked if len(jobs) > 1 and asked < usual else None
        if self._retention:
            jobs = [replace(job, retention=usual, stays=True) for job in jobs]
        self._note = note_for(jobs, body)
        self.ids, is_repeat = accept(queue, jobs, body, self._note)
        self._is_new = not is_repeat
        self.headers = {"X-Job-Id": self.ids[0]}
        if len(self.ids) > 1:
            self.headers["X-Job-Ids"] = ",".join(self.ids[:MAX_IDS_IN_HEADER])
        # A client that sent a key means to come back for the same jobs.
        self._to_cancel = set() if request.headers.get("Idempotency-Key") else set(self.ids)

    def stream(
        self, show: Callable[[Updates], Iterable[str]], show_tokens: ShowTokens | None = None
    ) -> Stream:
        """Stream the jobs. `show_tokens` is a faster `show` for tokens after a job's first."""
        updates = self._updates(shortcut_for(show_tokens) if show_tokens else None)
        response = chunked(updates, show(updates), SSE, self.headers)
        # Not in `_updates`, which never starts if the client has left before the headers.
        response.call_on_close(self._leave)
        return response

    def answer(self, show: Show[T], any_end: bool = False) -> Deferred[T]:
        """Wait for the jobs. Unless `any_end`, one that does not complete fails the call."""
        return Deferred(partial(self._answer, show, any_end))

    def _answer(self, show: Show[T], any_end: bool) -> Response:
        try:
            jobs = self._await_jobs(any_end)
            response = jsonify(retry_through_outage(lambda: show(jobs)))
        except HungUpError:
            # nginx's status for it. No client reads it, but the metrics do.
            raise ApiError(499, "client_left", "The client hung up.") from None
        except Exception as error:
            failure = as_api_error(error)
            # The OpenAI client would otherwise send the request again, and make new jobs.
            failure.headers |= self.headers | {"x-should-retry": "false"}
            raise failure from None
        finally:
            self._leave()
        response.headers.update(self.headers)
        return response

    def _await_jobs(self, any_end: bool) -> list[Job]:
        ended: dict[str, Job] = {}
        ends = self._services.relay.await_ends(self.ids, hangup=self._hangup, are_new=self._is_new)
        with closing(ends):
            while len(ended) < len(self.ids):
                heard = [each for each in next(ends) if each not in ended]
                with suppress(RedisAwayError):  # The relay looks again after the outage.
                    for job in self._services.store.get_all(heard):
                        if not job:
                            raise ApiError(422, *GONE)
                        if not job.is_open:
                            self._to_cancel.discard(job.id)
                            ended[job.id] = job if job.id == self.ids[0] else without_request(job)
                        if job.status != "completed" and not (job.is_open or any_end):
                            raise not_completed(job.error)
        return [ended[job_id] for job_id in self.ids]

    def _updates(self, shortcut: Shortcut | None) -> Updates:
        updates = self._services.relay.follow(
            self.ids, hangup=self._hangup, sees=self._sees, resumable=False, shortcut=shortcut
        )
        with closing(updates):
            for each in with_few_statuses(updates):
                if isinstance(each[1], End):
                    self._to_cancel.discard(self.ids[each[0]])
                yield each

    def _leave(self) -> None:
        if self._note or self._to_cancel or self._retention:
            gevent.spawn(retry_through_outage, self._let_go, MAX_CANCEL_SECONDS)

    def _let_go(self) -> None:
        store = self._services.store
        if self._note and not store.leave_call(self._note, self.ids):
            return
        # The last in the queue first, so that no freed slot goes to a job of this call.
        for job_id in sorted(self._to_cancel, reverse=True):
            store.cancel(job_id)
            self._to_cancel.discard(job_id)
        if self._retention:
            store.shorten_retention(self.ids, self._retention)


def without_request(job: Job) -> Job:
    """Each of a request's jobs has a copy of it, and only the first's is needed."""
    return replace(job, request={}, metadata={})


def with_few_statuses(updates: Updates) -> Updates:
    """Pass updates on, with at most one status in QUIET_SECONDS.

    Statuses become keep-alives, which a simple client may trip on. So a short wait has none.
    """
    due = time.monotonic() + QUIET_SECONDS
    for each in updates:
        if isinstance(each[1], Status):
            if time.monotonic() < due:
                continue
            due = time.monotonic() + QUIET_SECONDS
        yield each


def check_completed(end: End | Lost) -> None:
    """Raise an ApiError unless the job completed."""
    if isinstance(end, Lost):
        raise ApiError(422, end.code, end.message)
    if end.status != "completed":
        raise not_completed(end.error)


def not_completed(error: dict[str, str] | None) -> ApiError:
    """Make the error of a job that failed so, or was cancelled.

    The status is a 4xx, since clients and proxies answer a 5xx by running the request again.
    """
    error = error or {"code": "job_cancelled", "message": "The job was cancelled."}
    return ApiError(422, error["code"], error["message"])


def retry_through_outage(work: Callable[[], T], seconds: float = MAX_READ_SECONDS) -> T:
    """Call `work`, and retry it for up to `seconds` while Redis is away."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return work()
        except RedisAwayError:
            if time.monotonic() > deadline:
                raise
            gevent.sleep(RETRY_EVERY)
