"""From a model's `--devices` to the settings of each of its workers."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tokenspool.commands.server.up.memory import devices_of
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import MAX_SLOTS, WorkerSettings
from tokenspool.workers.hardware import check_gpus, parse_device
from tokenspool.workers.outside.launching.gpus import check_device, gpu_sizes, may_have_gpu


class ModelPlan(NamedTuple):
    """A model, and where it is to run. `0:32,1:8` is two workers, with 32 and 8 slots."""

    settings: WorkerSettings
    devices: str
    fraction: float | None = None  # of each device, if it has its own. Its workers there share it.
    is_default: bool = False
    keep_alive: float = math.inf


def place_workers(plan: ModelPlan, gpus: Callable[[], int]) -> list[ModelPlan]:
    """Return a plan for each of its workers, whose settings have the device and the slots."""
    workers = _workers_of(plan, gpus)
    used = [device for each in workers for device in devices_of(each)]
    return [
        plan._replace(
            settings=each,
            fraction=plan.fraction
            and plan.fraction / max(map(used.count, devices_of(each)), default=1),
        )
        for each in workers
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
