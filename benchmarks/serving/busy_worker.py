"""A free worker that makes prose at a GPU's pace. It is run as a file, in any release's folder."""

import argparse
import time
from importlib import import_module
from typing import Any

STEPS_PER_SECOND = 40
# A job with this seed gets, as each token's text, the time at which it was made.
STAMPED = 2
PROSE = "The keeper of the light house wrote down every ship that passed, and when it did."
WORDS = [f" {word}" for word in PROSE.split()]


def main() -> None:
    free: Any = import_module("benchmarks.serving.free_worker")  # the release's own

    class BusySource(free.FreeSource):  # type: ignore[misc]
        steps, due_at, is_stamped = 0, 0.0, False

        def prepare(
            self, key: object, spec: Any, logged: list[int], priority: int, crashes: int = 0
        ) -> Any:
            self.is_stamped = spec.seed == STAMPED
            return super().prepare(key, spec, logged, priority)

        def step(self) -> list[Any]:
            self.due_at = max(self.due_at + 1 / STEPS_PER_SECOND, time.monotonic())
            time.sleep(max(0, self.due_at - time.monotonic()))
            self.steps += 1
            text = f"@{time.monotonic():.6f}" if self.is_stamped else WORDS[self.steps % len(WORDS)]
            return [free.Output(key, 12345, text, "", 0, None) for key in self._left]

    parser = argparse.ArgumentParser()
    free.add_options(parser, free.WorkerSettings)
    settings = free.from_arguments(free.WorkerSettings, parser.parse_args())
    free.configure_logging("worker", settings.log_level, settings.log_format)
    free.serve(BusySource(settings.concurrency), free.connect(settings.redis_url), settings)


if __name__ == "__main__":
    main()
