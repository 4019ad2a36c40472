"""The writer's thread for tokens: it appends many jobs' in one call, off the engine's thread."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.events import check_after
from tokenspool.tasks.jobs.leases import Append, Leases
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.workers.engine.results import Output, Report
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.flush_interval import FlushInterval

# Redis serves nobody else during a call, and a write must cross a slow link before its timeout.
MAX_ENTRIES_PER_WRITE = 256
MAX_BYTES_PER_WRITE = 128 * 1024
BYTES_PER_APPEND = 150  # its ids and counts
# While nobody streams a job, the number of flushes between its writes doubles, up to this.
MAX_UNREAD_FLUSHES = 8

Results = Sequence[Report]
OnOver = Callable[[list[Attempt]], None]


class TokenWriter:
    """Writes a job's first and last token at once, and the others at each flush."""

    def __init__(self, store: Store, leases: Leases, on_over: OnOver):
        self._store, self._leases, self._on_over = store, leases, on_over
        self._inbox: SimpleQueue[Results | threading.Event] = SimpleQueue()
        self._hurry = threading.Event()
        self._interval, self._flush_at, self._flushes = FlushInterval(), 0.0, 0
        # Ordered sets of the attempts with tokens to write: `_waiting` at a flush, and `_due` now.
        self._waiting: dict[Attempt, None] = {}
        self._due: dict[Attempt, None] = {}
        self._drains: list[threading.Event] = []

    def resume(self, attempt: Attempt, spec: JobSpec, context: int) -> tuple[JobSpec, list[int]]:
        """Return the spec for a worker with this context, and the tokens of earlier attempts."""
        logged = self._store.token_ids(attempt.claim.job_id) if attempt.logged else []
        spec = attempt.fit(spec, context)
        attempt.continue_from(spec.prompt, len(logged), check_after(0, logged))
        return spec, logged

    def deliver(self, results: Results) -> None:
        is_urgent = _has_first_or_last(results)
        self._inbox.put(results)
        if is_urgent:
            self._hurry.set()

    def drain(self, timeout: float) -> None:
        """Wait until what was delivered so far has been offered to Redis."""
        self._inbox.put(done := threading.Event())
        self._hurry.set()
        done.wait(timeout)

    def run(self) -> None:
        while True:
            if not (self._waiting or self._due):
                self._take(self._inbox.get())
            # Waking for each delivery would cost a busy worker more than the writes do.
            if not self._due:
                self._hurry.wait(max(0, self._flush_at - time.monotonic()))
            self._hurry.clear()
            try:
                self.write(time.monotonic())
            except RedisAwayError:
                time.sleep(0.1)  # The engine goes on meanwhile, and its tokens wait here.
            while self._drains and not self._due:
                self._drains.pop().set()

    def write(self, now: float) -> None:
        """Take in what was delivered, and make one write of what is due."""
        for _ in range(self._inbox.qsize()):
            self._take(self._inbox.get())
        if self._drains or now >= self._flush_at:
            self._flush(now)
        self._due = {each: None for each in self._due if not each.is_over}
        staging = [each for each in self._due if each.scores and not each.scores.is_sent]
        if staging and (scores := staging[0].scores):
            scores.send_piece(partial(self._leases.stage, staging[0].claim))
        if appends := self._fitting(staging):
            lengths, read = self._leases.append(list(appends.values()))
            pairs = enumerate(zip(appends, lengths, strict=True))
            self._on_over([a for n, (a, logged) in pairs if self._settle(a, logged, n in read)])

    def _take(self, item: Results | threading.Event) -> None:
        if isinstance(item, threading.Event):
            self._drains.append(item)
            return
        self._interval.count(len(item))
        for result in item:
            attempt: Any = result.key
            is_first = attempt.last is None
            (self._due if attempt.record(result) or is_first else self._waiting)[attempt] = None

    def _flush(self, now: float) -> None:
        self._interval.adapt(now, len(self._waiting))
        self._flush_at, self._flushes = now + self._interval.seconds, self._flushes + 1
        for attempt in list(self._waiting):
            if self._drains or self._flushes % attempt.flushes_apart == 0:
                self._due[attempt] = self._waiting.pop(attempt)

    def _fitting(self, passed_over: list[Attempt]) -> dict[Attempt, Append]:
        """Choose the first attempts, as many as one write has room for."""
        appends, size = {}, 0
        for attempt in self._due:
            if attempt not in passed_over:
                appends[attempt] = append = attempt.unwritten()
                size += BYTES_PER_APPEND + len(append.held) + len(append.entry) + len(append.text)
                if len(appends) == MAX_ENTRIES_PER_WRITE or size >= MAX_BYTES_PER_WRITE:
                    break
        return appends

    def _settle(self, attempt: Attempt, logged: int | None, was_read: bool) -> bool:
        """Act on the store's answer. Return whether the attempt is over."""
        del self._due[attempt]
        self._waiting.pop(attempt, None)
        # One that cannot fill the log's gap is dropped, and the heartbeat requeues its job.
        if logged is None or not attempt.confirm(logged):
            return True
        apart = attempt.flushes_apart
        attempt.flushes_apart = 1 if was_read else min(2 * apart, MAX_UNREAD_FLUSHES)
        if not attempt.is_written:
            self._due[attempt] = None
        return attempt.is_written and attempt.interruption is not None


def _has_first_or_last(results: Results) -> bool:
    for result in results:
        if not isinstance(result, Output) or result.finish_reason:
            return True
        attempt: Any = result.key
        if attempt.last is None:
            return True
    return False
