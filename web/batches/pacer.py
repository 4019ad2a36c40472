"""Long work in an API process, cut into slices so that live streams get their turn."""

import time

import gevent

SLICE_SECONDS = 0.004


class Pacer:
    def __init__(self) -> None:
        self._since = time.monotonic()

    def breathe(self) -> None:
        if time.monotonic() - self._since > SLICE_SECONDS:
            # A sleep of 0 would not make gevent look at the sockets.
            gevent.sleep(0.001)
            self._since = time.monotonic()
