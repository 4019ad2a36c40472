"""From each model's `--devices` to the settings of each worker."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenspool.commands.server.up.memory import Estimator, divide_memory, estimate_needs
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import MAX_SLOTS, WorkerSettings
from tokenspool.workers.hardware import check_gpus, count_cores, count_gpus, parse_device
from tokenspool.workers.outside.launching.gpus import check_device, gpu_sizes, may_have_gpu


class ModelPlan(NamedTuple):
    """A model, and where it is to run. `0:32,1:8` is two workers, with 32 and 8 slots."""

    settings: WorkerSettings
    devices: str
    has_own_fraction: bool = False  # of each device, which its workers there share
    is_default: bool = False


def plan_workers(
    plans: Sequence[ModelPlan],
    memory_fraction: float,
    gpus: Callable[[], int] = count_gpus,
    estimate: Estimator = estimate_needs,
) -> list[WorkerSettings]:
    """Return the settings of every worker. Those on one device share `memory_fraction` of it."""
    workers: list[WorkerSettings] = []
    fixed: dict[int, float] = {}
    gpus = functools.cache(gpus)
    for plan in plans:
        own = _workers_of(plan, gpus)
        if plan.has_own_fraction:
            fractions = divide_memory(own, {}, plan.settings.memory_fraction, estimate)
            fixed |= enumerate(fractions, len(workers))
        workers += own
    fractions = divide_memory(workers, fixed, memory_fraction, estimate)
    threads = max(1, count_cores() // max(1, sum(not each.engine_url for each in workers)))
    return [
        replace(each, memory_fraction=fraction, threads=each.threads or threads)
        for each, fraction in zip(workers, fractions, strict=True)
    ]


def _workers_of(plan: ModelPlan, gpus: Callable[[], int]) -> list[WorkerSettings]:
    settings = plan.settings
    if settings.engine_url:
        return [settings]  # Its engine has the device.
    place = place_engine if settings.starts_engine else functools.partial(_place_builtin, gpus)
    if settings.engine == "auto" and plan.devices == "auto" and may_have_gpu() and not gpus():
        return [replace(settings, device="auto")]  # An outside engine may use what torch cannot.
    entries = [_parse_entry(text.strip()) for text in plan.devices.split(",")]
    return [
        replace(settings, device=device, concurrency=slots or settings.concurrency)
        for name, slots in entries
        for device in place(name)
    ]


def place_engine(device: str) -> list[str]:
    """Return the devices that `device` stands for. With no NVIDIA GPU, `auto` is the engine's."""
    if device == "auto":
        return [str(number) for number in range(len(gpu_sizes()))] or ["auto"]
    check_device(device)
    return [device.lower()]


def _place_builtin(gpus: Callable[[], int], device: str) -> list[str]:
    if device == "auto":
        return [str(number) for number in range(gpus())] or ["cpu"]
    if numbers := parse_device(device):
        check_gpus(numbers, gpus())
    return [device]


def _parse_entry(text: str) -> tuple[str, int | None]:
    device, colon, slots = text.lower().replace("cuda:", "").partition(":")
    if colon and not (slots.isascii() and slots.isdigit() and 1 <= int(slots) <= MAX_SLOTS):
        raise StartError(f"--devices: in {text!r}, the slots must be from 1 to {MAX_SLOTS}")
    return device, int(slots) if colon else None
