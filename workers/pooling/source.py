"""The built-in source of vectors and scores: a batcher, behind the calls that a worker makes."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Model, Offer
from tokenspool.workers.engine.results import Failure, Vectors
from tokenspool.workers.pooling.batcher import Batcher, Embedding


@dataclass
class PoolingSource:
    model: Model
    offer: Offer
    slots: int
    batcher: Batcher
    facts: dict[str, Any]
    enter_thread: Callable[[], None] = lambda: None

    def prepare(
        self, key: Hashable, spec: JobSpec, logged: list[int], priority: int, crashes: int = 0
    ) -> Embedding:
        return Embedding(key, deque(spec.inputs), priority, spec.cache_scope)

    def token_bytes(self, token_id: int) -> bytes:
        raise TypeError("a pooling model makes no tokens")

    def report(self) -> dict[str, Any]:
        return self.facts

    @property
    def busy(self) -> bool:
        return self.batcher.busy

    def add(self, prepared: Embedding) -> None:
        self.batcher.add(prepared)

    def remove(self, key: Hashable) -> None:
        self.batcher.remove(key)

    def step(self) -> list[Vectors | Failure]:
        return self.batcher.step()
