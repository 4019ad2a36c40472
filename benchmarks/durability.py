"""What syncing every write costs: python -m benchmarks.durability"""

import argparse
import asyncio
import secrets
from collections import defaultdict
from statistics import median
from typing import Any

from benchmarks.disk import Disk
from benchmarks.rig import Rig, free_port
from benchmarks.serving.callers import keep_calling
from benchmarks.serving.stage import FREE_WORKER
from tokenspool.tasks.config.settings import DEFAULT_MODEL

# Redis's appendfsync, and the seconds that are added to each sync.
SETUPS = (("everysec", 0), ("always", 0), ("always", 0.005))
STREAM = {"model": "real", "max_tokens": 128, "ignore_eos": True, "stream": True, "temperature": 0}
SHORT = {"model": "free", "max_tokens": 1}
WORK: dict[str, tuple[dict[str, Any], int]] = {
    "One stream, tokens/s": (STREAM, 1),
    "16 streams, tokens/s": (STREAM, 16),
    "One-token jobs a second, one client": (SHORT, 1),
    "One-token jobs a second, 256 clients": (SHORT, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for the streams")
    parser.add_argument("--rounds", type=int, default=7)
    arguments, port = parser.parse_args(), free_port()
    rates: dict[str, list[list[float]]] = defaultdict(list)
    with Rig() as rig:
        disk = Disk(rig.folder)
        redis, api = rig.redis(env=disk.environment), rig.api(port=port)
        real = rig.worker("--model", arguments.model, "--name", "real", "--speculate", "off")
        free = rig.worker("--concurrency", "256", program=FREE_WORKER)
        print("Workers:", real.id, free.id, "behind", api.url)

        def measure(setup: tuple[str, float], fields: dict[str, Any], clients: int) -> float:
            redis.client.config_set("appendfsync", setup[0])
            disk.slow_down(setup[1])
            calls = keep_calling(
                port, lambda: fields | {"prompt": secrets.token_hex(8)}, clients, 3
            )
            return asyncio.run(calls) * int(fields["max_tokens"])

        for name, work in WORK.items():
            measure(SETUPS[0], *work)
            rates[name] = [[measure(s, *work) for s in SETUPS] for _ in range(arguments.rounds)]
    print("| Work | A sync each second | Each write | Each write, 5 ms slower |\n|---|--:|--:|--:|")
    for name, rounds in rates.items():
        cells = [f"{median(each[0] for each in rounds):,.0f}"]
        cells += [f"{median(each[n] / each[0] for each in rounds):.0%}" for n in (1, 2)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
