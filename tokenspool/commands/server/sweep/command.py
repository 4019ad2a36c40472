"""`tokenspool sweep`: its options."""

import argparse
import re

from tokenspool.commands.server.sweep.results import Arrangement
from tokenspool.options import number, whole
from tokenspool.tasks.config.settings import DEFAULT_MODEL, MAX_SLOTS

MAX_WORKERS = 64
CPU_GRID = "4x2,2x4,1x8,1x16"
GPU_GRID = "4x2,2x4,1x8,1x32,2x64,1x128,1x256"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "examples:\n  tokenspool sweep\n"
        "  tokenspool sweep --model Qwen/Qwen3-8B --grid 2x32,1x64 --prompts tickets.csv"
    )
    add = parser.add_argument_group("the deployments").add_argument
    add("--model", default=DEFAULT_MODEL, help="as for a worker (default: %(default)s)")
    add("--device", default="auto", help="cpu or a GPU's number (default: the first GPU, or cpu)")
    grids = f"(default: {CPU_GRID} on a CPU, {GPU_GRID} on a GPU)"
    add("--grid", type=parse_grid, help=f"workers x slots of each, with commas {grids}")
    for name in ("revision", "dtype", "quantize", "context", "memory-fraction"):
        add(f"--{name}", help="as for a worker")

    add = parser.add_argument_group("the load").add_argument
    add("--prompts", metavar="FILE", help="as `batch` reads it (default: made ones)")
    add("--column", metavar="NAME", help="the prompt's column in that file (default: prompt)")
    for name, default, description in (
        ("prompt-words", 64, "the length of a made prompt (default: %(default)s)"),
        ("max-tokens", 128, "the length of each output (default: %(default)s)"),
        ("clients", None, "jobs in flight (default: one for each slot)"),
        ("rounds", 3, "jobs that each client sends (default: %(default)s)"),
    ):
        add(f"--{name}", type=whole(1, 10**6), default=default, metavar="N", help=description)

    add = parser.add_argument_group("the result").add_argument
    for name, default, what in (
        ("first-token", 5000, "to the first token"),
        ("gap", 200, "between tokens"),
    ):
        description = f"the budget for the p95 time {what} (default: %(default)s)"
        add(f"--{name}-ms", type=number(0, 10**8), default=default, metavar="MS", help=description)
    add(
        "--out",
        default="sweep",
        metavar="NAME",
        help="writes NAME.json and NAME.html (default: sweep)",
    )
    add("--json", action="store_true", help="print the JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that --help does not wait for it.
    from tokenspool.commands.server.sweep.trials import run_sweep

    return run_sweep(arguments)


def parse_grid(text: str) -> list[Arrangement]:
    """Parse `4x2,1x8` into arrangements, without repeats."""
    grid = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,4})\s*[xX*\u00d7]\s*(\d{1,4})\s*", part)
        if not (found and 1 <= int(found[1]) <= MAX_WORKERS and 1 <= int(found[2]) <= MAX_SLOTS):
            message = f"{part!r} is not WORKERSxSLOTS, from 1x1 to {MAX_WORKERS}x{MAX_SLOTS}"
            raise argparse.ArgumentTypeError(message)
        grid.append(Arrangement(int(found[1]), int(found[2])))
    return list(dict.fromkeys(grid))
