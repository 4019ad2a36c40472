"""What two keys get of one worker: python -m benchmarks.serving.fair_share [--model NAME]"""

import argparse
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event
from typing import Any

from benchmarks.rig import Rig, wait_for
from benchmarks.serving.free_worker import MODEL, PACED
from benchmarks.serving.stage import FREE_WORKER, Stage, report
from tokenspool import ApiError, Client
from tokenspool.tasks.keys.store import Keys

# An odd number, so that the keys cannot have equal shares.
SLOTS = 7
MAX_QUEUED = 64
SECONDS = 20
LONG, SHORT = 4000, 48  # tokens


class User:
    def __init__(self, stage: Stage, name: str, model: str):
        secret, _ = Keys(stage.redis_client).create(name)
        self.client = Client(f"http://127.0.0.1:{stage.port}", secret, patience=0)
        self._model = model

    def submit(self, tokens: int) -> str:
        fields: dict[str, Any] = {"model": self._model, "seed": PACED, "ignore_eos": True}
        return self.client.submit("word", max_tokens=tokens, **fields).id

    def fill_queue(self) -> None:
        with suppress(ApiError):
            while True:
                self.submit(LONG)

    def keep_one_job_open(self, tokens: int, stop: Event) -> None:
        while not stop.is_set():
            self.client.wait(self.submit(tokens))

    def tokens(self) -> int:
        return sum(job.usage.completion_tokens for job in self.client.list())

    def clear(self) -> None:
        for job in list(self.client.list()):
            self.client.delete(job.id)


def rates(users: dict[str, User], seconds: float) -> Counter[str]:
    """Return each user's tokens a minute over the next `seconds`."""
    before = {name: (user.tokens(), time.monotonic()) for name, user in users.items()}
    time.sleep(seconds)
    per_minute = Counter[str]()
    for name, (tokens, start) in before.items():
        per_minute[name] = round(60 * (users[name].tokens() - tokens) / (time.monotonic() - start))
    return per_minute


def fair_share(rig: Rig, scale: float, model: str | None = None) -> None:
    stage, seconds = Stage(rig, "--max-queued", str(MAX_QUEUED)), SECONDS * scale
    options = ["--concurrency", str(SLOTS), *(("--model", model) if model else ())]
    stage.worker(*options, program=None if model else FREE_WORKER)
    users = {name: User(stage, name, model or MODEL.name.id) for name in ("hog", "other")}
    hog, other = users.values()

    def start_again() -> None:
        """Begin each part with new jobs, since a longer context makes a token dearer."""
        other.clear()
        hog.clear()
        hog.fill_queue()
        wait_for(hog.tokens)

    start_again()
    alone, waits = rates(users, seconds).total(), []
    for _ in range(max(1, int(10 * scale))):
        hog.fill_queue()
        start = time.monotonic()
        list(other.client.stream(other.submit(1)))
        waits.append(time.monotonic() - start)
        time.sleep(0.3)
    report(
        "First token while another key has every slot and the queue", f"{max(waits):.2f} s", "2 s"
    )

    start_again()
    for _ in range(SLOTS):
        other.submit(LONG)
    shared = rates(users, seconds)
    share, cost = shared["other"] / shared.total(), 1 - shared.total() / alone
    report("Tokens of a key with 7 long jobs, beside one with 71", f"{share:.1%}", "3 or 4 of 7")
    report("Throughput lost to sharing", f"{cost:.1%}", "10%")

    start_again()
    stop = Event()
    with ThreadPoolExecutor(SLOTS) as pool:
        loads = [pool.submit(other.keep_one_job_open, SHORT, stop) for _ in range(SLOTS)]
        try:
            shared = rates(users, seconds)
        finally:
            stop.set()
    for load in loads:
        load.result()
    share = shared["other"] / shared.total()
    report("The same for a key with 7 short jobs at a time", f"{share:.1%}", "3 or 4 of 7")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a worker whose tokens cost nothing")
    parser.add_argument("--scale", type=float, default=1, help="of each measurement's length")
    arguments = parser.parse_args()
    with Rig() as own_rig:
        fair_share(own_rig, arguments.scale, arguments.model)
