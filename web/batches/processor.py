"""A batch's lines: from their requests to jobs, and from those jobs' ends to results."""

import math
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain
from typing import NamedTuple, cast

from tokenspool.tasks.batches.lease import BatchLease, Entry, LeaseLostError, Result
from tokenspool.tasks.batches.store import Batch
from tokenspool.tasks.errors import (
    FileGoneError,
    ImageGoneError,
    ModelGoneError,
    OwnerFullError,
    QueueFullError,
    RedisFullError,
)
from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.jobs.view import LineView, View
from tokenspool.tasks.keys.budget import Budget, cut_at
from tokenspool.tasks.keys.store import ApiKey
from tokenspool.tasks.models.catalog import ModelFailedError
from tokenspool.tasks.redis.records import load_record
from tokenspool.units import DAY
from tokenspool.web.batches import wire
from tokenspool.web.batches.default_model import DefaultModel
from tokenspool.web.batches.endpoints import ENDPOINTS
from tokenspool.web.batches.lines import LineRequest
from tokenspool.web.batches.suspects import KILLER, MAX_DEATHS, Suspects
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.errors import ApiError, as_api_error, invalid
from tokenspool.web.http.request.parsing import check_values
from tokenspool.web.http.services import Services
from tokenspool.web.http.services.turns import current_owner
from tokenspool.web.submit.foreground import not_completed, without_request
from tokenspool.web.submit.intake import notices, ready_to_store

# From these sizes on, noting a line as a suspect costs nothing beside its work.
HEAVY_BYTES = 2**16
HEAVY_TOKENS = 1000
STOPPED = {
    "cancel": ApiError(422, "batch_cancelled", "The batch was cancelled before this line ended."),
    "expire": ApiError(422, "batch_expired", "The batch's window closed before this line ended."),
}
NO_RETENTION = (
    "A batch's line takes no retention: its job is erased as it ends, and the batch's"
    " output_expires_after says how long its result is kept."
)


class RetryLaterError(Exception):
    """The line must wait: there is no room for its jobs, or no model yet."""


class Prepared(NamedTuple):
    queue: str
    jobs: list[NewJob]

    @property
    def image_bytes(self) -> int:
        return sum(image.size for job in self.jobs[:1] for image in job.images)


class LineProcessor:
    def __init__(self, services: Services, batch: Batch, lease: BatchLease):
        self._services, self._models = copy(services), services.models
        self._batch = batch
        self._endpoint = ENDPOINTS[batch.endpoint]
        self._submitter = load_record(Caller, batch.caller)
        self._default = DefaultModel(services.models, batch, lease)
        self._suspects = Suspects(lease)

    @property
    def key(self) -> ApiKey:
        return self._services.keyring.key_of(self._batch.owner)

    @property
    def _caller(self) -> Caller:
        """The batch's submitter, with the limits that its key has now."""
        return Caller.of(key) if (key := self.key).id else self._submitter

    def look_at_models(self) -> None:
        """Read the models' catalog, once for the lines that are prepared next."""
        self._services.models = self._models.as_of_now()

    def prepare(self, entry: Entry, request: LineRequest) -> Prepared | Result:
        """Make a line's jobs. A request that is refused has its result at once."""
        if self._suspects.deaths(entry.line) >= MAX_DEATHS:
            return self.refused(entry, KILLER)
        is_heavy = entry.end - entry.start > HEAVY_BYTES
        try:
            return self._suspects.watch(entry.line, lambda: self._prepare(entry, request), is_heavy)
        except LeaseLostError:
            raise
        except Exception as error:
            return self.refused(entry, error)

    def submit(self, lines: Sequence[Prepared]) -> None:
        """Store and dispatch the lines' jobs, or raise RetryLaterError if there is no room.

        It raises StorageFullError or BudgetError if the batch's key has no room for them.
        Half of the queue, and of what a key may have open, is left for other requests.
        """
        max_queued, own = self._services.settings.max_queued, self._caller.max_open
        for queue in dict.fromkeys(line.queue for line in lines):
            each = [line.jobs for line in lines if line.queue == queue]
            jobs, most = list(chain.from_iterable(each)), max(map(len, each))
            limits = max(most, max_queued // 2), own and max(most, own // 2)
            admission = Admission(self._batch.owner, *limits)
            try:
                self._services.store.submit(queue, jobs, admission)
            except (QueueFullError, OwnerFullError, RedisFullError, ModelGoneError) as error:
                raise RetryLaterError from error
            except (ImageGoneError, FileGoneError) as error:  # The next try refuses that line.
                raise RetryLaterError from error

    def cut_at(self, entry: Entry) -> int:
        """Return the tokens at which the key's budget ended one of a line's jobs, or 0."""
        return 0 if self.key.tokens_per_day is None else cut_at(self._services.redis, entry.jobs)

    def result(
        self, entry: Entry, jobs: Iterable[Job | None], tokens: int, directive: str
    ) -> Result | None:
        """Make the result of a line whose jobs ended with `tokens` in all, unless one is gone."""
        deaths = self._suspects.deaths(entry.line)
        if deaths and directive in STOPPED:
            return self.stopped(entry, directive)
        if deaths >= MAX_DEATHS:
            return self.refused(entry, KILLER)
        is_heavy = tokens > HEAVY_TOKENS or entry.end - entry.start > HEAVY_BYTES
        return self._suspects.watch(
            entry.line, lambda: self._result(entry, jobs, directive), is_heavy
        )

    def _result(self, entry: Entry, found: Iterable[Job | None], directive: str) -> Result | None:
        jobs = [without_request(job) if n else job for n, job in enumerate(found) if job]
        if len(jobs) < len(entry.jobs):
            return None
        try:
            for job in jobs:
                if job.status == "cancelled" and directive in STOPPED:
                    return self.stopped(entry, directive)
                if job.status != "completed":
                    raise not_completed(job.error)
            body = self._endpoint.answer(jobs, self._services)
            return wire.answered(self._batch.id, entry, body, jobs)
        except Exception as error:
            return self.refused(entry, error)

    def is_suspect(self, result: Result) -> bool:
        return bool(self._suspects.deaths(result.entry.line))

    def stopped(self, entry: Entry, directive: str) -> Result:
        return wire.refused(self._batch.id, entry, STOPPED[directive], was_run=False)

    def _prepare(self, entry: Entry, request: LineRequest) -> Prepared:
        body, batch, settings = request.body, self._batch, self._services.settings
        current_owner.set(batch.owner)
        check_values(body)
        if body.get("retention") is not None:
            raise invalid("retention", NO_RETENTION)
        if body.get("model") in (None, ""):
            body = body | {"model": self._default.name()}
        if (own := self._caller.max_open) == 0:
            raise invalid(None, "This API key may run no job.")
        queue, jobs = self._endpoint.prepare(body, self._services, self._caller)
        if len(jobs) > (most := min(settings.max_queued, math.inf if own is None else own)):
            raise invalid(None, f"The line makes {len(jobs)} jobs, and only {most} may wait.")
        # A line can wait for a new day, so the whole budget bounds its answer.
        budget = Budget(self.key.tokens_per_day)
        jobs = ready_to_store(jobs, batch.owner, body.get("webhook_url"), settings, budget)
        if headers := notices(jobs[0]):
            jobs[0].view = cast(View, {**jobs[0].view, **LineView(headers=headers)})
        # A result must wait for a feeder, however long the API is down.
        for job in jobs:
            job.view = cast(View, {**job.view, **LineView(batch_id=batch.id)})
            job.priority, job.retention = "low", batch.deadline - batch.created_at + DAY
            job.budgeted = budget.to_reserve_for_line(job.spec, entry.cut_at)
            job.stays = True
        batch.origin.mark(jobs, batch.id)
        entry.jobs = [job.id for job in jobs]
        return Prepared(queue, jobs)

    def refused(self, entry: Entry, error: Exception) -> Result:
        failure = as_api_error(error)
        if failure.status in (429, 503) and not isinstance(error, ModelFailedError):
            raise RetryLaterError from error
        return wire.refused(self._batch.id, entry, failure)
