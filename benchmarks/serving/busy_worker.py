"""A free worker that makes prose at a GPU's pace."""

import time
from collections.abc import Hashable
from typing import Any

from benchmarks.serving.free_worker import FreeSource, main
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.results import Output

STEPS_PER_SECOND = 40
# A job with this seed gets, as each token's text, the time at which it was made.
STAMPED = 2
PROSE = "The keeper of the light house wrote down every ship that passed, and when it did."
WORDS = [f" {word}" for word in PROSE.split()]


class BusySource(FreeSource):
    steps, due_at, is_stamped = 0, 0.0, False

    def prepare(self, key: Hashable, spec: JobSpec, logged: list[int], *others: Any) -> Any:
        self.is_stamped = spec.seed == STAMPED
        return super().prepare(key, spec, logged)

    def step(self) -> list[Output]:
        self.due_at = max(self.due_at + 1 / STEPS_PER_SECOND, time.monotonic())
        time.sleep(max(0, self.due_at - time.monotonic()))
        self.steps += 1
        text = f"@{time.monotonic():.6f}" if self.is_stamped else WORDS[self.steps % len(WORDS)]
        return [Output(key, 12345, text, "", 0, None) for key in self._left]


if __name__ == "__main__":
    main(BusySource)
