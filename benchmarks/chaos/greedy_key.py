"""A key that takes all that it can, and a well-behaved one whose waits are watched meanwhile."""

from collections.abc import Sequence
from typing import Any

from benchmarks.chaos.checker import Visit
from benchmarks.chaos.clients import Clients
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

MAX_QUEUED = 200
# As many again, should the queue move up as fast as it is filled.
MAX_SUBMITS = 2 * MAX_QUEUED
VISITS = 3


class GreedyKey:
    def __init__(self, redis_url: str, ports: Sequence[int], patience: float):
        """Create the keys. From here on, the run's own clients need `secret`."""
        keys = Keys(connect(redis_url, patience=patience))

        def create(name: str) -> str:
            return keys.create(name)[0]

        self.secret = create("clients")
        self._greedy, self._polite = (
            Clients(ports, patience, create(name)) for name in ("greedy", "polite")
        )
        self.visits: list[Visit] = []

    def misbehave(self, request: dict[str, Any]) -> None:
        """Fill the slots and the queue at the highest priority, watch another key, and clear up."""
        self._greedy.listen()
        urgent = request | {"priority": "high", "ignore_eos": True, "stop": None}
        for _ in range(MAX_SUBMITS):
            if self._greedy.offer(urgent) is None:
                break
        visitors = [self._visit(urgent | {"max_tokens": 1}) for _ in range(VISITS)]
        jobs = list(self._greedy.listed())
        starts = [job["started_at"] for job in jobs if job["started_at"]]
        self.visits += [Visit(job, starts) for job in visitors]
        for job in jobs:
            self._greedy.call("DELETE", f"/v1/jobs/{job['id']}")

    def _visit(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """Run one job, and return it as it ended, or None if it was refused."""
        self._polite.listen()
        if not (job := self._polite.offer(request)):
            return None
        self._polite.read(path := f"/v1/jobs/{job['id']}")
        ended: dict[str, Any] = self._polite.call("GET", path)
        return ended
