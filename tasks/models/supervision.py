"""A supervisor's side of the store: what is asked of its models, and what it reports of them."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenspool.tasks.models.registry import process_name
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import compact

REPORTS_PER_LEASE = 4


class Demand(NamedTuple):
    """What is asked of a model."""

    waiting: int = 0  # jobs that its workers could run
    running: int = 0
    last_use: int = 0  # It changes when a job ends, or the keep-alive is set.
    order: int = 0
    verb: str = ""  # what that order says to do
    keep_alive: float | None = None  # the keep-alive that a request has set
    stamp: str = ""  # a digest of the options and files that it is published with
    is_elsewhere: bool = False  # Another supervisor has it loaded, or is loading it.
    is_outgrown: bool = False  # Its first waiting job needs more than its workers have offered.

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)


class Sight(NamedTuple):
    added: dict[str, str]  # each one's options
    orders: dict[str, int]
    demands: dict[str, Demand]

    def demand_for(self, names: Sequence[str]) -> Demand:
        """Join the demand for a model and for its adapters, which are loaded together."""
        every = [self.demands.get(name, Demand()) for name in names]
        last = max(every, key=lambda each: each.order)
        return Demand(
            sum(each.waiting for each in every),
            sum(each.running for each in every),
            sum(each.last_use for each in every),
            last.order,
            last.verb,
            max((each.keep_alive for each in every if each.keep_alive is not None), default=None),
            min(each.stamp for each in every),
            every[0].is_elsewhere,
            any(each.is_outgrown for each in every),
        )


class Supervision:
    def __init__(self, redis: RedisClient):
        self._redis = redis
        self._id = process_name()
        self._reported: Mapping[str, Status] = {}
        self._report_at = 0.0

    def look(self, names: Sequence[str]) -> Sight:
        added, orders, rows = self._redis.run("models/demand", self._id, *names)
        given = {name: order.split() for name, order in _pairs(orders).items()}
        demands = {}
        for name, row in zip(names, rows, strict=True):
            waiting, running, used, keep_alive, stamp, *flags = row
            order, verb = given.get(name, ("0", ""))
            seconds = None
            if keep_alive:
                milliseconds, set_at = map(int, keep_alive.split())
                seconds = milliseconds / 1000 if milliseconds >= 0 else math.inf
                used += set_at
            demands[name] = Demand(
                waiting, running, used, int(order), verb, seconds, stamp, *map(bool, flags)
            )
        numbers = {name: int(order) for name, (order, _) in given.items()}
        return Sight(_pairs(added), numbers, demands)

    def report(self, statuses: Mapping[str, Status]) -> None:
        """Store the statuses, if they have changed or their lease needs renewing."""
        # The memory changes at nearly every beat, which is worth no write of its own.
        steady = {name: status.without_memory() for name, status in statuses.items()}
        if steady != self._reported or time.monotonic() >= self._report_at:
            fields = (part for name, each in statuses.items() for part in (name, each.dumps()))
            self._redis.run("models/report", self._id, 1, *fields)
            self._reported = steady
            self._report_at = time.monotonic() + min(1, self._redis.lease / REPORTS_PER_LEASE)

    def leave(self) -> None:
        self._redis.run("models/report", self._id, 0)
        self._report_at = 0.0

    def idle_models_here(self) -> list[str]:
        """Name the models that a live supervisor on this host has ready to load."""
        host = self._id.rpartition("-")[0]
        reported = self._redis.run("models/reported")
        return sorted(
            name
            for supervisor, name, status in reported
            if supervisor.rpartition("-")[0] == host and Status.loads(status).state == "unloaded"
        )

    def note_published(self, names: Sequence[str], stamp: str) -> None:
        self._redis.run("models/stamp", stamp, *names)

    def forget_keep_alive(self, names: Sequence[str]) -> None:
        self._redis.call("HDEL", key("keep_alive"), *names)

    def is_catching_up(self, workers: Sequence[str]) -> bool:
        """Tell whether any of these workers is still recomputing a job that it took over."""
        return bool(self._redis.run("models/catching_up", *workers))

    def fail_jobs(self, names: Sequence[str], reason: str) -> None:
        """Fail some of a model's waiting jobs, unless something else may yet run them."""
        for name in names:
            error = {"code": "model_failed", "message": f"{name} cannot be loaded: {reason}"}
            self._redis.run("models/fail", self._id, name, compact(error))


def _pairs(flat: list[str]) -> dict[str, str]:
    return dict(zip(flat[::2], flat[1::2], strict=True))
