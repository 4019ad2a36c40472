"""A real API under a memory cap, which prints the CPU seconds of each stall of its loop."""
# ruff: noqa: E402

from gevent import monkey

monkey.patch_all()

import resource
import sys
import time

import gevent

from tokenspool.cli import main
from tokenspool.web.http.services import Services

MAX_MEMORY_BYTES = 2**30
MIN_STALL_SECONDS = 0.02


def watch() -> None:
    """Wait as a stream does. CPU time leaves out whatever else the machine runs meanwhile."""
    gevent.sleep(0.1)  # for the rest of the start
    while True:
        before = time.process_time()
        gevent.sleep(0.002)
        if (stall := time.process_time() - before) > MIN_STALL_SECONDS:
            print(f"stall {stall:.3f}", flush=True)


if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard))
    start = Services.start

    def start_watched(self: Services) -> None:
        start(self)
        gevent.spawn(watch)

    Services.start = start_watched  # type: ignore[method-assign]
    sys.exit(main())
