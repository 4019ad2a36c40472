"""Slow work that API keys take turns at, so that one key's backlog keeps no other waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gevent.event import Event

# The key that a greenlet works for, in a request or in a batch.
current_owner: ContextVar[str] = ContextVar("current_owner", default="")


class Turns:
    """A semaphore whose next place goes to the key that holds fewest, and has waited longest."""

    def __init__(self, places: int):
        self._places = places
        self._holders: list[str] = []
        self._waiting: list[tuple[str, Event]] = []

    @contextmanager
    def take(self, owner: str) -> Iterator[None]:
        self._waiting.append((owner, turn := Event()))
        self._hand_out()
        try:
            turn.wait()
            yield
        finally:
            if turn.is_set():
                self._holders.remove(owner)
                # The key that has just had a turn goes to the back.
                self._waiting.sort(key=lambda waiter: waiter[0] == owner)
                self._hand_out()
            else:
                self._waiting.remove((owner, turn))

    def _hand_out(self) -> None:
        if self._waiting and len(self._holders) < self._places:
            owner, turn = min(self._waiting, key=lambda waiter: self._holders.count(waiter[0]))
            self._waiting.remove((owner, turn))
            self._holders.append(owner)
            turn.set()
