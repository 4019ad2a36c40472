"""Dividing each device's memory among the workers that may be on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.engine.memory.host import memory_limit
from tokenspool.workers.outside.launching.gpus import memory_of, numbers_of

CPU = -1


class Need(NamedTuple):
    """The least that a worker can start with on each of its devices, and their sizes."""

    bytes_per_device: int
    totals: dict[int, int]
    has_pool: bool = True  # of KV, which can use any memory that is spare


class Claim(NamedTuple):
    settings: WorkerSettings
    need: Need | None = None  # if it is known
    fraction: float | None = None  # that its operator has given it

    def least(self, device: int, unknown: float) -> float:
        if self.fraction:
            return self.fraction
        return self.need.bytes_per_device / self.need.totals[device] if self.need else unknown

    @property
    def grows(self) -> bool:
        return not self.fraction and (not self.need or self.need.has_pool)


def devices_of(worker: WorkerSettings) -> list[int]:
    """Return the devices whose memory it needs. An attached worker needs none."""
    return [] if worker.engine_url else numbers_of(worker.device) or [CPU]


def must_measure(workers: Sequence[WorkerSettings]) -> bool:
    """Tell whether workers of different sizes share a device."""
    loads = {(device, _load_of(each)) for each in workers for device in devices_of(each)}
    return len(loads) > len({device for device, _ in loads})


def divide_memory(claims: Sequence[Claim], whole: float) -> list[float]:
    """Return each worker's fraction. It does not depend on which are loaded, so no context varies.

    Workers that fit together in `whole` of a device each get what they need, and an equal part of
    the rest for a KV pool. Where they do not, each leaves room for as many of the smallest as fit
    beside it. A worker on several GPUs gets its smallest share of any.
    """
    shares: list[list[float]] = [[each.fraction] if each.fraction else [] for each in claims]
    for device in {device for each in claims for device in devices_of(each.settings)}:
        here = [i for i, each in enumerate(claims) if device in devices_of(each.settings)]
        # Copies of one model need no measuring. Beside others, one of unknown size gets it all.
        unknown = whole if must_measure([claims[i].settings for i in here]) else 0.0
        least = {i: claims[i].least(device, unknown) for i in here}
        for first in here:
            company, used = [first], least[first]
            for other in sorted(set(here) - {first}, key=lambda i: (least[i], i)):
                if used + least[other] <= whole:
                    company, used = [*company, other], used + least[other]
            sharing = [i for i in company if not claims[i].fraction]
            growing = [i for i in sharing if claims[i].grows] or sharing
            for i in sharing:
                shares[i].append(least[i] + (whole - used) / len(growing) * (i in growing))
    return [min(each, default=whole) for each in shares]


def share_held(report: Mapping[str, Any]) -> float:
    """Bound what a loaded worker holds. On a CPU, the built-in engine takes only what is of use."""
    if report.get("device") != "cpu" or report["engine"] != "builtin" or "kv_bytes" not in report:
        return math.inf
    held: int = max(report["memory_bytes"], report["weights_bytes"]) + report["kv_bytes"]
    return held / memory_limit()


def _load_of(worker: WorkerSettings) -> tuple[object, ...]:
    """Return what sets a worker's need apart. Workers that agree in it get equal shares."""
    return (
        worker.engine,
        worker.model,
        worker.task,
        worker.revision,
        worker.dtype,
        worker.quantize,
        worker.kv_tokens,
        worker.context,
        worker.speculate != "off" and worker.draft_model,
    )


def estimate_need(worker: WorkerSettings) -> Need | None:
    """Size a worker from its model's config. That imports torch and starts CUDA."""
    from tokenspool.workers.checkpoints.files import find_model

    if not devices_of(worker):
        return None
    if worker.starts_engine:
        from tokenspool.workers.outside.engines.registry import ENGINES

        totals = dict(zip(devices_of(worker), memory_of(worker.device), strict=True))
        least = ENGINES[worker.engine].launcher(worker).least_bytes()
        return Need(least // len(totals), totals)

    from tokenspool.commands.server.plan import arrangements, footprint
    from tokenspool.workers.checkpoints.task import task_of
    from tokenspool.workers.pooling.loading import least_bytes

    folder, devices = find_model(worker.model, worker.revision), devices_of(worker)
    on_gpu = devices != [CPU]
    totals = {device: footprint.memory_here(on_gpu, device) for device in devices}
    if task_of(worker, folder) != "generate":
        return Need(least_bytes(folder, worker, on_gpu), totals, has_pool=False)
    model = footprint.of_model(worker.model, worker.revision, worker.dtype, on_gpu, worker.quantize)
    if worker.draft_model and worker.speculate != "off":
        draft = footprint.of_model(worker.draft_model, None, worker.dtype, on_gpu, worker.quantize)
        model = model.with_draft(draft)
    kv_tokens = worker.kv_tokens or worker.context or arrangements.usual_context(model)
    least = arrangements.least_bytes(model, kv_tokens, worker.concurrency, on_gpu, len(devices))
    return Need(least, totals)
