"""The /v1/models routes: OpenAI's, and those by which an admin manages the models."""

from typing import Literal

from flask import Blueprint
from pydantic import ConfigDict, Field
from typing_extensions import TypedDict
from werkzeug.routing import PathConverter

from tokenspool.tasks.models.catalog import ModelJson
from tokenspool.tasks.models.registry import RemovedModelJson
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.fields import Strict, Text
from tokenspool.web.http.services import services


class NameConverter(PathConverter):
    """A model that is served from a folder has a name that starts with a slash."""

    regex = ".+?"
    part_isolating = False


def add_routes(routes: Blueprint) -> None:
    """Add the routes under names that must stay, since they are OpenAPI's operation ids."""
    routes.record_once(lambda state: state.app.url_map.converters.update(model=NameConverter))
    routes.add_url_rule("/models", "models", list_models)
    routes.add_url_rule("/models/<model:name>", "model", get)
    routes.add_url_rule("/models/<model:name>", "delete_model", remove, methods=["DELETE"])
    routes.add_url_rule("/default_model", "default_model", choose_default, methods=["POST"])


class DefaultModelRequest(Strict):
    model_config = ConfigDict(extra="forbid")

    model: Text | None = Field(None, description="Null undoes the choice.")


class ModelsJson(TypedDict):
    object: Literal["list"]
    data: list[ModelJson]


def list_models() -> ModelsJson:
    """List the models."""
    return {"object": "list", "data": services().registry.catalog().describe_all()}


def get(name: str) -> ModelJson:
    """Read a model."""
    catalog = services().registry.catalog()
    return catalog.describe(catalog.find(name))


def remove(name: str) -> RemovedModelJson:
    """Remove a model that has no worker, and fail its waiting jobs; for admins."""
    _require_admin()
    return services().registry.remove(name).describe()


@takes(DefaultModelRequest)
def choose_default() -> ModelsJson:
    """Choose the model of the requests that name none; for admins."""
    _require_admin()
    services().registry.choose_default(validate(DefaultModelRequest, read_body()).model)
    return list_models()


def _require_admin() -> None:
    if not caller().sees_all:
        raise ApiError(403, "admin_required", "Only an admin key may change the models.")
