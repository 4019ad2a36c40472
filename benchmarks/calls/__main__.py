"""Time what users call, with a model that costs nothing: python -m benchmarks.calls [GROUP ...]

A time is the median of a case's runs after the first. "Growth" is how much faster than the size
the time has grown, so above 1 is a fault. With --peer, both sides run a real model.
"""

import argparse
import compileall
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

from tokenizers import Tokenizer

from benchmarks.calls import cases
from benchmarks.calls.cases import Case, Run, Server
from benchmarks.calls.free import serve_bare
from benchmarks.loading import start_up
from benchmarks.releases import LAST_RELEASE, extract
from benchmarks.rig import ROOT, Rig, wait_for
from benchmarks.serving.stage import Stage
from tokenspool.tasks.config.settings import DEFAULT_MODEL
from tokenspool.workers.checkpoints.files import find_model

GROUPS = ("lists", "dialects", "grammars", "inputs", "page", "commands", "batches", "starts")
SECONDS_PER_CASE = 0.25


def seconds_of(run: Run, patience: float) -> float:
    """Time a run, unless it returns a time of its own. One of over a second is not repeated."""
    times: list[float] = []
    while sum(times[1:]) <= patience and (len(times) != 1 or times[0] < 4 * patience):
        began = time.perf_counter()
        times.append(own if isinstance(own := run(), float) else time.perf_counter() - began)
    return median(times[1:] or times)


def show(chosen: Iterable[Case], is_quick: bool) -> None:
    for case in chosen:
        before = None
        for size in case.sizes[: 1 if is_quick else None]:
            patience = 0 if is_quick else SECONDS_PER_CASE
            ours, floor = (seconds_of(each, patience) for each in case.prepare(size))
            growth, before = f"{ours / size / before:.2f}" if before else "", ours / size
            times = f"{1000 * ours:,.1f} | {case.floor} {1000 * floor:,.2f} | {ours / floor:.1f}"
            print(f"| {case.name} | {size:,} | {times} | {growth} |", flush=True)


def starts(rig: Rig, model: str) -> Iterator[Case]:
    def start(code: Path) -> float:
        up, _, seconds = start_up(rig, f"data-{code.name}", "--model", model, cwd=code)
        up.terminate()
        return seconds

    def prepare(size: int) -> cases.Pair:
        now, then = partial(start, ROOT), partial(start, extract(LAST_RELEASE, rig.folder))
        now(), then()  # A first start also makes the store, and fills caches.
        return now, then

    yield Case("a restart of up", "last release", prepare)


def on_free_model(rig: Rig, model: str) -> dict[str, Callable[[], Iterable[Case]]]:
    file, bare = str(find_model(model) / "tokenizer.json"), Server(serve_bare(rig))
    stage = Stage(rig, "--database-url", f"sqlite:///{rig.folder}/archive.db")
    stage.redis.client.config_set("appendfsync", "always")  # as in `up`
    for task in ("generate", "embed", "rerank"):
        program = sys.executable, "-m", "benchmarks.calls.free"
        rig.worker("--model", file, "--task", task, program=program)
    wait_for(lambda: len(stage.call("GET", "/v1/workers")["data"]) == 3)
    ours, tokenizer = Server(stage.api.url), Tokenizer.from_file(file)
    return {
        "dialects": partial(cases.dialects, ours, bare, tokenizer),
        "grammars": partial(cases.grammars, ours),
        "inputs": partial(cases.inputs, ours, tokenizer),
        "lists": partial(cases.lists, ours, bare),
        "page": partial(cases.page, ours, bare),
        "commands": partial(cases.commands, ours, rig.redis_url, model),
        "batches": partial(cases.batches, ours, rig.folder),
        "starts": partial(starts, rig, model),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer, and to start")
    parser.add_argument("--peer", metavar="URL", help="race a server that has --model as `m`")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the cases' names")
    parser.add_argument("--quick", action="store_true", help="run each smallest size once")
    given = parser.parse_args(arguments)
    if unknown := set(given.groups) - set(GROUPS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(GROUPS)}")
    for folder in () if given.quick else ("tasks", "tokenspool", "web", "workers"):
        compileall.compile_dir(ROOT / folder, quiet=1)  # as an install does
    print("| Case | Size | Ours, ms | Floor, ms | Ratio | Growth |\n|---|--:|--:|--:|--:|--:|")
    with Rig() as rig:
        if given.peer:
            options = "--model", given.model, "--name", "m", "--speculate", "off"
            ours = Server(start_up(rig, "data", *options)[1])
            peer = Server(given.peer)
            found = chain(cases.dialects(ours, peer), cases.grammars(ours, peer))
        else:
            groups = on_free_model(rig, given.model)
            found = chain.from_iterable(groups[name]() for name in given.groups or GROUPS)
        show((case for case in found if re.search(given.only, case.name)), given.quick)


if __name__ == "__main__":
    main()
