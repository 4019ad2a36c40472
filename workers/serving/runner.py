"""The engine's thread: it steps while there is work, and takes calls between steps."""

from collections.abc import Callable, Hashable
from functools import partial
from queue import SimpleQueue
from typing import Any

from tokenspool.workers.serving.source import Sink, SteppedSource


class Runner:
    def __init__(self, source: SteppedSource):
        self._source = source
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._steps = 0
        # The number of the step that is running, for the watchdog; None while idle.
        self.step: int | None = None

    def add(self, prepared: Any) -> None:
        self._calls.put(partial(self._source.add, prepared))

    def remove(self, key: Hashable) -> None:
        self._calls.put(partial(self._source.remove, key))

    def run(self, sink: Sink) -> None:
        source, calls = self._source, self._calls
        source.enter_thread()
        while True:
            while not (source.busy and calls.empty()):
                self.step = None
                calls.get()()
            self.step = self._steps = self._steps + 1
            if results := source.step():
                sink.deliver(results)
