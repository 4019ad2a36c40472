"""One process that `up` keeps running."""

import logging
import os
import signal
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from tokenspool.errors import StartError

log = logging.getLogger(__name__)

MAX_RESTART_PAUSE = 30.0
MIN_STEADY_SECONDS = 20.0
STOP_TIMEOUT = 10


class CrashError(StartError):
    """A process died before it was ready, without refusing to start. Another try may succeed."""


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def send_signal(self, number: int, /) -> None: ...


P = TypeVar("P", bound=Process)


class Backoff:
    """When to start a process again: after a pause that grows while it keeps failing."""

    def __init__(self) -> None:
        self.failures = 0
        self.started()

    def started(self) -> None:
        self._started_at = time.monotonic()
        self.restart_at: float | None = None

    def ended(self, how: str) -> None:
        now = time.monotonic()
        self.failures = self.failures + 1 if now - self._started_at < MIN_STEADY_SECONDS else 1
        pause = min(MAX_RESTART_PAUSE, 0.5 * (2 ** min(self.failures - 1, 10) - 1))
        log.warning("%s; starting it again in %g s", how, pause)
        self.restart_at = now + pause

    @property
    def is_due(self) -> bool:
        return self.restart_at is not None and time.monotonic() >= self.restart_at


class Child(Generic[P]):
    def __init__(self, name: str, launch: Callable[[], P]):
        self.name, self._launch = name, launch
        self.process, self._backoff = launch(), Backoff()

    def keep_running(self) -> None:
        """Restart the process if it has ended, without waiting."""
        if self._backoff.is_due:
            self.process = self._launch()
            self._backoff.started()
        elif self._backoff.restart_at is None and self.has_ended:
            self._backoff.ended(f"{self.name} {self.ending}")

    @property
    def failures(self) -> int:
        return self._backoff.failures

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def ending(self) -> str:
        return describe_ending(self.process.poll() or 0)

    def stop(self, timeout: float) -> None:
        """Terminate the leader of a process group, and kill the group after `timeout` seconds."""
        self.process.send_signal(signal.SIGTERM)
        kill_at = time.monotonic() + timeout
        while not self.has_ended:
            if time.monotonic() > kill_at:
                os.killpg(self.process.pid, signal.SIGKILL)
            time.sleep(0.01)


def describe_ending(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
