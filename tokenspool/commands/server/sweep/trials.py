"""Trying each arrangement in turn, and keeping what was found after each."""

import argparse
import asyncio
import sys
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tokenspool.cli import Parser
from tokenspool.commands.server.sweep.command import CPU_GRID, GPU_GRID, parse_grid
from tokenspool.commands.server.sweep.deployment import TrialError, deploy
from tokenspool.commands.server.sweep.load import measure
from tokenspool.commands.server.sweep.prompts import job_bodies
from tokenspool.commands.server.sweep.report import Report, cells
from tokenspool.commands.server.sweep.results import Arrangement, Budget, Trial
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.errors import StartError, first_line
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.files import fetch_weights, find_model
from tokenspool.workers.hardware import count_gpus, parse_device

WORKER_OPTIONS = ("model", "revision", "dtype", "quantize", "context", "memory_fraction")
# Jobs that run on past their end repeat themselves, so drafts would flatter every arrangement.
NO_DRAFTS = ("--speculate", "off")


def run_sweep(arguments: argparse.Namespace) -> int:
    device = arguments.device if arguments.device != "auto" else "0" if count_gpus() else "cpu"
    default_grid = GPU_GRID if parse_device(device) else CPU_GRID
    grid: list[Arrangement] = arguments.grid or parse_grid(default_grid)
    clients = [arguments.clients or each.workers * each.slots for each in grid]
    bodies = list(islice(job_bodies(arguments), max(clients) * arguments.rounds))
    # Here, where the download's progress shows and a wrong name stops everything at once.
    fetch_weights(arguments.model, find_model(arguments.model, arguments.revision))

    given = {name.replace("_", "-"): getattr(arguments, name) for name in WORKER_OPTIONS}
    options = [part for name, value in given.items() if value for part in (f"--{name}", value)]
    budget = Budget(arguments.first_token_ms, arguments.gap_ms)
    report = Report(arguments.model, device, options, _describe_load(arguments), budget, [])
    files = _save(report, arguments.out)
    with tqdm(total=sum(clients) * arguments.rounds, unit="job", disable=None, leave=False) as bar:
        for arrangement, count in zip(grid, clients, strict=True):
            work, before = bodies[: count * arguments.rounds], bar.n
            report.trials.append(trial := _run_trial(report, arrangement, work, count, bar))
            bar.update(before + len(work) - bar.n)
            outcome = cells(trial)[1] + (" tokens/s" if trial.measured else "")
            bar.write(f"{len(report.trials)} of {len(grid)}, {arrangement}: {outcome}", sys.stderr)
            _save(report, arguments.out)
    print(f"Wrote {' and '.join(map(str, files))}\n", file=sys.stderr)
    print(report.as_json() if arguments.json else report.as_text())
    return 0 if any(trial.measured for trial in report.trials) else 1


def _run_trial(
    report: Report, arrangement: Arrangement, bodies: list[dict[str, Any]], clients: int, bar: Any
) -> Trial:
    bar.set_description(f"{arrangement} starting")
    try:
        settings = _worker_settings(report.options)
        plan = ModelPlan(settings, arrangement.devices(report.device))
        with deploy(plan) as started:
            bar.set_description(f"{arrangement} running")
            return Trial(arrangement, asyncio.run(measure(started, bodies, clients, bar.update)))
    except (StartError, TrialError, OSError, EOFError) as error:
        return Trial(arrangement, error=first_line(error))


def _worker_settings(options: list[str]) -> WorkerSettings:
    """Parse the options that sweep passes on, as a worker does."""
    parser = Parser(prog="tokenspool worker")
    add_options(parser, WorkerSettings)
    return from_arguments(
        WorkerSettings, parser.parse_args([*options, *NO_DRAFTS, "--engine=builtin"])
    )


def _describe_load(arguments: argparse.Namespace) -> str:
    who = f"{arguments.clients} clients" if arguments.clients else "One client a slot"
    made = f"made prompts of {arguments.prompt_words} words"
    prompts = f"prompts from {Path(arguments.prompts).name}" if arguments.prompts else made
    output = f"{arguments.max_tokens} tokens of output"
    return f"{who}, {arguments.rounds} jobs each, with {prompts} and {output}."


def _save(report: Report, name: str) -> list[Path]:
    stem = name.removesuffix(".json").removesuffix(".html")
    contents = {Path(f"{stem}.json"): report.as_json(), Path(f"{stem}.html"): report.as_html()}
    try:
        for file, content in contents.items():
            file.write_text(content, encoding="utf-8")
    except OSError as error:
        raise StartError(f"cannot write {error.filename}: {error.strerror}") from error
    return list(contents)
