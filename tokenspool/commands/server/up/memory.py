"""Dividing each device's memory among the workers on it."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.choice import choose_engine
from tokenspool.workers.engine.memory.budget import in_units
from tokenspool.workers.outside.launching.gpus import memory_of, numbers_of

CPU = -1


class Need(NamedTuple):
    """The least that a worker can start with on each of its devices, and their sizes."""

    bytes_per_device: int
    totals: dict[int, int]
    has_pool: bool = True  # of KV, which can use any memory that is spare


Estimator = Callable[[Sequence[WorkerSettings]], list[Need]]


def devices_of(worker: WorkerSettings) -> list[int]:
    """Return the devices whose memory it needs. An attached worker needs none."""
    return [] if worker.engine_url else numbers_of(worker.device) or [CPU]


def divide_memory(
    workers: Sequence[WorkerSettings], fixed: dict[int, float], whole: float, estimate: Estimator
) -> list[float]:
    """Return each worker's fraction. Those in `fixed`, by index, have theirs already.

    The others share what is left of `whole` on each device: each gets what its model needs, and an
    equal part of the rest for its KV pool. A worker on several GPUs gets its smallest share of any.
    """
    shares: list[list[float]] = [[fixed[i]] if i in fixed else [] for i in range(len(workers))]
    needs: dict[int, Need] = {}
    for device in sorted({device for each in workers for device in devices_of(each)}):
        here = [i for i, each in enumerate(workers) if device in devices_of(each)]
        taken, sharing = sum(fixed.get(i, 0) for i in here), [i for i in here if i not in fixed]
        where = "the CPU" if device == CPU else f"GPU {device}"
        if taken > 1 + 1e-9 or (sharing and taken >= whole):
            others = " and leave nothing for the others" if sharing else ""
            raise StartError(f"the memory fractions on {where} add up to {taken:g}{others}")
        least = dict.fromkeys(sharing, 0.0)
        if len({_load_of(workers[i]) for i in sharing}) > 1:
            missing = [i for i in sharing if i not in needs]
            needs |= zip(missing, estimate([workers[i] for i in missing]), strict=True)
            total = needs[sharing[0]].totals[device]
            least = {i: needs[i].bytes_per_device / total for i in sharing}
            if sum(least.values()) > whole - taken:
                each = [f"{workers[i].served_name} {in_units(needs[i][0])}" for i in sharing]
                raise StartError(
                    f"the models on {where} need {' + '.join(each)}, and"
                    f" {in_units(int((whole - taken) * total))} may be used; move one to another"
                    " device, or raise --memory-fraction"
                )
        growing = [i for i in sharing if i not in needs or needs[i].has_pool] or sharing
        for i in sharing:
            spare = (whole - taken - sum(least.values())) / len(growing)
            shares[i].append(least[i] + spare * (i in growing))
    return [min(each, default=whole) for each in shares]


def estimate_needs(workers: Sequence[WorkerSettings]) -> list[Need]:
    """Size models from their configs, in a child, so that `up` holds neither torch nor a GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return list(child.map(_estimate, workers))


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


def _estimate(worker: WorkerSettings) -> Need:
    from tokenspool.workers.checkpoints.files import find_model

    if worker.engine == "auto":
        worker = choose_engine(worker, find_model(worker.model, worker.revision)).settings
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
    if worker.draft_model and worker.speculate != "off" and not on_gpu:
        draft = footprint.of_model(worker.draft_model, None, worker.dtype, on_gpu, worker.quantize)
        model = model.with_draft(draft)
    kv_tokens = worker.kv_tokens or worker.context or arrangements.usual_context(model)
    least = arrangements.least_bytes(model, kv_tokens, worker.concurrency, on_gpu, len(devices))
    return Need(least, totals)
