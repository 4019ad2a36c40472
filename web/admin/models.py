"""The routes by which admins add, load and unload models."""

from typing import Literal

from flask import Blueprint
from pydantic import ConfigDict, Field

from tokenspool.tasks.models.catalog import ModelJson
from tokenspool.web.http.access.callers import require_admin
from tokenspool.web.http.openapi.declarations import takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.fields import Strict, Text
from tokenspool.web.http.services import services

routes = Blueprint("models", __name__, url_prefix="/v1/models")


class AddModelRequest(Strict):
    """Any further field is one of a worker's options, as in a table of `up --config`."""

    model_config = ConfigDict(extra="allow")

    model: Text = Field(description="A name on the hub, REPO:Q4_K_M, or a path in --model-dir.")
    name: Text | None = Field(None, description="What clients call it, if not `model`.")


@routes.post("")
@takes(AddModelRequest)
def add_model() -> tuple[ModelJson, Literal[202]]:
    """Add a model, which is then downloaded and loaded; for admins."""
    require_admin()
    options = validate(AddModelRequest, read_body()).model_dump(exclude_none=True)
    return _describe(services().on_demand.add(options)), 202


@routes.post("/<model:name>/load")
def load_model(name: str) -> tuple[ModelJson, Literal[202]]:
    """Have a model loaded, or tried again if it has failed; for admins."""
    require_admin()
    return _describe(services().on_demand.load(name, retry=True)), 202


@routes.post("/<model:name>/unload")
def unload_model(name: str) -> ModelJson:
    """Free a model's memory. Its open jobs lose nothing, and load it again; for admins."""
    require_admin()
    return _describe(services().on_demand.unload(name))


def _describe(name: str) -> ModelJson:
    return services().registry.catalog().describe_name(name)
