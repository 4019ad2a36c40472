"""That nothing grows with the jobs that have passed, and nothing slows with those that wait."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from benchmarks.rig import Rig, wait_for
from benchmarks.serving.free_worker import MODEL, OFFER
from benchmarks.serving.stage import Stage, report
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.leases import Leases, Room
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Name, Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect


def soak(rig: Rig, scale: float) -> None:
    stage, jobs = Stage(rig, "--retention", "2"), int(20_000 * scale)
    worker, client = psutil.Process(stage.worker().popen.pid), stage.redis.client

    def after(count: int) -> list[float]:
        with ThreadPoolExecutor(8) as pool:
            made = sum(pool.map(lambda _: len([*stage.stream(max_tokens=8)]), range(count)))
        if made != 8 * count:
            raise RuntimeError(f"{made} tokens came instead of {8 * count}")
        wait_for(lambda: not client.exists("tokenspool:expiry"))
        sizes = [each.memory_info().rss for each in (stage.api_process, worker)]
        return [size / 1e6 for size in (*sizes, client.info()["used_memory"])]

    warm, keys, end = after(jobs // 10), client.dbsize(), after(jobs)
    report(f"Redis keys before and after {jobs:,} jobs", f"{keys}, {client.dbsize()}", "the same")
    for name, first, last in zip(("API", "Worker", "Redis"), warm, end, strict=True):
        report(f"{name} memory before and after", f"{first:.1f} MB, {last:.1f} MB", "no growth")


def deep_queue(rig: Rig, scale: float) -> None:
    """Two deployments take turns, so that the machine's drift falls on both."""
    depths = int(1000 * scale), int(100_000 * scale)
    with Rig() as other:
        stages = [Stage(each, "--max-queued", "1000000") for each in (rig, other)]
        middles = [s.store_jobs(depth)[depth // 2] for s, depth in zip(stages, depths, strict=True)]
        calls: dict[str, Callable[[Stage, str], object]] = {
            "Submit": lambda stage, _: stage.call("POST", "/v1/jobs", {"prompt": "word"})["id"],
            "A job's status": lambda stage, job: stage.call("GET", f"/v1/jobs/{job}")["id"],
            "/v1/status": lambda stage, _: stage.call("GET", "/v1/status"),
        }
        for name, call in calls.items():
            times: list[list[float]] = [[], []]
            for turn in range(2 * int(200 * scale + 1)):
                start = time.perf_counter()
                call(stages[turn % 2], middles[turn % 2])
                times[turn % 2].append(1000 * (time.perf_counter() - start))
            few, many = map(statistics.median, times)
            figure = f"{few:.2f} ms, {many:.2f} ms: {many / few:.2f}x"
            report(f"{name} with {depths[0]:,} and {depths[1]:,} queued", figure, "1.5x")


def unmet_queue(rig: Rig, scale: float) -> None:
    """Time a claim on an empty queue, and behind jobs of every length that are too long for it."""
    depth, offer, turns = int(100_000 * scale), Offer(4000), int(1000 * scale + 1)
    redis = connect(rig.redis().url)
    store, models = Store(redis), [replace(MODEL, name=Name(name)) for name in ("empty", "deep")]
    for model in models:
        Registry(redis).publish(model, OFFER)
    for start in range(0, depth, 200):
        lengths = [offer.context_length + n % 30_000 for n in range(start, start + 200)]
        store.submit(models[1].queue, [NewJob(JobSpec([0], n), 60) for n in lengths], Admission())
    began = time.perf_counter()
    for model in models:
        Leases(redis, model.queue, offer, "worker").claim("", Room(1), 1)
    report(
        f"A new offer's first claim behind {depth:,} jobs", f"{time.perf_counter() - began:.2f} s"
    )
    times: list[list[float]] = [[], []]
    for turn in range(2 * turns):
        queue = models[turn % 2].queue
        [job_id] = store.submit(queue, [NewJob(JobSpec([0], 100), 60)], Admission()).ids
        worker, began = Leases(redis, queue, offer, "worker"), time.perf_counter()
        claims = worker.claim(f"lease-{turn}", Room(1), 1).claims
        times[turn % 2].append(1000 * (time.perf_counter() - began))
        if [each.job_id for each in claims] != [job_id]:
            raise RuntimeError("the claim did not give the one job that fits")
        store.cancel(job_id)
    none, many = map(statistics.median, times)
    figure = f"{none:.3f} ms, {many:.3f} ms: {many / none:.2f}x"
    report(f"A claim behind 0 and {depth:,} jobs that the worker cannot take", figure, "the same")
