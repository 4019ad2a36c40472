"""A real worker, with Celery and the log writer, whose tokens cost nothing."""

import argparse
import time
from collections.abc import Callable, Hashable
from typing import Any

from tokenizers import Tokenizer, models

from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.tasks.start import connect
from tokenspool.workers.engine.results import Output
from tokenspool.workers.serving.service import serve

TOKENIZER = Tokenizer(models.WordLevel({"word": 0}, unk_token="word")).to_str()
MODEL = Model(Name("free", "{{ messages[0].content }}"), Identity("1", 50_000, [], TOKENIZER))
OFFER = Offer(1_000_000)
# A job with this seed gets a token every 10 ms, so that there is time to disturb it.
PACED = 1


class FreeSource:
    model, offer = MODEL, OFFER

    def __init__(self, slots: int):
        self.slots = slots
        self._left: dict[Hashable, int] = {}
        self._paced: set[Hashable] = set()

    def prepare(self, key: Hashable, spec: JobSpec, logged: list[int], *others: Any) -> Any:
        return key, spec.max_tokens - len(logged), spec.seed == PACED

    def token_bytes(self, token_id: int) -> bytes:
        return b" word"

    def report(self) -> dict[str, Any]:
        return {"device": "none"}

    def enter_thread(self) -> None:
        pass

    @property
    def busy(self) -> bool:
        return bool(self._left)

    def add(self, prepared: Any) -> None:
        key, self._left[prepared[0]], is_paced = prepared
        if is_paced:
            self._paced.add(key)

    def remove(self, key: Hashable) -> None:
        self._left.pop(key, None)
        self._paced.discard(key)

    def step(self) -> list[Output]:
        if self._paced:
            time.sleep(0.01)
        outputs = []
        for key, left in list(self._left.items()):
            self._left[key] = left - 1
            outputs.append(Output(key, 12345, " word", "", 0, None if left > 1 else "length"))
            if left <= 1:
                self.remove(key)
        return outputs


def main(kind: type[FreeSource]) -> None:
    serve_source(lambda settings: kind(settings.concurrency or 16))


def serve_source(make: Callable[[WorkerSettings], Any]) -> None:
    parser = argparse.ArgumentParser()
    add_options(parser, WorkerSettings)
    settings = from_arguments(WorkerSettings, parser.parse_args())
    configure_logging("worker", settings.log_level, settings.log_format)
    serve(make(settings), connect(settings.redis_url), settings)


if __name__ == "__main__":
    main(FreeSource)
