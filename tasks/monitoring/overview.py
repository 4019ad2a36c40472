"""The whole deployment at one moment. It is read from Redis, so every process sees the same."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenspool.tasks.jobs.spec import PRIORITIES, Kind, Priority
from tokenspool.tasks.models.catalog import Catalog, ModelChoiceError
from tokenspool.tasks.models.registry import Registry, WorkerRecord
from tokenspool.tasks.redis.client import RedisClient


class Queue(NamedTuple):
    depth: int = 0
    oldest_wait: float = 0.0  # seconds since that job's submit


@dataclass(frozen=True)
class Overview:
    time: float
    queues: dict[tuple[str, Priority], Queue]  # by model
    backlog: Counter[str]  # by model: its open jobs, and the lines of batches that are to follow
    catalog: Catalog
    workers: list[WorkerRecord]
    missing_workers: list[WorkerRecord]
    readers: list[int]  # of each API process
    # By name and then model. A histogram's buckets are under "name|bound", its sum under its name.
    counters: dict[str, dict[str, int]]
    unarchived_jobs: int
    redis_memory: int | None
    redis_memory_limit: int | None

    @property
    def models(self) -> list[str]:
        return sorted(self.backlog)

    def count(self, name: str, model: str) -> int:
        return self.counters.get(name, {}).get(model, 0)

    def workers_of(self, model: str) -> list[WorkerRecord]:
        return [each for each in self.workers if each.report.get("model") == model]

    def only(self, allowed: Sequence[str] | None) -> "Overview":
        """Show a key its own models, if it has a list."""
        if not allowed:
            return self
        catalog = self.catalog.only(allowed)
        own = set(catalog.names)
        return replace(
            self,
            catalog=catalog,
            queues={which: queue for which, queue in self.queues.items() if which[0] in own},
            backlog=Counter({name: size for name, size in self.backlog.items() if name in own}),
            workers=[each for each in self.workers if each.report.get("model") in own],
            missing_workers=[w for w in self.missing_workers if w.report.get("model") in own],
        )


def read_overview(redis: RedisClient) -> Overview:
    now, waiting, stored, readers, parts, unarchived = redis.run("monitoring/overview")
    # While a model is being replaced, its name has several queues.
    queues: dict[tuple[str, Priority], Queue] = {}
    for model, priority, depth, waited in waiting:
        others = queues.get(which := (model, PRIORITIES[priority]), Queue())
        queues[which] = Queue(others.depth + depth, max(others.oldest_wait, waited / 1000))
    counters: dict[str, dict[str, int]] = defaultdict(dict)
    for field, value in zip(stored[::2], stored[1::2], strict=True):
        if "|" in field:
            name, bound, model = field.split("|", 2)
            counters[f"{name}|{bound}" if bound else name][model] = int(value)
    registry = Registry(redis)
    workers, catalog, info = registry.workers(), registry.catalog(), redis.info()
    backlog = _add_up(parts, catalog)
    empty = {(model, priority): Queue() for model in backlog for priority in PRIORITIES}
    return Overview(
        time=now / 1000,
        queues=empty | queues,
        backlog=backlog,
        catalog=catalog,
        workers=[each for each in workers if each.is_live],
        missing_workers=[each for each in workers if not each.is_live],
        readers=readers,
        counters=dict(counters),
        unarchived_jobs=unarchived,
        redis_memory=info.get("used_memory"),
        redis_memory_limit=info.get("maxmemory") or None,
    )


def _add_up(parts: list[tuple[str, Kind, int]], catalog: Catalog) -> Counter[str]:
    """Sum each model's backlog. A line that means no single model will fail, and needs no worker.

    An expected model that takes no jobs yet counts as one, so that its first worker is started.
    """
    backlog = Counter(dict.fromkeys(catalog.expected, 0))
    for asked, task, count in parts:
        with suppress(ModelChoiceError):
            if name := catalog.whole_name(asked) if asked else catalog.default_for(task):
                backlog[name] += count
    for name in catalog.expected - catalog.models.keys():
        backlog[name] = max(1, backlog[name])
    return backlog
