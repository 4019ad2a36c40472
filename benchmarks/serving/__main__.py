"""Measure the serving layer: python -m benchmarks.serving [NAME ...]"""

import argparse
import asyncio
from collections.abc import Callable
from typing import Any

from benchmarks.rig import Rig
from benchmarks.serving import (
    affinity,
    affinity_costs,
    attached,
    conversion,
    fair_share,
    fleet,
    load,
    node,
    recovery,
    short_jobs,
    stalls,
    streams,
)


def _step_python(rig: Rig, scale: float) -> None:
    from benchmarks.serving.step_python import step_python  # It alone needs torch.

    step_python(rig.folder, scale)


MEASURES: dict[str, Callable[[Rig, float], Any]] = {
    "many-streams": streams.many_streams,
    "token-costs": node.token_costs,
    "short-jobs": short_jobs.short_jobs,
    "token-memory": node.token_memory,
    "replay": streams.replay,
    "attached-rate": attached.attached_rate,
    "takeover": recovery.takeover,
    "full-takeover": recovery.full_takeover,
    "lost-message": recovery.lost_message,
    "outage": recovery.outage,
    "preemption": recovery.preemption,
    "fair-share": fair_share.fair_share,
    "affinity": affinity.affinity,
    "affinity-costs": affinity_costs.affinity_costs,
    "deep-queue": load.deep_queue,
    "unmet-queue": load.unmet_queue,
    "conversion": conversion.conversion,
    "fleet": fleet.fleet,
    "stalls": stalls.stalls,
    "step-python": _step_python,
    "soak": load.soak,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MEASURES))
    parser.add_argument("--scale", type=float, default=1, help="of each measurement's size")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MEASURES.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(MEASURES)}")
    print("| Measure | Figure | Target |\n|---|---|---|")
    for name in arguments.names or MEASURES:
        with Rig() as rig:
            if waiting := MEASURES[name](rig, arguments.scale):
                asyncio.run(waiting)


if __name__ == "__main__":
    main()
