"""Waking a reader by a deadline, without the cost of a new timer for each token that it gets."""

from typing import Any

import gevent
from gevent.event import Event as Signal


class Alarm:
    """For deadlines that never move closer. It may ring early, and is then set again."""

    def __init__(self, wake: Signal):
        self._wake = wake
        self._timer: Any = None

    def ring_within(self, seconds: float) -> None:
        if self._timer is None:
            self._timer = gevent.get_hub().loop.timer(seconds)
            self._timer.start(self._ring)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.close()
            self._timer = None

    def _ring(self) -> None:
        self.close()
        self._wake.set()
