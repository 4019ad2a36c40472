"""Race `tokenspool up` against other servers, itself, generate() and its own bare engine.

    python -m benchmarks.race --generate --work solo,crowd
    python -m benchmarks.race --peer llama-server=http://127.0.0.1:8001 --engine --only engine=crowd
    python -m benchmarks.race --work chat,edit --ours drafts= --ours none="--speculate off"
    python -m benchmarks.race --work sheet --release

Contenders take turns on the same prompts, so a drift in the machine's speed falls on all alike.
Each figure, and each ratio to the first of ours, is the median of the rounds.

solo, crowd, long, prefix and sheet make a model loop, so our servers run them without drafts; a
peer should too. chat, edit, summary and chats (16 at once) are natural, and end by themselves.
"""

import argparse
import json
import shlex
import statistics
import time
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import psutil

from benchmarks import contenders
from benchmarks.chart import draw_chart
from benchmarks.contenders import Contender, Sampling
from benchmarks.releases import LAST_RELEASE, extract
from benchmarks.rig import ROOT, TOKENSPOOL, Rig
from benchmarks.workloads import WORKLOADS, Figures, Workload, summarise
from tokenspool.tasks.config.settings import DEFAULT_MODEL

GREEDY: Sampling = {"temperature": 0}
SAMPLED: Sampling = {"temperature": 0.8, "top_p": 0.9}
WARM_UP = Workload(clients=2, requests=2, own_words=8, output_tokens=8)
HEADINGS = (
    "| Workload | Contender | tokens/s | Ours is | A stream after its first token | Ours is"
    " | First token, ms | p99 gap, ms |\n|---|---|--:|--:|--:|--:|--:|--:|"
)

Field = dict[str, tuple[Contender, Sampling]]
Rounds = dict[str, list[Figures]]


def start_ours(rig: Rig, name: str, options: list[str], code: Path = ROOT) -> str:
    where = ("--port", "0", "--data-dir", str(rig.folder / str(len(rig.processes))))
    server = rig.run(*TOKENSPOOL, "up", *where, *options, env={"PYTHONPATH": str(code)}, cwd=code)
    url = server.says(r"is ready at (\S+)\. ", 1800)[1]
    worker = worker_at(url)
    resident, weights = psutil.Process(worker["pid"]).memory_info().rss, worker["weights_bytes"]
    print(
        f"{name}: {worker['kernels']} kernels, {worker['threads']} threads, --speculate"
        f" {worker['speculate']}. Loaded, the worker holds {resident / 1e6:.0f} MB:"
        f" {weights / 1e6:.0f} MB of weights and {(resident - weights) / 1e6:.0f} MB more."
    )
    return url


def worker_at(url: str) -> dict[str, Any]:
    with urlopen(f"{url}/v1/workers") as answer:
        return dict(json.load(answer)["data"][0])


def run_rounds(field: Field, work: Workload, rounds: int, seed: str) -> Rounds:
    # Our sampled run would find the greedy one's prompts in its cache, so each way has its own.
    ways = list(dict.fromkeys(str(sampling) for _, sampling in field.values()))
    prompts = [work.prompts(seed, turn) for turn in range(rounds * len(ways))]
    results: Rounds = {name: [] for name in field}
    for first in range(0, len(prompts), len(ways)):
        for name, (contender, sampling) in field.items():
            start = time.perf_counter()
            answers = contender(work, prompts[first + ways.index(str(sampling))], sampling)
            results[name].append(summarise(answers, time.perf_counter() - start))
    return results


def medians(rounds: list[Figures]) -> Figures:
    return Figures(*map(statistics.median, zip(*rounds, strict=True)))


def race(field: Field, work: Workload, rounds: int) -> dict[str, Figures]:
    results = run_rounds(field, work, rounds, str(time.time_ns()))
    return {name: medians(each) for name, each in results.items()}


def gather_field(arguments: argparse.Namespace, urls: dict[str, str], speculate: str) -> Field:
    model = arguments.model
    field = {name: (contenders.over_http(url, model), GREEDY) for name, url in urls.items()}
    if arguments.sampled:
        field["sampled"] = (next(iter(field.values()))[0], SAMPLED)
    if arguments.engine:
        field["engine"] = (contenders.with_engine(model, arguments.kernels, speculate), GREEDY)
    if arguments.generate:
        field["generate()"] = (contenders.with_generate(model), GREEDY)
    for name, address in arguments.peer:
        # llama-server may close a connection after a stream, without saying so.
        field[name] = (contenders.over_http(address, model, keep_alive=False), GREEDY)
    return field


def print_rows(title: str, results: Rounds) -> None:
    ours = next(iter(results.values()))
    for name, rounds in results.items():
        pairs = list(zip(ours, rounds, strict=True))
        lead = statistics.median(a.tokens_per_s / b.tokens_per_s for a, b in pairs)
        later = statistics.median(a.stream_tokens_per_s / b.stream_tokens_per_s for a, b in pairs)
        rate, first, gap, stream = medians(rounds)
        print(
            f"| {title} | {name} | {rate:.1f} | {lead:.2f}x | {stream:.1f} | {later:.2f}x"
            f" | {first:.0f} | {gap:.0f} |",
            flush=True,
        )


def run_workloads(
    arguments: argparse.Namespace, titles: list[str], is_natural: bool
) -> dict[str, dict[str, float]]:
    """Start our servers for one kind of workload, and return each contender's rates."""
    model, rates = arguments.model, {}
    only = {name: listed.split(",") for name, listed in arguments.only}
    common = ["--model", model, "--name", model, "--kernels", arguments.kernels]
    last = [] if is_natural else ["--speculate", "off"]
    with Rig() as rig:
        urls = {
            name: start_ours(rig, name, [*common, *shlex.split(own), *last])
            for name, own in arguments.ours or [("tokenspool", "")]
        }
        if arguments.release:
            code = extract(LAST_RELEASE, rig.folder)
            urls["last release"] = start_ours(rig, "last release", [*common, *last], code)
        field = gather_field(arguments, urls, "lookup" if is_natural else "off")
        race(field, WARM_UP, 1)
        print(f"\n{HEADINGS}")
        for title in titles:
            work = WORKLOADS[title]
            work = replace(work, requests=work.clients * arguments.requests or work.requests)
            running = {name: field[name] for name in field if title in only.get(name, titles)}
            results = run_rounds(running, work, arguments.rounds, f"{arguments.seed} {title}")
            rates[title] = {name: medians(each).tokens_per_s for name, each in results.items()}
            print_rows(title, results)
        print()
        for name, worker in zip(urls, map(worker_at, urls.values()), strict=True):
            if drafted := worker.get("draft_tokens"):
                print(f"{name}: {worker['draft_tokens_accepted']} of {drafted} drafts accepted")
    return rates


def print_limits(model: str, rates: dict[str, dict[str, float]]) -> None:
    from benchmarks.limit import limit, measure_machine

    machine = measure_machine()
    print(f"Measured: {machine}")
    for title, field in rates.items():
        if not WORKLOADS[title].corpus:
            ours, most = next(iter(field.values())), limit(machine, model, WORKLOADS[title])
            print(f"{title}: at most {most:.0f} tokens/s, of which ours is {ours / most:.0%}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    pairs: dict[str, Any] = {"action": "append", "default": [], "type": name_and_value}
    parser.add_argument("--model", default=DEFAULT_MODEL, help="as for `up`")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--work", default="solo,crowd,long,prefix", help=",".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=0, help="of each client in a round")
    parser.add_argument("--seed", default=str(time.time_ns()), help="of the prompts")
    parser.add_argument("--ours", **pairs, metavar="NAME=OPTIONS", help="an `up` with these too")
    parser.add_argument("--peer", **pairs, metavar="NAME=URL")
    parser.add_argument("--only", **pairs, metavar="NAME=WORK,WORK")
    parser.add_argument("--release", action="store_true", help="the last release's `up`")
    parser.add_argument("--generate", action="store_true", help="transformers' generate()")
    parser.add_argument("--engine", action="store_true", help="our engine with no server")
    parser.add_argument("--sampled", action="store_true", help=f"ours also with {SAMPLED}")
    parser.add_argument("--limit", action="store_true", help="our share of the machine's limit")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()
    if unknown := set(arguments.work.split(",")) - WORKLOADS.keys():
        parser.error(f"--work {min(unknown)} is none of {', '.join(WORKLOADS)}")
    return arguments


def name_and_value(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} has no =")
    return name, value


def main() -> None:
    arguments = parse_arguments()
    rates: dict[str, dict[str, float]] = {}
    kinds = groupby(arguments.work.split(","), lambda title: bool(WORKLOADS[title].corpus))
    for is_natural, titles in kinds:
        rates |= run_workloads(arguments, list(titles), is_natural)
    if arguments.limit:
        print_limits(arguments.model, rates)
    if arguments.chart:
        arguments.chart.write_text(draw_chart(rates))


if __name__ == "__main__":
    main()
