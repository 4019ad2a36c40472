"""What the serving half of a worker needs from the half that makes tokens or vectors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Model, Offer
from tokenspool.tasks.monitoring.readiness import Trouble
from tokenspool.workers.engine.results import Report


class TokenSource(Protocol):
    model: Model
    offer: Offer
    slots: int

    def prepare(
        self, key: Hashable, spec: JobSpec, logged: list[int], priority: int, crashes: int
    ) -> Any:
        """Do, on a slot's thread, what would stall a batch. The result goes to `add`.

        `crashes` is how many attempts in a row have ended in a crash, with this job aboard.
        """

    def token_bytes(self, token_id: int) -> bytes: ...

    def report(self) -> dict[str, Any]:
        """Return what `/v1/workers` shows. Any thread may ask."""


class ImageSource(Protocol):
    """A source whose offer has `IMAGE_ABILITIES`."""

    def prepare(
        self,
        key: Hashable,
        spec: JobSpec,
        logged: list[int],
        priority: int,
        crashes: int,
        read_image: Callable[[str], bytes],
    ) -> Any:
        """Prepare a job that has images, on a thread of its own.

        `read_image` fetches the file of one of `spec.images`, and waits out an outage of Redis.
        """


class SteppedSource(TokenSource, Protocol):
    """An engine in this process. Only the engine's thread calls these."""

    def enter_thread(self) -> None: ...

    @property
    def busy(self) -> bool: ...

    def add(self, prepared: Any) -> None: ...

    def remove(self, key: Hashable) -> None: ...

    def step(self) -> Sequence[Report]:
        """Advance the jobs by one step. An exception means that the device has failed."""


@runtime_checkable
class ReportsPrompts(Protocol):
    """A source that can say how far it is with its jobs' prompts."""

    def prompt_progress(self) -> dict[Any, tuple[int, int]]:
        """Return, by key, the computed and all tokens of unfinished prompts. Any thread may ask."""


class Sink(NamedTuple):
    deliver: Callable[[Sequence[Report]], None]
    # How many jobs the worker may hold from now on. With 0, it is not ready.
    set_capacity: Callable[[int], None]


@runtime_checkable
class StreamingSource(TokenSource, Protocol):
    """An engine that works at its own pace. Any thread may add and remove jobs."""

    def add(self, prepared: Any) -> None: ...

    def remove(self, key: Hashable) -> None: ...

    @property
    def trouble(self) -> Trouble | None:
        """Say why it has set its capacity to 0."""

    def run(self, sink: Sink) -> None:
        """Deliver results as they come, for ever. An exception ends the worker."""
