"""The routes that say whether jobs can run, and on what."""

from flask import Blueprint, Response, jsonify

from tokenspool.web.http.access.gate import public
from tokenspool.web.http.services import services
from tokenspool.web.http.services.readiness import ready_models

routes = Blueprint("health", __name__)


@routes.get("/health")
@public
def health() -> Response:
    return jsonify(status="ok")


@routes.get("/ready")
@public
def ready() -> Response:
    served = ready_models(services())
    # Read the tokenizers now, so that the first job does not wait for that.
    for each in served:
        services().models.load(each)
    return jsonify(status="ready", models=sorted(each.name for each in served))


@routes.get("/v1/workers")
def workers() -> Response:
    live = [each for each in services().registry.workers() if each.is_live]
    shown = [{"id": w.id, **w.report, "running": w.running, "seen_at": w.seen_at} for w in live]
    return jsonify(data=shown)
