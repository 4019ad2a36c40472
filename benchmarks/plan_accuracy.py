"""`tokenspool plan` against a real CPU worker that runs the plan's command and fills its pool."""

import argparse
import json
import random
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.rig import TOKENSPOOL, Rig, clean_environment
from tokenspool import Client
from tokenspool.tasks.config.settings import DEFAULT_MODEL
from tokenspool.workers.engine.memory.budget import in_units


class Memory(NamedTuple):
    planned: int
    peak: int  # since the process began, so with its loading
    resident: int  # with the pool full


def measure(rig: Rig, model: str, context: int) -> Memory:
    rig.redis()
    api = rig.api()
    best = _recommended(model, context)
    worker = rig.worker(*shlex.split(best["command"].replace("--devices", "--device"))[2:])
    worker.says("serves")
    fill_pool(api.url, best["concurrency"], context)
    resident = psutil.Process(worker.popen.pid).memory_info().rss
    return Memory(best["total_bytes"], high_water_mark(worker.popen.pid) or resident, resident)


def fill_pool(url: str, jobs: int, context: int) -> None:
    """Run jobs that each take their whole context."""
    with Client(url) as api:
        rng = random.Random(0)
        prompts = [rng.choices(range(3, 300), k=context - 2) for _ in range(jobs)]
        for job in [api.submit(prompt, max_tokens=2, temperature=1) for prompt in prompts]:
            api.wait(job.id)


def _recommended(model: str, context: int) -> Any:
    command = [*TOKENSPOOL, "plan", model, "--for", "cpu", "--context", str(context), "--json"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, env=clean_environment()).stdout
    if not (answer := json.loads(printed))["recommended"]:
        raise SystemExit(answer["advice"])
    return answer["recommended"]


def high_water_mark(pid: int) -> int | None:
    """Read a process's peak resident bytes, which only Linux keeps."""
    status = Path(f"/proc/{pid}/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan_accuracy", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=1024)
    args = parser.parse_args()
    with Rig() as rig:
        memory = measure(rig, args.model, args.context)
    print(f"planned {in_units(memory.planned)}")
    for name, size in (("peak", memory.peak), ("resident", memory.resident)):
        print(f"{name} {in_units(size)}: the plan is off by {memory.planned / size - 1:+.1%}")


if __name__ == "__main__":
    main()
