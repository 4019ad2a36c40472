"""What a token costs a worker that is attached to an engine."""

import sys
import time

import psutil

from benchmarks.rig import Rig, free_port, wait_for
from benchmarks.serving.free_engine import save_description
from benchmarks.serving.stage import Stage, cpu_seconds, report
from tokenspool.tasks.redis.client import key

STREAMS = 256
# Within what one Redis takes, so that no backlog lets the worker write in larger pieces.
STEPS_PER_SECOND = 30


def attached_rate(rig: Rig, scale: float) -> None:
    stage, port = Stage(rig), free_port()
    rig.run(
        sys.executable, "-m", "benchmarks.serving.free_engine", str(port), f"{STEPS_PER_SECOND}"
    )
    engine = ("--engine", "vllm", "--engine-url", f"http://127.0.0.1:{port}", "--name", "attached")
    model = str(save_description(rig.folder / "free"))
    worker = stage.worker(*engine, "--model", model, program=None)
    body = {"model": "attached", "prompt": "word", "max_tokens": 900_000}
    jobs = [stage.call("POST", "/v1/jobs", body)["id"] for _ in range(STREAMS)]

    def logged() -> list[int]:
        counts = stage.redis.client.pipeline()
        for job in jobs:
            counts.hget(key("job", job), "tokens")
        return list(map(int, counts.execute()))

    def sample() -> tuple[float, float, int]:
        tokens = sum(logged())
        return time.monotonic(), cpu_seconds(psutil.Process(worker.popen.pid)), tokens

    wait_for(lambda: all(logged()))
    before = sample()
    time.sleep(1 + 10 * scale)
    seconds, used, tokens = (b - a for a, b in zip(before, sample(), strict=True))
    figure = f"{tokens / seconds:,.0f} tokens/s; {tokens / used:,.0f} a CPU second"
    report(f"One attached worker, {STREAMS} streams", figure, "12,000 a CPU second")
