"""What `pace` does in the API: it cuts one greenlet's long work into time slices."""

import time

import gevent

SLICE_SECONDS = 0.005


class TimeSlices:
    def __init__(self) -> None:
        self._holder: object = None
        self._since = 0.0

    def __call__(self) -> None:
        if self._holder is not gevent.getcurrent():
            self._begin()
        elif time.monotonic() - self._since > SLICE_SECONDS:
            # A sleep of 0 would not make gevent look at the sockets.
            gevent.sleep(0.001)
            self._begin()

    def _begin(self) -> None:
        self._holder, self._since = gevent.getcurrent(), time.monotonic()
        # It runs once the holder waits for anything, so a short request never sleeps here.
        gevent.get_hub().loop.run_callback(self._end)

    def _end(self) -> None:
        self._holder = None
