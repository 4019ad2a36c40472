"""Ollama's routes that list, show, pull and delete models."""

from collections import deque
from collections.abc import Iterator

from flask import Blueprint, jsonify
from pydantic import Field
from typing_extensions import TypedDict

from tokenspool import __version__
from tokenspool.tasks.models.catalog import Catalog, Listing, ModelFailedError
from tokenspool.web.dialects.ollama.listing import (
    Described,
    OllamaLoadedJson,
    OllamaShowJson,
    OllamaTagJson,
)
from tokenspool.web.dialects.ollama.loading import follow
from tokenspool.web.dialects.ollama.names import whole_name
from tokenspool.web.dialects.ollama.pulling import (
    SUCCESS,
    OllamaProgressJson,
    plan_pull,
    show_progress,
)
from tokenspool.web.dialects.ollama.wire import NDJSON, Lines, error_line, line
from tokenspool.web.http.access.callers import require_admin
from tokenspool.web.http.openapi.declarations import takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import Strict
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Deferred
from tokenspool.web.submit.streams import UNBUFFERED, Stream, admit_reader

# The release whose API is served. Clients compare it with the one that brought a feature.
OLLAMA_VERSION = "0.24.0"

routes = Blueprint("ollama_models", __name__, url_prefix="/api")


class OllamaModelRequest(Strict):
    model: str = ""
    name: str = Field("", description="The older name of model.")

    @property
    def asked(self) -> str:
        if not (self.model or self.name):
            raise invalid("model", "model is required.")
        return self.model or self.name


class OllamaPullRequest(OllamaModelRequest):
    stream: bool = True


class OllamaVersionJson(TypedDict):
    version: str
    tokenspool: str


class OllamaTagsJson(TypedDict):
    models: list[OllamaTagJson]


class OllamaLoadedModelsJson(TypedDict):
    models: list[OllamaLoadedJson]


@routes.get("/version")
def version() -> OllamaVersionJson:
    """Name the release of Ollama whose API this is, and this server's own."""
    return {"version": OLLAMA_VERSION, "tokenspool": __version__}


@routes.get("/tags")
def tags() -> OllamaTagsJson:
    """List the models that take jobs."""
    catalog = services().models.catalog()
    return {"models": [each.as_tag() for each in _described(catalog, catalog.ranked())]}


@routes.get("/ps")
def loaded() -> OllamaLoadedModelsJson:
    """List the models that are loaded."""
    catalog = services().models.catalog()
    live = [each for each in catalog.ranked() if each.workers]
    return {"models": [each.as_loaded() for each in _described(catalog, live)]}


@routes.post("/show")
@takes(OllamaModelRequest)
def show() -> OllamaShowJson:
    """Describe a model."""
    asked, shared = validate(OllamaModelRequest, read_body()).asked, services()
    catalog = shared.models.catalog()
    [described] = _described(catalog, [catalog.find(whole_name(catalog, asked))])
    return described.in_full(shared.models.load(described.listing))


@routes.post("/pull")
@takes(OllamaPullRequest)
def pull() -> Deferred[OllamaProgressJson] | Lines:
    """Add a model of the Hugging Face hub, and wait until it takes jobs; for admins."""
    require_admin()
    request, shared = validate(OllamaPullRequest, read_body()), services()
    catalog, hangup = shared.registry.catalog(), admit_reader()
    name, source = plan_pull(catalog, request.asked)
    if source:
        shared.on_demand.add({"model": source, "name": name})

    def progress() -> Iterator[OllamaProgressJson]:
        try:
            yield from show_progress(name, follow(shared, name, hangup))
        except ModelFailedError:
            if name not in catalog.names:  # A mistyped name must not stay on the list.
                shared.on_demand.remove(name)
            raise

    def lines() -> Iterator[str]:
        try:
            yield from map(line, progress())
        except Exception as error:
            yield error_line(error)

    if request.stream:
        return Stream(lines(), headers=UNBUFFERED, content_type=NDJSON)
    return Deferred(lambda: jsonify(deque(progress(), 1).pop()))


@routes.delete("/delete")
@takes(OllamaModelRequest)
def delete() -> OllamaProgressJson:
    """Unload and remove a model, and fail its waiting jobs; for admins."""
    require_admin()
    asked, shared = validate(OllamaModelRequest, read_body()).asked, services()
    shared.on_demand.remove(whole_name(shared.registry.catalog(), asked))
    return SUCCESS


def _described(catalog: Catalog, listings: list[Listing]) -> list[Described]:
    registry = services().registry
    live = [worker for worker in registry.workers() if worker.is_live]
    return [
        Described(
            each,
            catalog.status(each.name),
            registry.summary(each.queue),
            [worker.report for worker in live if worker.queue == each.queue],
        )
        for each in listings
    ]
