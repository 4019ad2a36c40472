"""Which models and workers there are, and an operator's changes to them."""

import json
import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from typing_extensions import TypedDict

from tokenspool.tasks.models.catalog import Catalog, Listing
from tokenspool.tasks.models.model import Model, Offer, Summary
from tokenspool.tasks.models.status import Report
from tokenspool.tasks.redis.client import RedisClient, key


class ModelInUseError(Exception):
    """A model cannot be removed, since a worker serves or loads it."""

    def __init__(self, name: str):
        super().__init__(
            f"A worker serves or is loading {name}, and would bring it back. Stop its workers,"
            " then remove it."
        )


class RemovedModelJson(TypedDict):
    id: str
    object: str
    deleted: Literal[True]
    failed_jobs: int


class Removal(NamedTuple):
    name: str
    failed_jobs: int

    def describe(self) -> RemovedModelJson:
        return {
            "id": self.name,
            "object": "model",
            "deleted": True,
            "failed_jobs": self.failed_jobs,
        }


class WorkerRecord(NamedTuple):
    id: str
    queue: str
    report: dict[str, Any]
    running: int
    seen_at: float
    is_live: bool


def process_name(pid: int | None = None) -> str:
    return f"{quote(socket.gethostname())}-{os.getpid() if pid is None else pid}"


class Registry:
    def __init__(self, redis: RedisClient):
        self._redis = redis

    def mark_loading(self, name: str, seconds: float, pid: int | None = None) -> None:
        """Say that this process, or `pid`, is loading a model, until `publish` or for `seconds`."""
        self._redis.run("models/loading", process_name(pid), name, int(seconds * 1000))

    def expect(self, names: Sequence[str]) -> None:
        """Say that an autoscaler starts these models' workers. It holds for ten minutes."""
        self._redis.run("models/expect", *names)

    def publish(self, model: Model, offer: Offer) -> None:
        """Store a model as a starting worker has it, with that worker's offer."""
        who = (model.queue, model.name.id, str(offer), process_name(), int(self._redis.is_joined))
        self._redis.run("models/publish", *who, *model.stored_fields())

    def model(self, queue: str) -> Model | None:
        with self._redis.commands() as client:
            stored: Any = client.hmget(key("model", queue), ["facts", "tokenizer"])
        return Model.from_stored(*stored) if all(stored) else None

    def summary(self, queue: str) -> Summary:
        """Read a model's summary, without its tokenizer of several megabytes."""
        facts = self._redis.call("HGET", key("model", queue), "facts")
        return Model.from_stored(facts, "").identity.summary if facts else {}

    def catalog(self) -> Catalog:
        """Point each name to its newest identity with a worker, else to the last that had one."""
        chosen, loading, queues, supervised, added, expected = self._redis.run("models/catalog")
        ranked, queued = [], Counter[str]()
        for name, queue, edition, offered, workers, waiting, seen, order, *makes in queues:
            queued[name] += waiting
            offers = tuple(map(Offer.parse, offered))
            listing = Listing(name, queue, edition, offers, workers, 0, int(seen) / 1000, *makes)
            ranked.append(((workers > 0, int(order if workers else seen)), listing))
        models = {
            m.name: m._replace(queued=queued[m.name], is_loading=m.name in loading)
            for _, m in sorted(ranked, key=lambda pair: pair[0])
        }
        reports = {name: Report(status, order) for name, status, order in supervised}
        coming = frozenset(loading).union(expected - models.keys())
        return Catalog(
            models, coming, chosen or None, reports, frozenset(added), frozenset(expected)
        )

    def choose_default(self, name: str | None) -> None:
        """Send the requests that name no model to this one. None undoes the choice."""
        self._redis.run("models/default", self.catalog().whole_name(name) if name else "", "admin")

    def configure_default(self, name: str | None) -> None:
        """Set the default as a config has it, even before it loads. None keeps an admin's."""
        self._redis.run("models/default", name or "", "config")

    def remove(self, name: str) -> Removal:
        """Forget a name, and fail the jobs that wait for it."""
        return self.forget(self.catalog().whole_name(name))

    def forget(self, name: str) -> Removal:
        """Do as `remove`, for a whole name, which need not be known any more."""
        failed = 0
        while some := self._redis.run("models/remove", name):
            if some < 0:
                raise ModelInUseError(name)
            failed += some
        return Removal(name, failed)

    def workers(self) -> list[WorkerRecord]:
        """List the live workers, and those that went missing in the last ten minutes."""
        return sorted(
            WorkerRecord(worker, queue, json.loads(report), running, int(seen) / 1000, bool(live))
            for worker, queue, report, running, seen, live in self._redis.run("models/workers")
        )
