"""The /metrics and /v1/status routes."""

from typing import Annotated, Literal

from flask import Blueprint, Response
from prometheus_client import generate_latest
from pydantic import Field
from typing_extensions import TypedDict

from tokenspool.tasks.jobs.spec import PRIORITIES, Kind, Priority
from tokenspool.tasks.monitoring.overview import Overview, read_overview
from tokenspool.web.admin.monitoring.metrics import Metrics
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.services import services

routes = Blueprint("monitoring", __name__)

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
Names = Annotated[str, Field(description="Show and sum only these models, parted by commas.")]


class QueueJson(TypedDict):
    depth: int
    oldest_wait_seconds: float | None


class ModelStatusJson(TypedDict):
    model: str
    task: Kind
    default: bool
    workers: int
    slots: int
    running: int
    queued: int
    backlog: int
    queues: dict[Priority, QueueJson]
    completion_tokens: int


class MissingWorkerJson(TypedDict):
    id: str
    model: str | None
    seen_at: float


class RedisMemoryJson(TypedDict):
    memory_bytes: int | None
    memory_limit_bytes: int | None


class DeploymentStatusJson(TypedDict):
    status: Literal["ok", "degraded", "no_worker"]
    time: float
    queued: int
    running: int
    backlog: int
    models: list[ModelStatusJson]
    missing_workers: list[MissingWorkerJson]
    api_processes: int
    open_streams: int
    redis: RedisMemoryJson


@routes.get("/metrics")
def metrics() -> Annotated[Response, PROMETHEUS_TEXT]:
    """Metrics for Prometheus."""
    return Response(generate_latest(Metrics(_fresh_overview())), content_type=PROMETHEUS_TEXT)


@routes.get("/v1/status")
def status(*, model: Names = "") -> DeploymentStatusJson:
    """Queues, workers and Redis's memory."""
    seen = _fresh_overview()
    names = map(seen.catalog.whole_name, model.split(",")) if model else seen.models
    models = [_show_model(seen, name) for name in sorted({*names} & {*seen.models})]
    served = set(filter(seen.catalog.is_served, seen.catalog.models))
    is_stuck = any(each["queued"] and each["model"] not in served for each in models)
    return DeploymentStatusJson(
        status="no_worker" if not served else "degraded" if is_stuck else "ok",
        time=seen.time,
        queued=sum(each["queued"] for each in models),
        running=sum(each["running"] for each in models),
        backlog=sum(each["backlog"] for each in models),
        models=models,
        missing_workers=[
            {"id": each.id, "model": each.report.get("model"), "seen_at": each.seen_at}
            for each in seen.missing_workers
        ],
        api_processes=len(seen.readers),
        open_streams=sum(seen.readers),
        redis={"memory_bytes": seen.redis_memory, "memory_limit_bytes": seen.redis_memory_limit},
    )


def _fresh_overview() -> Overview:
    services().heartbeat.report()
    return read_overview(services().redis).only(services().keyring.key_of(caller().owner).models)


def _show_model(seen: Overview, model: str) -> ModelStatusJson:
    workers = seen.workers_of(model)
    queues = {priority: seen.queues[model, priority] for priority in PRIORITIES}
    task = listing.task if (listing := seen.catalog.models.get(model)) else "generate"
    return {
        "model": model,
        "task": task,
        "default": model == seen.catalog.default_for(task),
        "workers": len(workers),
        "slots": sum(each.report["concurrency"] for each in workers),
        "running": sum(each.running for each in workers),
        "queued": sum(queue.depth for queue in queues.values()),
        "backlog": seen.backlog[model],
        "queues": {
            priority: {"depth": queue.depth, "oldest_wait_seconds": queue.oldest_wait}
            for priority, queue in queues.items()
        },
        "completion_tokens": seen.count("tokens", model),
    }
