"""What a job of one token costs each process, against the last release in the same run."""

import asyncio
import time
from collections.abc import Callable
from statistics import median

from benchmarks.releases import LAST_RELEASE, extract
from benchmarks.rig import ROOT, Rig
from benchmarks.serving.callers import keep_calling
from benchmarks.serving.node import Node
from benchmarks.serving.stage import report

CLIENTS = 256
ROUNDS = 3
ROWS = 20_000
PROMPT = "word " * 32
PARTS = ("The API", "Redis", "A worker")
# As `up` runs it, in each release.
SYNCS = ("everysec", "always")


def short_jobs(rig: Rig, scale: float) -> None:
    versions = extract(LAST_RELEASE, rig.folder), ROOT

    def calls(node: Node) -> float:
        began, body = time.perf_counter(), {"prompt": PROMPT, "max_tokens": 1}
        rate = asyncio.run(keep_calling(node.port, lambda: body, CLIENTS, 1 + 4 * scale))
        return rate * (time.perf_counter() - began)

    def measure(work: Callable[[Node], float]) -> list[list[float]]:
        """Return for each version the jobs a CPU second of each part."""
        rates: list[list[list[float]]] = [[], []]
        for turn in range(2 * ROUNDS):
            with Rig() as own:
                code = versions[turn % 2]
                node = Node(own, code, CLIENTS)
                node.redis.client.config_set("appendfsync", SYNCS[turn % 2])
                before = node.cpu_seconds()
                jobs = work(node)
                after = node.cpu_seconds()
            rates[turn % 2].append([jobs / (b - a) for a, b in zip(before, after, strict=True)])
        return [list(map(median, zip(*rounds, strict=True))) for rounds in rates]

    def compare(what: str, old: float, new: float, target: str = "") -> None:
        report(f"{what}, last release and now", f"{old:,.0f}, {new:,.0f}: {new / old:.1f}x", target)

    old, new = measure(calls)
    for place, (part, target) in enumerate(zip(PARTS, ("2.5x", "3x", "3x"), strict=True)):
        compare(f"{part}, jobs a CPU second", old[place], new[place], target)
    old, new = measure(lambda node: _run_batch(node, int(ROWS * scale)))
    for place, part in enumerate(PARTS):
        compare(f"{part}, a batch's rows a CPU second", old[place], new[place])
    compare("A batch's rows a CPU second, by the slowest", min(old), min(new), "5x")


def _run_batch(node: Node, rows: int) -> float:
    """Run chats, as `tokenspool batch` and the page do."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1}
    batch = node.client.submit_batch([body] * rows)
    while not (batch := node.client.get_batch(batch.id)).has_ended:
        time.sleep(0.1)
    if batch.request_counts["completed"] != rows:
        raise RuntimeError(f"not every row completed: {batch}")
    return rows
