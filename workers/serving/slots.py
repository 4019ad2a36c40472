"""A worker's slots: claiming jobs for those that are free, and freeing them as attempts end."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Literal, TypeVar, cast

from tokenspool.errors import first_line
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.leases import Claim, Leases, Room
from tokenspool.tasks.jobs.spec import PRIORITIES, JobSpec, Kind
from tokenspool.tasks.jobs.store import Store
from tokenspool.workers.engine.results import Failure
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.runner import Runner
from tokenspool.workers.serving.source import ImageSource, StreamingSource, TokenSource
from tokenspool.workers.serving.vector_writer import VectorWriter
from tokenspool.workers.serving.writer import TokenWriter

log = logging.getLogger(__name__)

WRITERS: dict[Kind, type[TokenWriter | VectorWriter]] = {
    "generate": TokenWriter,
    "embed": VectorWriter,
    "rerank": VectorWriter,
}
LOW = PRIORITIES.index("low")
# A long spec, a grammar, images or an earlier attempt can make a start slow, so it gets a thread.
MAX_QUICK_SPEC_BYTES = 2**14
QUICK_FIELDS = '"grammar":null,"images":[]'
RETRY_EVERY = 0.2

T = TypeVar("T")


class Slots:
    def __init__(
        self,
        source: TokenSource,
        runner: Runner | StreamingSource,
        store: Store,
        leases: Leases,
        low_slots: int | None,
    ):
        self._source, self._runner, self._leases = source, runner, leases
        self._images = store.images
        self.writer = WRITERS[source.model.identity.task](store, leases, self.end)
        self.capacity, self.low_slots = source.slots, low_slots
        self.attempts: dict[str, Attempt] = {}  # by lease
        self.on_start: Callable[[Attempt], None] = lambda attempt: None
        self.on_end: Callable[[Attempt], None] = lambda attempt: None
        self._starters = ThreadPoolExecutor(source.slots, "start")
        # Each item is the attempts that have ended, or None, which asks to look for waiting jobs.
        self._news: SimpleQueue[list[Attempt] | None] = SimpleQueue()
        self._lock = threading.Lock()  # for changing `attempts`
        self._claiming = ""  # what the leases of the claim that is under way begin with
        self._suspect: Attempt | None = None
        self._is_draining = False
        self._look_at = 0.0

    @property
    def free(self) -> int:
        """Count the slots that can take a job now."""
        return self.capacity - len(self.attempts) if self._is_open else 0

    @property
    def _is_open(self) -> bool:
        """Tell whether any job may start. A suspect has the worker to itself."""
        is_apart = (suspect := self._suspect) and not (suspect.is_over or suspect.is_cleared)
        return not (is_apart or self._is_draining) and self.capacity >= max(1, len(self.attempts))

    def set_capacity(self, capacity: int) -> None:
        self.capacity = capacity

    def fill(self, most: int | None = None, may_preempt: bool = False) -> None:
        """Claim and start up to `most` jobs. Through an outage, the heartbeat asks again."""
        with self._lock, contextlib.suppress(RedisAwayError):
            left, has_more = self.capacity if most is None else most, True
            while has_more and self._is_open and (self.free or may_preempt):
                self._claiming = secrets.token_urlsafe(9)
                try:
                    claims, made_way, has_more, next_look = self._leases.claim(
                        self._claiming, self._room(), left, may_preempt
                    )
                    self._free([self.attempts[each] for each in made_way if each in self.attempts])
                    for claim in claims:
                        self._take(claim)
                finally:
                    self._claiming = ""
                left -= len(claims) - len(made_way)
                if next_look and self.free:
                    self._look_in(next_look)

    def _look_in(self, seconds: float) -> None:
        """Claim again when a job is no longer left to another worker. A heartbeat would be late."""
        now = time.monotonic()
        if not now < self._look_at <= now + seconds:
            self._look_at = now + seconds
            threading.Timer(seconds, self.look_for_jobs).start()

    def end(self, attempts: list[Attempt]) -> None:
        """Have these attempts' slots freed and filled again. Any thread may call it."""
        for attempt in attempts:
            attempt.is_over = True
        if attempts:
            self._news.put(attempts)

    def look_for_jobs(self) -> None:
        self._news.put(None)

    def run(self) -> None:
        """Refill the slots as they come free, for ever. Only an idle one waits for a message."""
        while True:
            news = [self._news.get(), *(self._news.get() for _ in range(self._news.qsize()))]
            with self._lock:
                self._free([attempt for over in news if over for attempt in over])
            self.fill(may_preempt=None in news)

    def release_unknown(self, leases: Collection[str]) -> None:
        """Hand back those of the store's leases that no slot has, which is no fault of their jobs.

        They are left by a claim or a release that got no answer, or by an end that Redis forgot.
        """
        # In this order, since a lease is among the attempts before its claim is over.
        coming = self._claiming or "\0"
        strays = [each for each in leases if not (each.startswith(coming) or each in self.attempts)]
        self._leases.release(strays, "released")

    def give_up(self, why: Literal["released", "worker_failed"]) -> int:
        """Hand every job back, for good. Returns how many there were."""
        self._is_draining = True
        self.writer.drain(0.5)
        self._lock.acquire(timeout=0.5)  # A claim may be under way.
        released = self._leases.release(list(self.attempts), why)
        self._leases.leave()
        return released

    def _room(self) -> Room:
        aboard = self.attempts.values()
        room = Room(self.free, has_uncleared=not all(each.is_cleared for each in aboard))
        if self.low_slots is None:
            return room
        low = sum(each.claim.priority == LOW for each in aboard)
        return room._replace(low_slots=self.low_slots - low)

    def _take(self, claim: Claim) -> None:
        self.attempts[claim.lease] = attempt = Attempt(claim, self._source.token_bytes)
        if claim.is_suspect:
            self._suspect = attempt
        self.on_start(attempt)
        is_quick = len(claim.spec) <= MAX_QUICK_SPEC_BYTES and QUICK_FIELDS in claim.spec
        if is_quick and claim.attempt == 1:
            self._start(attempt)
        else:
            self._starters.submit(self._start, attempt)

    def _start(self, attempt: Attempt) -> None:
        claim = attempt.claim
        try:
            asked, context = JobSpec.loads(claim.spec), self._source.offer.context_length
            spec, logged = _patiently(attempt, self.writer.resume, attempt, asked, context)
            job = (attempt, spec, logged, claim.priority, claim.crashes)
            if spec.images:
                read = partial(_patiently, attempt, self._images.read, spec.cache_scope)
                prepared = cast(ImageSource, self._source).prepare(*job, read)
            else:
                prepared = self._source.prepare(*job)
        except Exception as error:
            self.writer.deliver([Failure(attempt, f"it could not start: {first_line(error)}")])
            return
        unit = "token" if spec.kind == "generate" else "input"
        level = logging.INFO if claim.attempt > 1 else logging.DEBUG
        where = (claim.attempt, unit, attempt.logged)
        log.log(level, "Attempt %d goes on from %s %d", *where, extra={"job": claim.job_id})
        self._runner.add(prepared)
        if attempt.is_over:  # It may have been removed before it was added.
            self._runner.remove(attempt)

    def _free(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            claim, attempt.is_over = attempt.claim, True
            if claim.lease not in self.attempts:
                continue
            self._runner.remove(attempt)
            # If Redis is away, the heartbeat finds that no slot has the lease, and releases it.
            if interruption := attempt.interruption:
                with contextlib.suppress(RedisAwayError):
                    lease = [claim.lease]
                    self._leases.release(
                        lease, "worker_failed" if interruption.is_crash else "released"
                    )
            del self.attempts[claim.lease]
            self.on_end(attempt)
            log.debug("Attempt %d is over", claim.attempt, extra={"job": claim.job_id})


def _patiently(attempt: Attempt, read: Callable[..., T], *arguments: object) -> T:
    """Read from the store, through an outage, for as long as the attempt lasts."""
    while True:
        try:
            return read(*arguments)
        except RedisAwayError:
            if attempt.is_over:
                raise
            time.sleep(RETRY_EVERY)
