"""Following jobs: what every dialect's stream, and every wait, is made from."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import gevent
from gevent.event import Event as Signal

from tokenspool.tasks.jobs.job import OPEN
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.periodic import repeat
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.http.request.hangup import Hangup, HungUpError
from tokenspool.web.relay.cursor import Cursor, Updates
from tokenspool.web.relay.ends import Ends, Waiter
from tokenspool.web.relay.shortcut import Shortcut
from tokenspool.web.relay.subscriptions import Subscriptions

KEEP_ALIVE = 10.0
POLL_EVERY = 0.5
POLLS_PER_QUIET_CHECK = 4
MAX_JOBS_PER_CALL = 250
MAX_POLLED_JOBS_PER_SECOND = 2000


class Relay:
    def __init__(self, redis: RedisClient, store: Store):
        self._store = store
        self.ends = Ends()
        self._subscriptions = Subscriptions(redis, self.ends)
        self._resumable: set[Signal] = set()
        self._is_closing = False
        self._polls, self._jobs_polled = count(), 0
        self.readers = 0
        self.readers_of: Counter[str] = Counter()  # by owner

    def start(self) -> None:
        gevent.spawn(self._subscriptions.run)
        repeat(self._poll, self._poll_interval)

    def close(self) -> None:
        """Break off the streams whose readers can resume them at another process."""
        self._is_closing = True
        for wake in self._resumable:
            wake.set()

    @property
    def seconds_since_outage(self) -> float:
        broke_at = self._subscriptions.broke_at
        return float("inf") if broke_at is None else time.monotonic() - broke_at

    def follow(
        self,
        job_ids: Sequence[str],
        after: int = 0,
        *,
        hangup: Hangup,
        sees: Callable[[str], bool],
        resumable: bool = True,
        shortcut: Shortcut | None = None,
    ) -> Updates:
        """Yield each job's updates, with its index, until all have ended.

        A job's last update is an End or a Lost. After ten quiet seconds a Status is repeated.
        Tokens that take the `shortcut` are not given.
        It raises HungUpError when the client leaves, or, if `resumable`, when this process does.
        """
        wake, spoke_at = Signal(), time.monotonic()
        cursors = [
            Cursor(self._store, job_id, after, wake, sees, shortcut, index)
            for index, job_id in enumerate(job_ids)
        ]
        with self.reading(wake, hangup, resumable), self._subscriptions.serving(cursors):
            while True:
                wake.clear()
                if hangup.happened or (resumable and self._is_closing):
                    raise HungUpError
                for index, cursor in enumerate(cursors):
                    for update in cursor.take():
                        yield index, update
                        spoke_at = time.monotonic()
                now = time.monotonic()
                if all(cursor.is_done for cursor in cursors):
                    return
                if now >= spoke_at + KEEP_ALIVE:
                    yield next((i, c.status) for i, c in enumerate(cursors) if not c.is_done)
                    spoke_at = now
                if shortcut:
                    shortcut.wait(wake, spoke_at + KEEP_ALIVE - now)
                    spoke_at = max(spoke_at, shortcut.sent_at)
                else:
                    wake.wait(spoke_at + KEEP_ALIVE - now)

    def await_ends(
        self,
        job_ids: Sequence[str],
        *,
        hangup: Hangup,
        are_new: bool = False,
        resumable: bool = False,
        seconds: float | None = None,
    ) -> Generator[list[str], None, None]:
        """Yield, again and again, those of these jobs that may have ended since the last time.

        At first that is all, unless they `are_new`. It stops only when `seconds` have passed, and
        raises HungUpError as `follow` does.
        """
        waiter, stop_at = Waiter(), seconds and time.monotonic() + seconds
        waiter.heard += () if are_new else job_ids
        self.ends.add(waiter, job_ids)
        try:
            with self.reading(waiter.wake, hangup, resumable):
                while not stop_at or time.monotonic() < stop_at:
                    if not waiter.heard:
                        waiter.wake.wait(stop_at and stop_at - time.monotonic())
                    if hangup.happened or (resumable and self._is_closing):
                        raise HungUpError
                    waiter.wake.clear()
                    heard, waiter.heard = waiter.heard, []
                    yield heard
        finally:
            self.ends.remove(waiter, job_ids)

    @contextmanager
    def reading(self, wake: Signal, hangup: Hangup, resumable: bool) -> Iterator[None]:
        """Count a waiting client among the readers, and watch for its leaving."""
        self.readers += 1
        self.readers_of[hangup.owner] += 1
        if resumable:
            self._resumable.add(wake)
        try:
            with hangup.watch(wake):
                yield
        finally:
            self.readers -= 1
            self.readers_of[hangup.owner] -= 1
            self._resumable.discard(wake)

    def _poll_interval(self) -> float:
        """Poll less often for thousands of waiting readers, so that tokens still come as soon."""
        return max(POLL_EVERY, self._jobs_polled / MAX_POLLED_JOBS_PER_SECOND)

    def _poll(self) -> None:
        """Compare the cursors of waiting and quiet jobs with the store.

        Nothing is published when a queue moves up, a job expires or a message is lost.
        """
        self._jobs_polled = 0
        at_quiet = next(self._polls) % POLLS_PER_QUIET_CHECK == 0
        watched = self._subscriptions.cursors
        polled = []
        for channel, cursors in watched.items():
            if any(c.status.status != "running" or (at_quiet and c.is_quiet) for c in cursors):
                polled.append((channel, next(iter(cursors)).job_id))
            for cursor in cursors if at_quiet else ():
                cursor.is_quiet = True
        for start in range(0, len(polled), MAX_JOBS_PER_CALL):
            channels, job_ids = zip(*polled[start : start + MAX_JOBS_PER_CALL], strict=True)
            for channel, progress in zip(
                channels, self._store.progress_in_redis(job_ids), strict=True
            ):
                for cursor in watched.get(channel, ()):
                    cursor.compare(progress)
        awaited = list(self.ends.waiters) if at_quiet or self._subscriptions.has_missed_ends else []
        self._subscriptions.has_missed_ends = False
        found = zip(awaited, self._store.progress_in_redis(awaited), strict=True)
        self.ends.receive([job_id for job_id, now in found if not now or now.status not in OPEN])
        self._jobs_polled = len(polled) + len(self.ends.waiters) // POLLS_PER_QUIET_CHECK
