"""The routes that say whether jobs can run, and on what."""

from typing import Literal, cast

from flask import Blueprint
from typing_extensions import TypedDict

from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.access.gate import public
from tokenspool.web.http.services import services
from tokenspool.web.http.services.readiness import ready_models

routes = Blueprint("health", __name__)


class HealthJson(TypedDict):
    status: Literal["ok"]


class ReadyJson(TypedDict):
    status: Literal["ready"]
    models: list[str]


class WorkerJson(TypedDict):
    id: str
    model: str
    device: str
    concurrency: int
    running: int
    context_length: int
    seen_at: float


class WorkersJson(TypedDict):
    data: list[WorkerJson]


@routes.get("/health")
@public
def health() -> HealthJson:
    """Whether this process lives."""
    return {"status": "ok"}


@routes.get("/ready")
@public
def ready() -> ReadyJson:
    """Whether Redis takes new jobs and a model can run them."""
    served = ready_models(services())
    services().models.preload()
    return {"status": "ready", "models": sorted(each.name for each in served)}


@routes.get("/v1/workers")
def workers() -> WorkersJson:
    """List the live workers."""
    live = [each for each in services().registry.workers() if each.is_live]
    if services().keyring.key_of(caller().owner).models:
        own = services().models.catalog().names
        live = [each for each in live if each.report["model"] in own]
    shown = [{"id": w.id, **w.report, "running": w.running, "seen_at": w.seen_at} for w in live]
    return {"data": cast(list[WorkerJson], shown)}
