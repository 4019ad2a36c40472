"""The OpenAPI document, from what the application's routes declare."""

import re
from collections.abc import Callable
from http import HTTPStatus
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from flask import Blueprint, Flask, current_app
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from tokenspool import __version__
from tokenspool.web.dialects.anthropic.wire import AnthropicRefusalJson
from tokenspool.web.dialects.cohere.wire import RERANK_PATHS, RerankRefusalJson
from tokenspool.web.dialects.ollama.wire import OllamaRefusalJson
from tokenspool.web.dialects.triton.wire import TritonRefusalJson
from tokenspool.web.http.access.gate import is_public, public
from tokenspool.web.http.openapi.declarations import inputs_of
from tokenspool.web.http.request.errors import RefusalJson
from tokenspool.web.http.request.query import parameters_of
from tokenspool.web.submit.foreground import Deferred
from tokenspool.web.submit.streams import Stream

JSON = "application/json"
REFUSALS = {
    "4XX": "Refused, or the call's job did not complete. A 429 has Retry-After.",
    "503": "Redis is away or full, or no model is loaded. It has Retry-After.",
}
OWN_REFUSALS = {
    **dict.fromkeys(RERANK_PATHS, RerankRefusalJson),
    "/api/": OllamaRefusalJson,
    "/v2": TritonRefusalJson,
    "/v1/messages": AnthropicRefusalJson,
}
# An empty value is as good as an absent one.
IN_QUERY = {"in": "query", "allowEmptyValue": True}
TEXT = {"type": "string"}
routes = Blueprint("openapi", __name__)


@routes.get("/openapi.json")
@public
def document() -> dict[str, Any]:
    """This document."""
    if "openapi" not in current_app.extensions:
        current_app.extensions["openapi"] = describe(current_app)
    return dict(current_app.extensions["openapi"])


def describe(app: Flask) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    schemas = Schemas()
    for rule in app.url_map.iter_rules():
        path = re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)
        [method] = (rule.methods or set()) - {"HEAD", "OPTIONS"}
        name = rule.endpoint.replace(".", "_") + ("_at_version" if "{version}" in path else "")
        paths.setdefault(path, {})[method.lower()] = {
            "operationId": name,
            "tags": [rule.endpoint.partition(".")[0]],
            **_operation(app.view_functions[rule.endpoint], path, schemas),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenspool", "version": __version__},
        # A server with no API key asks for none.
        "security": [{"key": []}, {"anthropic_key": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "anthropic_key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
            "schemas": schemas.fill(),
        },
    }


class Schemas:
    """Makes the schemas of many types in one pass, so that they share their named parts."""

    def __init__(self) -> None:
        self._wanted: dict[Any, dict[str, Any]] = {}

    def of(self, kind: Any) -> dict[str, Any]:
        """Return a type's schema, which is empty until `fill`."""
        return self._wanted.setdefault(kind, {})

    def fill(self) -> dict[str, Any]:
        """Fill in every schema, and return the named ones that they refer to."""
        found, named = TypeAdapter.json_schemas(
            [(kind, "validation", TypeAdapter(kind)) for kind in self._wanted],
            ref_template="#/components/schemas/{model}",
            schema_generator=WithoutJsonSuffix,
        )
        for (kind, _), schema in found.items():
            self._wanted[kind] |= schema
        return {name: schema | {"title": name} for name, schema in named["$defs"].items()}


class WithoutJsonSuffix(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(re.sub(r"Json\b", "", name))


def _operation(view: Callable[..., Any], path: str, schemas: Schemas) -> dict[str, Any]:
    def content(*bodies: Any) -> dict[str, Any]:
        found: dict[str, Any] = {each: {} for each in bodies if isinstance(each, str)}
        if kinds := tuple(each for each in bodies if not isinstance(each, str)):
            found = {JSON: {"schema": schemas.of(Union[kinds])}} | found  # noqa: UP007
        return {"content": found} if found else {}

    body, headers, query = inputs_of(view)
    query = parameters_of(view) | query
    parameters = [
        *(
            {"name": name, "in": "path", "required": True, "schema": TEXT}
            for name in re.findall(r"{(\w+)}", path)
        ),
        *({"name": name, **IN_QUERY, "schema": schemas.of(kind)} for name, kind in query.items()),
        *({"name": name, "in": "header", "schema": TEXT} for name in headers),
    ]
    refusal = content(next((v for k, v in OWN_REFUSALS.items() if path.startswith(k)), RefusalJson))
    responses = {
        str(status): {"description": HTTPStatus(status).phrase, **content(*bodies)}
        for status, bodies in _answers(view).items()
    } | {status: {"description": why, **refusal} for status, why in REFUSALS.items()}
    shown: dict[str, Any] = {"security": []} if is_public(view) else {}
    summary = (view.__doc__ or "").partition("\n")[0].removesuffix(".")
    shown |= {"summary": summary, "parameters": parameters, "responses": responses}
    if isinstance(body, dict):
        form = {"multipart/form-data": {"schema": body}}
        shown["requestBody"] = {"required": True, "content": form}
    elif body:
        shown["requestBody"] = {"required": True, **content(body)}
    return shown


def _answers(view: Callable[..., Any]) -> dict[int, list[Any]]:
    """Read a view's return type as each status's bodies: a type for JSON, else a content type."""
    returned = get_type_hints(view, include_extras=True)["return"]
    answers: dict[int, list[Any]] = {}
    for kind in get_args(returned) if get_origin(returned) in (Union, UnionType) else [returned]:
        status = 200
        if get_origin(kind) is tuple:
            kind, second, *_ = get_args(kind)
            status = get_args(second)[0] if get_origin(second) is Literal else status
        bodies = answers.setdefault(status, [])
        if get_origin(kind) is Annotated:
            bodies += [each.partition(";")[0] for each in kind.__metadata__]
        elif get_origin(kind) is Deferred:
            bodies += get_args(kind)
        elif status != HTTPStatus.NO_CONTENT:
            bodies.append("text/event-stream" if kind is Stream else kind)
    return answers
