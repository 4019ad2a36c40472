"""The /v2 routes."""

from collections.abc import Callable
from typing import Any

from flask import Blueprint
from typing_extensions import TypedDict

from tokenspool import __version__
from tokenspool.tasks.models.catalog import Listing
from tokenspool.web.dialects.triton import wire
from tokenspool.web.dialects.triton.request import GenerateRequest, make_job, read_request
from tokenspool.web.http.access.gate import public
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, View, takes
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.request.errors import ApiError, as_api_error, quoted
from tokenspool.web.http.services import services
from tokenspool.web.http.services.readiness import ready_models
from tokenspool.web.submit.foreground import Call, Deferred
from tokenspool.web.submit.streams import Stream

# Fields that may be large, and that a call does not need while it waits.
NOT_SHOWN = {"response_format": None, "logit_bias": None}

routes = Blueprint("triton", __name__, url_prefix="/v2")

NO_ROUTE = (
    "There is no such route. Use /v2/models/NAME/generate or /generate_stream,"
    " where NAME is the part of the model's name after its last slash."
)


class ServerMetadataJson(TypedDict):
    name: str
    version: str
    extensions: list[str]


def model_route(method: str, ending: str) -> Callable[[View], View]:
    """Register a view under a model's path, with and without a version."""

    def register(view: View) -> View:
        for version in ("", "/versions/<version>"):
            routes.add_url_rule(
                f"/models/<name>{version}{ending}", view_func=view, methods=[method]
            )
        return view

    return register


@routes.get("")
def server() -> ServerMetadataJson:
    """The server's metadata."""
    extensions = ["generate", "model_configuration"]
    return {"name": "tokenspool", "version": __version__, "extensions": extensions}


@routes.get("/health/live")
@public
def live() -> dict[str, bool]:
    """Whether this process lives."""
    return {"live": True}


@routes.get("/health/ready")
@public
def ready() -> dict[str, bool]:
    """Whether a worker is up; else 400."""
    return _readiness(lambda: ready_models(services()))


@routes.post("/repository/index")
def index() -> list[wire.IndexEntryJson]:
    """List the models."""
    catalog = services().models.catalog().for_task("generate")
    return [wire.show_entry(each, catalog.is_served(each.name)) for each in catalog.ranked()]


@model_route("GET", "/ready")
def model_ready(name: str, version: str = wire.VERSION) -> dict[str, bool]:
    """Whether it has a worker, or gets one on demand; else 400."""
    return _readiness(
        lambda: _find(name, version).name in {each.name for each in ready_models(services())}
    )


@model_route("GET", "")
def model(name: str, version: str = wire.VERSION) -> wire.ModelMetadataJson:
    """A model's metadata."""
    _find(name, version)
    return wire.show_model(name)


@model_route("GET", "/config")
def config(name: str, version: str = wire.VERSION) -> wire.ModelConfigJson:
    """A model's configuration."""
    _find(name, version)
    return wire.show_config(name)


@model_route("POST", "/generate")
@takes(GenerateRequest, IDEMPOTENT)
def generate(name: str, version: str = wire.VERSION) -> Deferred[wire.GeneratedJson]:
    """Generate text."""
    asked, call = _call(name, version)
    return call.answer(lambda ended: wire.show_whole(asked, name, ended[0]))


@model_route("POST", "/generate_stream")
@takes(GenerateRequest, IDEMPOTENT)
def generate_stream(name: str, version: str = wire.VERSION) -> Stream:
    """Stream text."""
    asked, call = _call(name, version)
    return call.stream(lambda updates: wire.show_stream(asked, name, updates))


def _find(name: str, version: str) -> Listing:
    listing = services().models.find(name)
    if version != wire.VERSION:
        message = f"The model has only version {wire.VERSION}, not {quoted(version)}."
        raise ApiError(404, "model_not_found", message)
    return listing


def _call(name: str, version: str) -> tuple[GenerateRequest, Call]:
    body, shared = read_body(), services()
    asked = read_request(body)
    served = shared.models.load(_find(name, version))
    job = make_job(asked, served, shared.settings.retention)
    return asked.model_copy(update=NOT_SHOWN), Call(served.queue, [job], body)


def _readiness(has_worker: Callable[[], Any]) -> dict[str, bool]:
    """Answer a readiness probe. Whatever the reason, Triton says "not ready" with a 400."""
    try:
        is_ready = has_worker()
    except Exception as error:
        raise ApiError(400, "not_ready", as_api_error(error).message) from None
    if not is_ready:
        raise ApiError(400, "not_ready", "No worker is up.")
    return {"ready": True}
