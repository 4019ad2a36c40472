"""What streams cost: the first token, many at once, the highest rates, a replay, a stored token."""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.request import urlopen

import psutil

from benchmarks.rig import Rig
from benchmarks.serving.feed import Feeder, Streams, feed
from benchmarks.serving.stage import Stage, cpu_seconds, report
from benchmarks.workloads import p99

Run = Callable[[int, float, float], Awaitable[int]]

PROSE = "The keeper of the light house wrote down every ship that passed, and when it did."


def first_token(rig: Rig, scale: float) -> None:
    stage, times = Stage(rig), []
    stage.worker()
    for _ in range(int(200 * scale) + 1):
        start = time.perf_counter()
        times += [time.perf_counter() - start for _ in stage.stream(max_tokens=1)]
        time.sleep(0.02)
    report("Submit to first token, median", f"{1000 * statistics.median(times):.1f} ms", "15 ms")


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
        streams.delays.clear()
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


async def highest_rates(rig: Rig, scale: float) -> None:
    stage, seconds = Stage(rig), 0.5 + 5 * scale
    api = stage.api_process
    async with fed_streams(stage, 256) as (streams, run):
        for what, rate in (("one write a token", 5000), ("flooded", float("inf"))):
            start, used = time.monotonic(), cpu_seconds(api)
            sent = await run(256, rate, seconds)
            figure = (
                f"{sent / (time.monotonic() - start):,.0f} tokens/s,"
                f" p99 {1000 * p99(streams.delays):.0f} ms;"
                f" {sent / (cpu_seconds(api) - used):,.0f} a CPU second"
            )
            report(f"One API process, 256 streams, {what}", figure)


def redis_rate(rig: Rig, scale: float) -> None:
    stage, seconds = Stage(rig), 0.5 + 5 * scale
    stage.store_jobs(256)
    feeder, redis = Feeder(rig.redis_url, 256), psutil.Process(stage.redis.popen.pid)
    used = cpu_seconds(redis)
    sent = feeder.run(256, float("inf"), seconds, " word")
    figure = (
        f"{sent / seconds:,.0f} tokens/s; {sent / (cpu_seconds(redis) - used):,.0f} a CPU second"
    )
    report("One Redis with AOF, one writer of 256 jobs", figure)


async def replay(rig: Rig, scale: float) -> None:
    stage, tokens = Stage(rig), int(100_000 * scale)
    [job_id], words = stage.store_jobs(1), [f" {word}" for word in PROSE.split()]
    feeder, used = Feeder(rig.redis_url, 1), stage.redis.client.info()["used_memory"]
    for _ in range(tokens // len(words)):
        feeder.append([0], words)
    time.sleep(3)  # Redis lets go of its clients' buffers.
    each = (stage.redis.client.info()["used_memory"] - used) / tokens
    report("Redis memory for a stored token", f"{each:.0f} bytes", "60 bytes")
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
