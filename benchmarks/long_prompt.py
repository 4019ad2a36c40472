"""Time very long prompts, their memory, and short chats beside them.

    python -m benchmarks.long_prompt --save FOLDER
    python -m benchmarks.long_prompt --model FOLDER --peer llama-server=http://127.0.0.1:8201

The first command writes a random model of two narrow layers, whose work is nearly all attention.
A peer serves the same weights, with two slots that each hold the longest prompt.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.plan_accuracy import high_water_mark
from benchmarks.race import GREEDY, name_and_value, start_ours
from benchmarks.rig import Rig
from benchmarks.workloads import Workload
from tokenspool.tasks.config.settings import DEFAULT_MODEL

SHORT = Workload(clients=1, requests=1, own_words=32, output_tokens=8)
PAUSE_SECONDS = 0.5
HEADINGS = (
    "| Server | Words | First token, s | Our largest process's peak, MB"
    " | Beside short chats, s | A short chat's median, s | Its longest, s |"
    "\n|---|--:|--:|--:|--:|--:|--:|"
)


def save_random_model(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2**17}
    config = AutoConfig.from_pretrained(DEFAULT_MODEL, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


def seconds_of(server: Contender, work: Workload) -> float:
    prompts, began = work.prompts(str(time.time_ns())), time.perf_counter()
    server(work, prompts, GREEDY)
    return time.perf_counter() - began


def beside_short_chats(server: Contender, work: Workload) -> tuple[float, list[float]]:
    """Return the long prompt's seconds, and those of each short chat that was sent meanwhile."""
    shorts: list[float] = []
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(seconds_of, server, work)
        while not (wait([long], PAUSE_SECONDS).done and shorts):
            shorts.append(seconds_of(server, SHORT))
        return long.result(), shorts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="as for `up`")
    parser.add_argument("--words", type=int, nargs="+", default=(10_000, 100_000))
    parser.add_argument("--peer", type=name_and_value, action="append", default=[])
    arguments = parser.parse_args()
    if arguments.save:
        save_random_model(arguments.save)
        return
    with Rig() as rig:
        options = ["--model", arguments.model, "--name", "long", "--speculate", "off"]
        urls = {"tokenspool": start_ours(rig, "tokenspool", options), **dict(arguments.peer)}
        print(HEADINGS)
        for name, url in urls.items():
            server = contenders.over_http(url, "long", keep_alive=False)
            seconds_of(server, SHORT)
            for words in arguments.words:
                work = Workload(clients=1, requests=1, own_words=words, output_tokens=1)
                alone = seconds_of(server, work)
                peak = max(high_water_mark(each.pid) or 0 for each in rig.processes[0].family())
                memory = f"{peak / 1e6:.0f}" if name == "tokenspool" else ""
                beside, shorts = beside_short_chats(server, work)
                print(
                    f"| {name} | {words:,} | {alone:.2f} | {memory} | {beside:.2f}"
                    f" | {statistics.median(shorts):.2f} | {max(shorts):.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
