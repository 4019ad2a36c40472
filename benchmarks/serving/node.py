"""What busy GPUs cost Redis and an API process, against the last release in the same run."""

import asyncio
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.releases import LAST_RELEASE, extract
from benchmarks.rig import ROOT, TOKENSPOOL, Process, Rig, free_port, wait_for
from benchmarks.serving import busy_worker
from benchmarks.serving.feed import Streams
from benchmarks.serving.stage import cpu_seconds, report
from benchmarks.workloads import p99
from tokenspool import Client
from tokenspool.client.calls import Call

JOBS_PER_WORKER = 256
CHAT: dict[str, Any] = {"messages": [{"role": "user", "content": "word"}]}
CALLS: dict[str, tuple[str, dict[str, Any]]] = {
    "jobs": ("/v1/jobs", {"prompt": "word", "stream": True}),
    "chat": ("/v1/chat/completions", CHAT | {"stream": True}),
    "unread": ("/v1/jobs", {"prompt": "word"}),
}


class Costs(NamedTuple):
    tokens_per_second: float
    redis_rate: float  # tokens a CPU second
    api_rate: float
    delays: list[float]


class Node:
    """A Redis, an API and workers, all running the code in one folder."""

    def __init__(self, rig: Rig, code: Path, jobs: int, worker: str = "free_worker"):
        self.redis, self.port, self._jobs = rig.redis(), free_port(), jobs
        workers = math.ceil(jobs / JOBS_PER_WORKER)

        def run(*command: str) -> Process:
            where = ("--redis-url", rig.redis_url)
            return rig.run(*command, *where, env={"PYTHONPATH": str(code)}, cwd=code)

        self._api = run(*TOKENSPOOL, "api", "--port", str(self.port), "--max-queued", "100000")
        command = sys.executable, "-m", f"benchmarks.serving.{worker}"
        slots = str(math.ceil(jobs / workers))
        self._workers = [run(*command, "--concurrency", slots) for _ in range(workers)]
        for process in self._workers:
            process.says("serves")
        self._api.says("Listening")
        self.client = Client(f"http://127.0.0.1:{self.port}")
        wait_for(lambda: self.client.send(Call("GET", "/v1/models"))["data"])

    async def costs(self, call: str, seconds: float, **fields: object) -> Costs:
        path, body = CALLS[call]
        streams = Streams(self.port)
        try:
            await streams.post(path, body | {"max_tokens": 900_000, **fields}, self._jobs)
            await asyncio.to_thread(wait_for, lambda: self._count("running") == self._jobs)
            await asyncio.sleep(2.5)  # The waits of unread jobs have then stopped growing.
            before = await asyncio.to_thread(self._sample)
            await asyncio.sleep(0.3)  # The sample has held up this process's own reading.
            streams.forget()
            await asyncio.sleep(seconds)
            took, tokens, redis, api = (b - a for a, b in zip(before, self._sample(), strict=True))
        finally:
            streams.close()
        # CPU time is counted in hundredths of a second.
        rates = tokens / max(redis, 0.01), tokens / max(api, 0.01)
        return Costs(tokens / took, *rates, streams.delays)

    def bytes_per_token(self) -> float:
        """Return the size of the jobs' logs and texts, with the room that they keep to grow."""
        client: Any = self.redis.client
        at_once = client.pipeline()
        for job_id in client.zrange("tokenspool:index:*:running", 0, -1):
            at_once.hget(f"tokenspool:job:{job_id}", "tokens")
            for kind in ("log", "text"):
                at_once.memory_usage(f"tokenspool:{kind}:{job_id}", samples=0)
        answers = list(map(int, at_once.execute()))
        return (sum(answers[1::3]) + sum(answers[2::3])) / sum(answers[::3])

    def cpu_seconds(self) -> list[float]:
        """Return what the API, Redis and the first worker have used."""
        others = (psutil.Process(each.popen.pid) for each in (self.redis, self._workers[0]))
        return list(map(cpu_seconds, (self._api.family()[1], *others)))

    def _count(self, status: str) -> Any:
        return self.redis.client.zcard(f"tokenspool:index:*:{status}")

    def _sample(self) -> tuple[float, ...]:
        tokens: Any = self.redis.client.hget("tokenspool:counters", "tokens||free")
        api, redis, _ = self.cpu_seconds()
        return time.monotonic(), int(tokens), redis, api


async def _measure(
    code: Path, call: str, seconds: float, jobs: int = JOBS_PER_WORKER, **fields: int
) -> Costs:
    with Rig() as rig:
        node = Node(rig, code, jobs, "busy_worker")
        return await node.costs(call, seconds, **fields)


async def token_costs(rig: Rig, scale: float) -> None:
    versions, seconds = (extract(LAST_RELEASE, rig.folder), ROOT), 1 + 7 * scale
    runs = {call: [await _measure(code, call, seconds) for code in versions] for call in CALLS}

    def compare(what: str, call: str, field: str, target: str) -> None:
        old, new = (getattr(each, field) for each in runs[call])
        figure = f"{old:,.0f}, {new:,.0f}: {new / old:.1f}x"
        report(f"{what}, last release and now", figure, target)

    compare("Tokens a second that were logged", "jobs", "tokens_per_second", "")
    compare("Redis, tokens a CPU second, all read", "jobs", "redis_rate", "1x")
    compare("Redis, tokens a CPU second, none read", "unread", "redis_rate", "1x")
    compare("API, tokens a CPU second, /v1/jobs", "jobs", "api_rate", "1x")
    compare("API, tokens a CPU second, chat", "chat", "api_rate", "1x")

    ceiling = min(runs["jobs"][1].redis_rate, runs["jobs"][1].api_rate)
    jobs = math.ceil(ceiling / 2 / busy_worker.STEPS_PER_SECOND)
    half = await _measure(ROOT, "jobs", seconds, jobs, seed=busy_worker.STAMPED)
    what = f"From a token's making to its client at {half.tokens_per_second:,.0f} tokens/s, p99"
    report(what, f"{1000 * p99(half.delays):.0f} ms", "150 ms")


async def token_memory(rig: Rig, scale: float) -> None:
    sizes = []
    for code in (extract(LAST_RELEASE, rig.folder), ROOT):
        with Rig() as own:
            node = Node(own, code, JOBS_PER_WORKER, "busy_worker")
            await node.costs("jobs", 1 + 24 * scale)
            sizes.append(f"{node.bytes_per_token():.1f}")
    report(
        "Redis, bytes a token with its text, all read, last release and now", ", ".join(sizes), "30"
    )
