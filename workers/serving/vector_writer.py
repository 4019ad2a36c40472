"""The writer's thread for vectors, and for scores, which are vectors of one number.

It stores many jobs' in one call.
"""

import threading
import time
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import cast

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.leases import Leases
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.vectors import NewVectors
from tokenspool.workers.engine.results import Failure, Interruption, Vectors
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.writer import (
    MAX_BYTES_PER_WRITE,
    MAX_ENTRIES_PER_WRITE,
    OnOver,
    Results,
)


@dataclass
class Backlog:
    """What the store lacks of one attempt."""

    vectors: list[bytes] = field(default_factory=list)
    finish_reason: str | None = None
    error: dict[str, str] | None = None


class VectorWriter:
    def __init__(self, store: Store, leases: Leases, on_over: OnOver):
        self._store, self._on_over = store.vectors, on_over
        self._inbox: SimpleQueue[Results | threading.Event] = SimpleQueue()
        self._behind: dict[Attempt, Backlog] = {}  # the longest waiting first
        self._drains: list[threading.Event] = []

    def resume(self, attempt: Attempt, spec: JobSpec, context: int) -> tuple[JobSpec, list[int]]:
        """Return the spec of the inputs that have no vector yet."""
        if attempt.claim.attempt > 1:
            attempt.logged = self._store.count(attempt.claim.job_id)
            spec = spec.without_inputs(attempt.logged)
        return spec, []

    def deliver(self, results: Results) -> None:
        self._inbox.put(results)

    def drain(self, timeout: float) -> None:
        """Wait until what was delivered so far has been offered to Redis."""
        self._inbox.put(done := threading.Event())
        done.wait(timeout)

    def run(self) -> None:
        while True:
            if not self._behind:
                self._take(self._inbox.get())
            try:
                is_held_up = not self.write()
            except RedisAwayError:
                is_held_up = True
            if is_held_up:
                time.sleep(0.1)  # The engine goes on meanwhile, and its vectors wait here.
            while self._drains and not self._behind:
                self._drains.pop().set()

    def write(self) -> bool:
        """Take in what was delivered, and make one write. Return False if none of it had room."""
        for _ in range(self._inbox.qsize()):
            self._take(self._inbox.get())
        self._behind = {k: v for k, v in self._behind.items() if not k.is_over}
        writes = self._fitting()
        outcomes = self._store.add(list(writes.values())) if writes else []
        for (attempt, written), outcome in zip(writes.items(), outcomes, strict=True):
            if outcome == "no_room":
                self._behind[attempt] = self._behind.pop(attempt)  # It goes to the back.
            else:
                self._settle(attempt, len(written.vectors), goes_on=outcome == "stored")
        return set(outcomes) != {"no_room"}

    def _take(self, item: Results | threading.Event) -> None:
        if isinstance(item, threading.Event):
            self._drains.append(item)
            return
        for result in item:
            attempt = cast(Attempt, result.key)
            backlog = self._behind.setdefault(attempt, Backlog())
            if isinstance(result, Vectors):
                backlog.vectors += result.vectors
                backlog.finish_reason = "stop" if result.is_last else None
            elif isinstance(result, Failure):
                backlog.finish_reason = "error"
                backlog.error = {"code": "generation_failed", "message": result.message}
            elif isinstance(result, Interruption):
                attempt.interruption = result

    def _fitting(self) -> dict[Attempt, NewVectors]:
        """Choose the first vectors, as many as one write has room for."""
        writes, entries, room = {}, MAX_ENTRIES_PER_WRITE, MAX_BYTES_PER_WRITE
        for attempt, backlog in self._behind.items():
            size = len(backlog.vectors[0]) if backlog.vectors else 1
            some = backlog.vectors[: min(entries, room // size + 1)]
            reason = backlog.finish_reason if len(some) == len(backlog.vectors) else None
            who = attempt.claim.job_id, attempt.claim.lease
            writes[attempt] = NewVectors(*who, attempt.logged, some, reason, backlog.error)
            entries, room = entries - (len(some) or 1), room - size * len(some)
            if entries <= 0 or room <= 0:
                break
        return writes

    def _settle(self, attempt: Attempt, count: int, goes_on: bool) -> None:
        backlog = self._behind.pop(attempt)
        del backlog.vectors[:count]
        attempt.logged += count
        if goes_on and backlog.vectors:
            self._behind[attempt] = backlog
        elif attempt.interruption or not goes_on:
            self._on_over([attempt])
        attempt.is_cleared |= bool(count)
