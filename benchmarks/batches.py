"""Measure batches on a real model: python -m benchmarks.batches [NAME ...]"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from benchmarks.contenders import with_engine
from benchmarks.race import worker_at
from benchmarks.rig import Rig
from benchmarks.serving.stage import report
from benchmarks.workloads import WORDS, Workload
from tokenspool import Client
from tokenspool.client.calls import Call
from tokenspool.client.data import Batch
from tokenspool.tasks.config.settings import DEFAULT_MODEL
from tokenspool.workers.main import ENVIRONMENT

SAMPLING = {"temperature": 0.0}
# The engine alone runs this share of the prompts before the batch, and as many after it.
ENGINE_SHARE = 0.05
UNDISTURBED_SHARE = 0.45
CHATS = 21
# About what a line of the file takes beside its prompt.
LINE_BYTES = 140


def prompts(count: int, seed: int) -> list[str]:
    draw = random.Random(seed)
    return [f"{' '.join(draw.sample(WORDS, 4))}: write a sentence." for _ in range(count)]


class Bench:
    def __init__(self, rig: Rig, arguments: argparse.Namespace):
        self.rig, self.arguments = rig, arguments
        self.redis, self.api = rig.redis(), rig.api()
        self.client = Client(self.api.url, first_patience=120)

    def start_worker(self) -> None:
        self.worker = self.rig.worker("--model", self.arguments.model)
        self.worker.says("serves")
        self.client.wait(self.client.submit("Warm up", max_tokens=4).id)

    def body(self, prompt: str) -> dict[str, Any]:
        body = {"messages": [{"role": "user", "content": prompt}], **SAMPLING}
        return body | {"max_tokens": self.arguments.tokens, "ignore_eos": True}

    def start_batch(self, prompts: Iterable[str]) -> str:
        return self.client.submit_batch(map(self.body, prompts), endpoint="/v1/chat/completions").id

    def until(self, batch: str, holds: Callable[[Batch], object]) -> Batch:
        while not holds(shown := self.client.get_batch(batch)):
            if shown.has_ended:
                raise RuntimeError(f"The batch ended too soon: {shown}")
            time.sleep(0.25)
        return shown

    def until_done(self, batch: str, share: float) -> int:
        wanted = share * self.arguments.prompts
        shown = self.until(batch, lambda shown: shown.request_counts["completed"] >= wanted)
        return shown.request_counts["completed"]


def engine_rate(model: str, slots: int, tokens: int, count: int) -> float:
    """Prompts a second with every slot full, and no Redis, Celery or HTTP."""
    run, work = with_engine(model, "auto"), Workload(slots, count, 0, tokens)
    run(work, prompts(slots, 2), SAMPLING)
    start = time.perf_counter()
    run(work, prompts(count, 3), SAMPLING)
    return count / (time.perf_counter() - start)


def one_batch(bench: Bench) -> None:
    """It runs undisturbed for the rate, then beside chats, and then through the kills."""
    bench.start_worker()
    size, slots = bench.arguments, worker_at(bench.api.url)["concurrency"]
    count = slots * max(2, round(ENGINE_SHARE * size.prompts / slots))

    def alone() -> float:
        # In a process of its own, whose threads are gone while the batch runs.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(engine_rate, size.model, slots, size.tokens, count).result()

    before, start = alone(), time.perf_counter()
    batch = bench.start_batch(prompts(size.prompts, 1))
    done = bench.until_done(batch, UNDISTURBED_SHARE)
    ours = done / (time.perf_counter() - start)
    chat(bench, batch)
    kill(bench, batch)
    engine = statistics.mean([before, alone()])
    what = f"The first {done:,} of {size.prompts:,} prompts, {size.tokens} tokens each"
    figure = f"{ours:.1f} prompts/s, the bare engine {engine:.1f}: {ours / engine:.0%}"
    report(f"{what}, on {slots} slots", figure, "90%")


def chat(bench: Bench, batch: str) -> None:
    client, waits = bench.client, list[float]()
    for prompt in prompts(CHATS, 4):
        start = time.perf_counter()
        job = client.submit(messages=[{"role": "user", "content": prompt}], max_tokens=1)
        waits += [time.perf_counter() - start for each in client.stream(job.id) if each.id == 1]
        if client.get_batch(batch).request_counts["completed"] > 0.6 * bench.arguments.prompts:
            break
        time.sleep(random.uniform(0.1, 0.5))
    figure = f"median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s"
    report(f"First token of {len(waits)} chats during the batch", figure, "median under 1 s")


def kill(bench: Bench, batch: str) -> None:
    client, done = bench.client, bench.until_done(batch, 0.5)
    for process in (bench.worker, bench.api):
        process.kill()
    for process in (bench.worker, bench.api):
        process.start()
    shown = client.wait_batch(batch)
    seen = Counter(each.custom_id for each in client.batch_results(batch))
    once = sum(seen[str(number)] == 1 for number in range(bench.arguments.prompts))
    figure = f"{once:,} of {bench.arguments.prompts:,} once, in {seen.total():,} lines"
    figure += f", {shown.request_counts['failed']} failed"
    report(f"Worker and API killed after {done:,} lines", figure, "every line once")


def memory(bench: Bench) -> None:
    bench.client.send(Call("GET", "/v1/files"))
    api, size = bench.api.family()[1], bench.arguments.megabytes * 10**6
    lines, sizes = min(50_000, size // 4000), [api.memory_info().rss]

    def validate() -> Batch:
        batch = bench.start_batch(["x" * (size // lines - LINE_BYTES)] * lines)
        return bench.until(batch, lambda shown: shown.raw["in_progress_at"])

    with ThreadPoolExecutor(1) as pool:
        validated = pool.submit(validate)
        while not validated.done():
            sizes.append(api.memory_info().rss)
            time.sleep(0.005)
    total = validated.result().request_counts["total"]
    what = f"API memory added by uploading and validating {size / 1e6:.0f} MB in {total:,} lines"
    report(what, f"{(max(sizes) - sizes[0]) / 1e6:.1f} MB", "under 100 MB")


MEASURES = {"batch": one_batch, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MEASURES))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=int, default=5000, help="in the batch")
    parser.add_argument("--tokens", type=int, default=8, help="written for each prompt")
    parser.add_argument("--megabytes", type=int, default=200, help="of the file to validate")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MEASURES.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(MEASURES)}")
    os.environ.update(ENVIRONMENT | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | dict(os.environ))
    print("| Measure | Figure | Target |\n|---|---|---|")
    for name in arguments.names or MEASURES:
        with Rig() as rig:
            MEASURES[name](Bench(rig, arguments))


if __name__ == "__main__":
    main()
