"""Compare a running vLLM or llama-server with the same server behind a worker.

    python -m benchmarks.engines --engine vllm --engine-url http://127.0.0.1:8001

The two take turns, and each figure is the median of the rounds, the share too. An engine's threads
on a CPU wait for each other, so whatever else runs there slows it by up to twice its own share. The
table therefore shows the CPU time that we and other programs took, and one round proves little.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil

from benchmarks.contenders import Contender, Sampling, over_http
from benchmarks.race import GREEDY, WARM_UP, medians, race, run_rounds
from benchmarks.rig import Rig, wait_for
from benchmarks.workloads import WORKLOADS, Answer, Workload
from tokenspool.tasks.config.settings import DEFAULT_MODEL

FIRST_TOKEN = Workload(clients=1, requests=5, own_words=4, output_tokens=2)


class Meter:
    """Notes what share of the machine's CPU time went to us and to other programs, in each turn."""

    def __init__(self, rig: Rig, engine_url: str):
        self.ours: list[float] = []
        self.others: list[float] = []
        self._own = [each for process in rig.processes for each in process.family()]
        port = urlsplit(engine_url).port
        listening = (c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN)
        pids = {c.pid for c in listening if c.pid and c.laddr and c.laddr.port == port}
        engine = [psutil.Process(pid) for pid in pids]
        self._measured = [psutil.Process(), *engine, *(c for e in engine for c in e.children(True))]

    def around(self, contender: Contender) -> Contender:
        def run(work: Workload, prompts: list[str], sampling: Sampling) -> list[Answer]:
            before, answers = self._read(), contender(work, prompts, sampling)
            whole, ours, others = (b - a for a, b in zip(before, self._read(), strict=True))
            self.ours.append(ours / whole)
            self.others.append(max(0, others / whole))
            return answers

        return run

    def _read(self) -> tuple[float, float, float]:
        times, ours = psutil.cpu_times(), sum(sum(each.cpu_times()[:2]) for each in self._own)
        busy = sum(times) - times.idle - getattr(times, "iowait", 0)
        return sum(times), ours, busy - ours - sum(sum(e.cpu_times()[:2]) for e in self._measured)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--engine", required=True, choices=("vllm", "llama-server"))
    parser.add_argument("--engine-url", required=True, metavar="URL")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="as for a worker")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--requests", type=int, default=WORKLOADS["crowd"].requests)
    arguments = parser.parse_args()
    direct = arguments.engine_url.rstrip("/")
    with urlopen(f"{direct}/v1/models") as answer:
        model_id = json.load(answer)["data"][0]["id"]

    with Rig() as rig:
        rig.redis()
        api = rig.api()
        engine = ("--engine", arguments.engine, "--engine-url", direct)
        worker = rig.worker(*engine, "--model", arguments.model, "--name", "m")
        wait_for(lambda: worker.id)
        field = {
            # llama-server may close a connection after a stream, without saying so.
            "alone": (over_http(direct, model_id, keep_alive=False), GREEDY),
            # race() draws prompts by these fields, so neither finds the other's in the cache.
            "ours": (over_http(api.url, "m"), GREEDY | {"top_p": 1}),
        }
        race(field, WARM_UP, 1)
        first = race(field, FIRST_TOKEN, arguments.rounds)
        work = replace(WORKLOADS["crowd"], requests=arguments.requests)
        if arguments.engine == "llama-server":
            # Its ignore_eos bans EOS, as our min_tokens does. Ours asks it again after each EOS.
            field["ours"][1].update(ignore_eos=False, min_tokens=work.output_tokens)
        meter = Meter(rig, direct)
        field = {name: (meter.around(each), sampling) for name, (each, sampling) in field.items()}
        crowd = run_rounds(field, work, arguments.rounds, str(time.time_ns()))

    print("| Measure | Alone | Through us | Difference | Target |\n|---|--:|--:|--:|--:|")
    alone, ours = (medians(crowd[name]).tokens_per_s for name in field)
    shares = [b.tokens_per_s / a.tokens_per_s for a, b in zip(*crowd.values(), strict=True)]
    share = f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
    print(f"| crowd, tokens/s | {alone:.1f} | {ours:.1f} | {share} | 95% |")
    alone, ours = (statistics.median(meter.ours[turn::2]) for turn in range(2))
    print(f"| Our processes' CPU time | {alone:.1%} | {ours:.1%} | {ours - alone:+.1%} | |")
    alone, ours = (max(meter.others[turn::2]) for turn in range(2))
    print(f"| Other programs', at most | {alone:.1%} | {ours:.1%} | | |")
    alone, ours = (first[name].first_token_ms for name in field)
    print(f"| First token, ms | {alone:.1f} | {ours:.1f} | {ours - alone:+.1f} | +20 |")


if __name__ == "__main__":
    main()
