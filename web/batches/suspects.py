"""Finding the line that kills its process, so that it fails alone and is not taken up for ever."""

import os
import secrets
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from gevent.lock import Semaphore

from tokenspool.tasks.batches.lease import BatchLease
from tokenspool.web.http.request.errors import ApiError

T = TypeVar("T")

MAX_DEATHS = 2
# A process's id alone comes again in another container.
SALT = secrets.token_hex(8)
KILLER = ApiError(
    422,
    "too_many_attempts",
    f"{MAX_DEATHS} API processes died while they worked on this line, so it is the likely cause.",
)

# One suspect at a time, so that none is blamed again for a death that another caused.
_alone = Semaphore()


class Suspects:
    """A process notes a line in Redis while it works on it. A note that stays is a death.

    That takes two calls, so it is done only for heavy lines, and for all after a takeover.
    """

    def __init__(self, lease: BatchLease):
        self._lease, self._own = lease, f"{SALT}-{os.getpid()}"
        # This process lives, so a note of its own was left by an outage.
        noted = lease.suspects() if lease.takeovers else {}
        self._dead = {line: [p for p in each if p != self._own] for line, each in noted.items()}

    def deaths(self, line: int) -> int:
        return len(self._dead.get(line, ()))

    def watch(self, line: int, work: Callable[[], T], is_heavy: bool) -> T:
        """Do some of a line's work."""
        if not (is_heavy or self._lease.takeovers):
            return work()
        dead = self._dead.get(line, [])
        with _alone if dead else nullcontext():
            self._lease.suspect(line, [*dead, self._own])
            try:
                return work()
            finally:
                self._lease.suspect(line, dead)
