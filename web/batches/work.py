"""One line of a batch: from its request to jobs, and from their ends to its result."""

from dataclasses import fields, replace

from tasks.batch_lease import BatchLease, Entry, Result
from tasks.batches import Batch
from tasks.errors import CardGoneError, OwnerFullError, QueueFullError, RedisFullError
from tasks.job import Job, NewJob
from tasks.store import Admission
from web.batches import wire
from web.batches.endpoints import ENDPOINTS
from web.batches.lines import Request
from web.body import check_object
from web.callers import Caller
from web.errors import ApiError, as_api_error, invalid
from web.services import Services
from web.webhooks.guard import with_webhook

DAY = 86400
STOPPED = {
    "cancel": ApiError(422, "batch_cancelled", "The batch was cancelled before this line ended."),
    "expire": ApiError(422, "batch_expired", "The batch's window closed before this line ended."),
}


class NotNowError(Exception):
    """The line must wait: there is no room for its jobs, or no model yet."""


class Work:
    def __init__(self, services: Services, batch: Batch, lease: BatchLease):
        self._services = services
        self._batch = batch
        self._lease = lease
        self._endpoint = ENDPOINTS[batch.endpoint]
        known = {each.name for each in fields(Caller)} & batch.caller.keys()
        self._caller = Caller(**{name: batch.caller[name] for name in known})

    def submit(self, entry: Entry, request: Request) -> Result | None:
        """A request that is refused has its result at once."""
        try:
            card, jobs = self._prepare(request)
            admission = self._admission(len(jobs))
        except Exception as error:
            return self._refused(entry, error)
        entry.jobs = [job.id for job in jobs]
        self._lease.record(entry)
        try:
            self._services.store.submit(card, jobs, admission)
        except (QueueFullError, OwnerFullError, RedisFullError, CardGoneError) as error:
            raise NotNowError from error
        self._services.dispatcher.send(card, len(jobs))
        return None

    def result(self, entry: Entry, jobs: list[Job], order: str) -> Result:
        try:
            for job in jobs:
                if job.status == "cancelled" and order in STOPPED:
                    return self.stopped(entry, order)
                if job.status != "completed":
                    why = job.error or {
                        "code": "job_cancelled",
                        "message": "Its job was cancelled.",
                    }
                    raise ApiError(422, why["code"], why["message"])
            body = self._endpoint.answer(jobs, self._services)
        except Exception as error:
            return self._refused(entry, error)
        return wire.answered(self._batch.id, entry, body, jobs)

    def stopped(self, entry: Entry, order: str) -> Result:
        return wire.refused(self._batch.id, entry, STOPPED[order], was_run=False)

    def _prepare(self, request: Request) -> tuple[str, list[NewJob]]:
        body, batch = check_object(request.body), self._batch
        card, jobs = self._endpoint.prepare(body, self._services, self._caller)
        jobs = with_webhook(jobs, body.get("webhook_url"), self._services.settings)
        # A result must wait for a feeder, however long the API is down.
        kept = batch.deadline - batch.created_at + DAY
        jobs = [replace(job, spec=replace(job.spec, cache_scope=batch.owner)) for job in jobs]
        return card, [replace(job, priority="low", retention=kept) for job in jobs]

    def _admission(self, jobs: int) -> Admission:
        """Half of the queue, and of what a key may have open, is left for other requests."""
        queue, own = self._services.settings.max_queued, self._caller.max_open
        if jobs > (most := min(queue, own or queue)):
            raise invalid("n", f"The line makes {jobs} jobs, and only {most} may wait at a time.")
        return Admission(self._batch.owner, max(jobs, queue // 2), own and max(jobs, own // 2))

    def _refused(self, entry: Entry, error: Exception) -> Result:
        failure = as_api_error(error)
        if failure.status in (429, 503):
            raise NotNowError from error
        return wire.refused(self._batch.id, entry, failure)
