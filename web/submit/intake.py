"""Accepting jobs, in any dialect: the limits, the idempotency key, the store, then Celery."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flask import Response, after_this_request, g, request

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.errors import (
    CallInDoubtError,
    KeyReusedError,
    OwnerFullError,
    QueueFullError,
    RedisAwayError,
)
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import PRIORITIES
from tokenspool.tasks.jobs.store import Submitted
from tokenspool.tasks.jobs.submits import Admission, CallNote
from tokenspool.tasks.jobs.view import TurnView, is_turn
from tokenspool.tasks.keys.budget import Budget, read_budget
from tokenspool.tasks.pacing import encode_paced
from tokenspool.units import show_seconds
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.request.origin import origin
from tokenspool.web.http.services import services
from tokenspool.web.relay.webhooks.guard import with_webhook
from tokenspool.web.submit.answer_limits import within_answer_limits

MAX_KEY_CHARACTERS = 1024
DOUBT_SECONDS, ASK_EVERY = 10, 0.25
LOOSENED_HEADER = "X-Schema-Loosened"
LEFT_OUT_HEADER = "X-Tools-Left-Out"
# A header that is too long makes nginx answer 502.
MAX_HEADER_CHARACTERS = 1000


def accept(
    queue: str, jobs: Sequence[NewJob], body: dict[str, Any], note: CallNote | None = None
) -> Submitted:
    """Store all of one request's jobs, or none. For a retry, return those of the first try."""
    settings, who = services().settings, caller()
    if who.highest_priority == "low" and not body.get("priority"):
        jobs = [replace(j, priority="low") if j.priority == "normal" else j for j in jobs]
    if any(PRIORITIES.index(j.priority) < PRIORITIES.index(who.highest_priority) for j in jobs):
        message = f"This API key's highest priority is {who.highest_priority}."
        raise invalid("priority", message, "priority_not_allowed")
    webhook_url = body.get("webhook_url") or settings.webhook_url
    jobs = ready_to_store(jobs, who.owner, webhook_url, settings, _budget_for(jobs, who.owner))
    origin().mark(jobs)
    admission = Admission(who.owner, settings.max_queued, who.max_open, *idempotency(body), note)
    try:
        submitted = _submit(queue, jobs, admission)
    except QueueFullError:
        message = (
            f"The model's queue is full: {settings.max_queued} jobs may wait. Try again later."
        )
        raise ApiError(429, "queue_full", message) from None
    except OwnerFullError:
        raise _too_many_jobs() from None
    except KeyReusedError:
        raise key_reused() from None
    except RedisAwayError as error:
        if not error.may_have_run:
            raise
        raise _perhaps_stored(error, jobs[0].id, can_retry=bool(admission.idempotency)) from error
    if headers := notices(jobs[0]):
        _add_headers(headers)
    return submitted


def _submit(queue: str, jobs: Sequence[NewJob], admission: Admission) -> Submitted:
    """Submit. Just after an outage, a retry waits to learn whether its first call still lives."""
    store, until = services().store, time.monotonic() + DOUBT_SECONDS
    while time.monotonic() < until:
        with suppress(CallInDoubtError):
            return store.submit(queue, jobs, admission)
        time.sleep(ASK_EVERY)
    return store.submit(queue, jobs, admission)


def retention_of(asked: float | None, settings: ApiSettings) -> float:
    """Return the seconds that a request asks for, or the default. Raise a 400 beyond the bound."""
    most = settings.max_retention or settings.retention
    if asked and asked > most:
        raise invalid(
            "retention",
            f"retention is {show_seconds(asked)}, and this server keeps a job for at most"
            f" {show_seconds(most)}. Its operator can raise --max-retention.",
        )
    return asked or settings.retention


def refuse_if_at_limit() -> None:
    """Refuse a key with no room for a job before costly work, unless its request is a retry."""
    store, who = services().store, caller()
    if who.max_open is not None and store.count_open(who.owner) >= who.max_open:
        digest, _ = idempotency({})
        if not store.knows_request(digest, call_digest(g.get("body", {}))):
            raise _too_many_jobs()


def ready_to_store(
    jobs: Sequence[NewJob], owner: str, webhook_url: object, settings: ApiSettings, budget: Budget
) -> list[NewJob]:
    """Give a request's jobs their owner's prefix cache, their answer's limits and their webhook."""
    for job in jobs:
        job.spec.cache_scope = owner
    jobs = within_answer_limits(jobs, budget.unused)
    for job in jobs:
        job.budgeted = budget.to_reserve(job.spec)
    return with_webhook(jobs, webhook_url, settings)


def _budget_for(jobs: Sequence[NewJob], owner: str) -> Budget:
    """Read the key's budget, if it has one and that is to bound an answer."""
    shared = services()
    has_budget = shared.keyring.key_of(owner).tokens_per_day is not None
    is_open_ended = any(job.spec.is_open_ended for job in jobs)
    return read_budget(shared.redis, owner) if has_budget and is_open_ended else Budget(None)


def notices(job: NewJob) -> dict[str, str]:
    """Return the headers that name what a job leaves out of its request, if anything."""
    view: TurnView = job.view if is_turn(job.view) else {"reading": {}}
    loosened = GrammarNotes.of(job.spec.grammar).loosened + view.get("loosened", [])
    lists = {LOOSENED_HEADER: loosened, LEFT_OUT_HEADER: view.get("left_out", [])}
    return {name: _listed(items) for name, items in lists.items() if items}


def _listed(items: list[str]) -> str:
    shown: list[str] = []
    room = MAX_HEADER_CHARACTERS
    for item in items:
        if (room := room - len(item) - 2) < 0:
            shown.append(f"and {len(items) - len(shown)} more")
            break
        shown.append(item)
    return ", ".join(shown)


def idempotency(body: dict[str, Any]) -> tuple[str, str]:
    """Return digests of the caller's Idempotency-Key and of the request, or two empty strings."""
    if not (key := request.headers.get("Idempotency-Key")):
        return "", ""
    if len(key) > MAX_KEY_CHARACTERS:
        message = f"Idempotency-Key has {len(key)} characters; the limit is {MAX_KEY_CHARACTERS}."
        raise invalid("Idempotency-Key", message)
    return _digest([caller().owner, key]), fingerprint(body)


def call_digest(body: dict[str, Any]) -> str:
    """Digest the caller's key and request, by which a retry with no Idempotency-Key is known."""
    return fingerprint(body, caller().owner)


def fingerprint(body: dict[str, Any], *scope: str) -> str:
    """Digest a request. The stream fields are left out, since a retry may ask for a stream."""
    meaning = {k: v for k, v in body.items() if v is not None and not k.startswith("stream")}
    return _digest([request.path, meaning, *scope])


def key_reused() -> ApiError:
    message = "This Idempotency-Key was used before, with another request."
    return ApiError(422, "idempotency_key_reused", message, "Idempotency-Key")


def _too_many_jobs() -> ApiError:
    message = f"This API key may have {caller().max_open} unfinished jobs. Try again later."
    return ApiError(429, "too_many_jobs", message)


def _add_headers(headers: dict[str, str]) -> None:
    @after_this_request
    def add(response: Response) -> Response:
        response.headers.update(headers)
        return response


def _digest(value: object) -> str:
    digest = hashlib.sha256()
    for piece in encode_paced(json.JSONEncoder(sort_keys=True), value):
        digest.update(piece.encode())
    return digest.hexdigest()[:40]


def _perhaps_stored(error: RedisAwayError, job_id: str, can_retry: bool) -> ApiError:
    advice = "Try again with the same Idempotency-Key" if can_retry else f"Look for {job_id} first"
    message = f"{error.reason}, and the job may have been stored. {advice}."
    headers = {"X-Job-Id": job_id, "x-should-retry": json.dumps(can_retry)}
    return ApiError(503, "redis_unavailable", message, headers=headers)
