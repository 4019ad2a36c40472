"""Waiting for jobs to end. One channel names every job that ends, so a waiter hears no tokens."""

from collections import deque
from collections.abc import Iterable

from gevent.event import Event as Signal

from tokenspool.tasks.redis.client import key

CHANNEL = key("ends")
# A short job can end before its call has begun to wait for it.
ENDS_KEPT = 10_000


class Waiter:
    def __init__(self) -> None:
        self.wake = Signal()
        self.heard: list[str] = []  # the jobs that may have ended, for the waiter to read


class Ends:
    def __init__(self) -> None:
        self.waiters: dict[str, set[Waiter]] = {}  # by job id
        self._ended: set[str] = set()
        self._order: deque[str] = deque()

    def add(self, waiter: Waiter, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            self.waiters.setdefault(job_id, set()).add(waiter)
            if job_id in self._ended:
                waiter.heard.append(job_id)

    def remove(self, waiter: Waiter, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            if (waiters := self.waiters.get(job_id)) is not None:
                waiters.discard(waiter)
                if not waiters:
                    del self.waiters[job_id]

    def receive(self, job_ids: list[str]) -> None:
        """Note that these jobs have ended or are gone."""
        self._ended.update(job_ids)
        self._order.extend(job_ids)
        while len(self._order) > ENDS_KEPT:
            self._ended.discard(self._order.popleft())
        for job_id in job_ids:
            for waiter in self.waiters.get(job_id, ()):
                waiter.heard.append(job_id)
                waiter.wake.set()
