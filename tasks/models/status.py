"""Where a model stands, as the supervisor that loads it on demand reports that."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from tokenspool.tasks.redis.records import compact, load_record

State = Literal["loaded", "loading", "downloading", "unloaded", "failed"]


class Download(NamedTuple):
    """How far a download is, in bytes."""

    done: int
    total: int


@dataclass(frozen=True)
class Status:
    state: State
    reason: str | None = None  # why it failed, or what its load waits for
    downloaded_bytes: int = 0  # the part of `size_bytes` that has arrived
    size_bytes: int = 0  # the size of its files, or 0 until that is known
    memory_bytes: int = 0  # the memory that its workers hold
    gpu_bytes: int = 0  # the part of that which is on GPUs
    # The Unix time at which it is unloaded unless a job comes, or None to stay until its memory is
    # needed.
    unloads_at: float | None = None
    is_configured: bool = False  # whether it comes from a supervisor's command line or config
    is_placed: bool = False  # whether it has been given memory, though it may still be loading
    base: str | None = None  # for an adapter, the model with which it is loaded and removed
    order: int = 0  # the number of the last order that the supervisor has acted on
    # The options with which a joined machine serves the same model.
    options: dict[str, Any] = field(default_factory=dict)

    def of_adapter(self, base: str) -> Self:
        return replace(self, base=base)

    def without_memory(self) -> Self:
        return replace(self, memory_bytes=0, gpu_bytes=0)

    def dumps(self) -> str:
        """Put the state first, where Lua reads it."""
        return f"{self.state} {compact(vars(self))}"

    @classmethod
    def loads(cls, stored: str) -> Self:
        return load_record(cls, json.loads(stored.partition(" ")[2]))


class Report(NamedTuple):
    """A supervised model's status and its last order, both as they are stored."""

    stored: str
    order: str

    @property
    def has_failed(self) -> bool:
        return self.stored.startswith("failed")

    @property
    def is_behind(self) -> bool:
        """Tell whether its supervisor has yet to act on the order."""
        return Status.loads(self.stored).order < int(self.order.split()[0])

    def status(self) -> Status:
        """Return the status. A model is `loading` as soon as that is ordered, so none misses it."""
        status, verb = Status.loads(self.stored), self.order.split()[1]
        is_coming = verb == "add" or (verb == "load" and status.state in ("unloaded", "failed"))
        if is_coming and self.is_behind:
            return replace(status, state="loading", reason=None)
        return status
