"""What streams cost: many at once, and a replay."""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.request import urlopen

from benchmarks.rig import Rig
from benchmarks.serving.busy_worker import WORDS
from benchmarks.serving.feed import Feeder, Streams, feed
from benchmarks.serving.stage import Stage, report
from benchmarks.workloads import p99

Run = Callable[[int, float, float], Awaitable[int]]


@contextlib.asynccontextmanager
async def fed_streams(stage: Stage, count: int) -> AsyncIterator[tuple[Streams, Run]]:
    streams, (ours, theirs) = Streams(stage.port), multiprocessing.Pipe()
    await streams.open(stage.store_jobs(count))
    spawn = multiprocessing.get_context("spawn")
    feeder = spawn.Process(target=feed, args=(stage.rig.redis_url, count, theirs), daemon=True)
    feeder.start()
    theirs.close()

    async def run(batch: int, tokens_per_s: float, seconds: float) -> int:
        """It returns when every token that was sent has arrived."""
        streams.forget()
        ours.send((batch, tokens_per_s, seconds))
        sent: int = await asyncio.to_thread(ours.recv)
        async with asyncio.timeout(120):
            while len(streams.delays) < sent:
                await asyncio.sleep(0.005)
        return sent

    try:
        await run(min(count, 50), count, 2)
        yield streams, run
    finally:
        feeder.kill()
        streams.close()


async def many_streams(rig: Rig, scale: float) -> None:
    stage, count = Stage(rig), int(5000 * scale)
    api = stage.api_process
    before = api.memory_info().rss
    async with fed_streams(stage, count) as (streams, run):
        await run(min(count, 50), count, 1 + 15 * scale)
        each = (api.memory_info().rss - before) / count / 1000
        connections = len(stage.redis.client.client_list()) - 3  # the benchmark has three
    what = f"{count:,} streams at 1 token/s"
    report(f"{what}: p99 from append to client", f"{1000 * p99(streams.delays):.0f} ms", "100 ms")
    report(f"{what}: memory a stream", f"{each:.0f} KB", "50 KB")
    report(f"{what}: Redis connections", str(connections), "constant")


async def replay(rig: Rig, scale: float) -> None:
    stage, tokens = Stage(rig), int(100_000 * scale)
    [job_id] = stage.store_jobs(1)
    feeder = Feeder(rig.redis_url, 1)
    for _ in range(tokens // len(WORDS)):
        feeder.append([0], WORDS)
    stage.call("POST", f"/v1/jobs/{job_id}/cancel")

    def read_all() -> float:
        start = time.perf_counter()
        with urlopen(f"http://127.0.0.1:{stage.port}/v1/jobs/{job_id}/stream") as answer:
            while answer.read(2**20):
                pass
        return time.perf_counter() - start

    api = stage.api_process
    async with fed_streams(stage, 16) as (streams, run):
        before = api.memory_info().rss
        live = asyncio.ensure_future(run(16, 800, 0.5 + 2.5 * scale))
        seconds = statistics.median([await asyncio.to_thread(read_all) for _ in range(3)])
        await live
    report(f"Replay of {tokens:,} tokens", f"{seconds:.2f} s", "1 s")
    report("The API's growth in three replays", f"{(api.memory_info().rss - before) / 1e6:.1f} MB")
    report("Live streams' longest delay meanwhile", f"{1000 * max(streams.delays):.0f} ms")
