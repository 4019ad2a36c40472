"""Taking on the batches that have no feeder. Any number of API processes share them."""

import logging
import time
from contextlib import closing, suppress
from itertools import count

import gevent
from gevent.event import Event

from tokenspool.tasks.batches.lease import BatchLease, LeaseLostError
from tokenspool.tasks.batches.store import Batches
from tokenspool.tasks.errors import (
    DatabaseAwayError,
    FileGoneError,
    RedisAwayError,
    StorageFullError,
)
from tokenspool.tasks.periodic import repeat
from tokenspool.web.batches.endpoints import ENDPOINTS
from tokenspool.web.batches.feed import Feed
from tokenspool.web.batches.lines import fault, split_lines, validate_lines
from tokenspool.web.http.request.errors import as_api_error, invalid
from tokenspool.web.http.services import Services

log = logging.getLogger(__name__)

POLL_EVERY = 0.2
RENEWALS_PER_LEASE = 5
COUNT_SLOTS_EVERY = 1.0
# Enough to refill every slot twice between two steps.
WAITING_PER_SLOT = 2
MIN_WAITING = 16
# For a fault that no one line can be blamed for.
MAX_TAKEOVERS = 10
NO_PROGRESS = invalid(
    None,
    f"{MAX_TAKEOVERS} API processes in a row died or failed as they took this batch up.",
    "too_many_attempts",
)
INPUT_GONE = invalid("input_file_id", "Redis lost the batch's input file.", "input_file_lost")


class Feeder:
    def __init__(self, services: Services):
        self._services = services
        self._files = services.files
        self._ahead, self._counted_at = MIN_WAITING, 0.0

    def start(self) -> None:
        repeat(self._adopt, POLL_EVERY)

    def _adopt(self) -> None:
        while lease := BatchLease.adopt(self._services.redis):
            gevent.spawn(self._serve, lease)

    def _serve(self, lease: BatchLease) -> None:
        """Feed a batch for as long as the lease is held.

        Whatever ends it early, the lease lapses, and a feeder goes on from what Redis has.
        """
        is_over = Event()
        gevent.spawn(_renew, lease, is_over)
        try:
            try:
                self._feed(lease)
            except FileGoneError:
                lease.fail([fault(INPUT_GONE)])
            except StorageFullError as error:
                lease.fail([fault(as_api_error(error))])
        except DatabaseAwayError:  # Its input is in the archive. That is no fault of the batch.
            with suppress(LeaseLostError, RedisAwayError):
                lease.forget_takeovers()
        except (LeaseLostError, RedisAwayError):
            pass
        except Exception:
            log.exception("Feeding %s failed, and is tried again", lease.batch_id)
        finally:
            is_over.set()

    def _feed(self, lease: BatchLease) -> None:
        if not (batch := Batches(self._services.redis).get(lease.batch_id)):
            raise LeaseLostError
        if not (file := self._files.get(batch.input_file)):
            raise FileGoneError
        if lease.takeovers >= MAX_TAKEOVERS:
            lease.fail([fault(NO_PROGRESS)])
            return
        if batch.status == "validating":
            validation = validate_lines(split_lines(self._files.read(file)), batch.endpoint)
            if validation.faults:
                lease.fail(validation.faults)
                return
            lease.start(validation.lines, ENDPOINTS[batch.endpoint].task)
        feed = Feed(self._services, batch, file, lease)
        try:
            self._keep_stepping(feed, lease)
        except LeaseLostError:
            # Jobs that were on their way to the store as their batch was deleted.
            if not Batches(self._services.redis).get(batch.id):
                for job_id in feed.job_ids:
                    self._services.store.delete(job_id)

    def _keep_stepping(self, feed: Feed, lease: BatchLease) -> None:
        with closing(feed):
            for step in count():
                feed.step(ahead := self._jobs_ahead())
                if lease.takeovers and not step:
                    lease.forget_takeovers()
                feed.rest(ahead // 4)

    def _jobs_ahead(self) -> int:
        if time.monotonic() - self._counted_at > COUNT_SLOTS_EVERY:
            workers = [each for each in self._services.registry.workers() if each.is_live]
            slots = sum(each.report.get("concurrency", 0) for each in workers)
            self._ahead = max(MIN_WAITING, WAITING_PER_SLOT * slots)
            self._counted_at = time.monotonic()
        return self._ahead


def _renew(lease: BatchLease, is_over: Event) -> None:
    """Renew the lease until `is_over` is set.

    It runs beside the feeding, since one line's schema may take longer to compile than a lease
    lasts.
    """
    while not is_over.wait(lease.seconds / RENEWALS_PER_LEASE):
        with suppress(LeaseLostError, RedisAwayError):
            lease.hold()
