"""How long each fault holds a reader up. Each figure is the worst of several tries."""

import signal
import sys
import time
from itertools import islice, pairwise

from benchmarks.rig import Rig, Worker, wait_for
from benchmarks.serving.free_worker import PACED
from benchmarks.serving.stage import Stage, report
from tokenspool.tasks.redis.client import key

BUSY_WORKER = (sys.executable, "-m", "benchmarks.serving.busy_worker")


def tries(scale: float) -> range:
    return range(max(1, int(5 * scale)))


def takeover(rig: Rig, scale: float) -> None:
    stage = Stage(rig)
    worker = stage.worker()
    for number, target in ((signal.SIGKILL, "1.5 s"), (signal.SIGTERM, "1 s")):
        pauses = []
        for _ in tries(scale):
            tokens = stage.stream(seed=PACED)
            next(tokens)
            doomed, worker = worker, stage.worker()
            latest = stage.call("GET", "/v1/jobs?limit=1")["data"][0]
            for token in tokens:
                if token["id"] > latest["last_event_id"]:
                    break
            times = [time.monotonic()]
            doomed.signal_all(number)
            times += [time.monotonic() for _ in islice(tokens, 100)]
            pauses.append(max(b - a for a, b in pairwise(times)))
            stage.call("POST", latest["cancel_url"])
        report(
            f"A stream's pause after {number.name} of its worker", f"{max(pauses):.2f} s", target
        )


def full_takeover(rig: Rig, scale: float) -> None:
    """Kill a worker whose slots are all taken, and time the last of its jobs' next attempts."""
    stage, slots, waits = Stage(rig), max(1, int(256 * scale)), []

    def start() -> Worker:
        worker = rig.worker("--concurrency", str(slots), program=BUSY_WORKER)
        wait_for(lambda: stage.redis.client.hget(key("present"), worker.id) == "seen")
        return worker

    def until_full(worker: Worker) -> None:
        running = key("running", worker.id)
        wait_for(lambda: stage.redis.client.hlen(running) == slots)

    stage.store_jobs(slots)
    until_full(worker := start())
    for _ in tries(scale):
        doomed, worker = worker, start()
        time.sleep(0.5)  # Its consumer starts beside its heartbeat.
        began = time.monotonic()
        doomed.signal_all(signal.SIGKILL)
        until_full(worker)
        waits.append(time.monotonic() - began)
    report(f"From SIGKILL until another worker has all {slots} jobs", f"{max(waits):.2f} s")


def lost_message(rig: Rig, scale: float) -> None:
    stage, waits = Stage(rig), []
    stage.worker()
    for _ in tries(scale):
        job = stage.call("GET", f"/v1/jobs/{stage.store_jobs(1, tokens=1)[0]}?wait=60")
        waits.append(job["started_at"] - job["created_at"])
    report("Start of a job whose Celery message was lost", f"{max(waits):.2f} s", "5 s")


def outage(rig: Rig, scale: float) -> None:
    stage = Stage(rig)
    stage.worker()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        stage.redis.signal_all(number)
        waits = []
        for _ in tries(scale):
            start = time.monotonic()
            code = stage.call("POST", "/v1/jobs", {"prompt": "word"})["error"]["code"]
            waits.append(time.monotonic() - start)
        report(f"A submit's {code} after {number.name} of Redis", f"{max(waits):.2f} s", "3 s")


def preemption(rig: Rig, scale: float) -> None:
    stage, waits = Stage(rig), []
    stage.worker("--concurrency", "8")
    for _ in range(8):
        stage.call("POST", "/v1/jobs", {"prompt": "word", "seed": PACED, "priority": "low"})
    for _ in tries(4 * scale):
        wait_for(lambda: stage.call("GET", "/v1/workers")["data"][0]["running"] == 8)
        start = time.monotonic()
        waits += [time.monotonic() - start for _ in stage.stream(max_tokens=1)]
    report("First token with every slot held by a low job", f"{max(waits):.2f} s", "1 s")
