"""Imported by the parent of a run's workers. After SIGUSR1, a worker's next step never ends."""

import os
import signal
import threading
from typing import Any

from tokenspool.workers.serving.runner import Runner
from tokenspool.workers.serving.source import Sink

_is_told = threading.Event()
_run = Runner.run


def _run_until_told(self: Runner, sink: Sink) -> None:
    def deliver(results: Any) -> None:
        if _is_told.is_set():
            os.write(2, b"The step hangs\n")
            threading.Event().wait()
        sink.deliver(results)

    _run(self, sink._replace(deliver=deliver))


Runner.run = _run_until_told  # type: ignore[method-assign]
signal.signal(signal.SIGUSR1, lambda *_: _is_told.set())
