"""The OpenAPI document, from the application's routes and the types of their operations."""

import re
from http import HTTPStatus
from typing import Any

from flask import Flask
from pydantic import TypeAdapter

from tokenspool import __version__
from tokenspool.web.http.access.gate import is_public
from tokenspool.web.http.openapi.anthropic_answers import AnthropicRefusal
from tokenspool.web.http.openapi.job_answers import Refusal
from tokenspool.web.http.openapi.operations import OPERATIONS, Operation
from tokenspool.web.http.openapi.triton_answers import TritonRefusal

JSON = "application/json"
VERSIONED = "/versions/{version}"
REFUSALS = {
    "4XX": "Refused, or the call's job did not complete. A 429 has Retry-After.",
    "503": "Redis is away or full, or no model is loaded. It has Retry-After.",
}
OWN_REFUSALS = {"/v2": TritonRefusal, "/v1/messages": AnthropicRefusal}
# An empty value is as good as an absent one.
IN_QUERY = {"in": "query", "allowEmptyValue": True}
Schemas = dict[Any, dict[str, Any]]


def describe(app: Flask) -> dict[str, Any]:
    schemas, components = _schemas()
    paths: dict[str, dict[str, Any]] = {}
    for rule in app.url_map.iter_rules():
        path = re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)
        for method in sorted(rule.methods or ()):
            if not (operation := OPERATIONS.get(f"{method} {path.replace(VERSIONED, '')}")):
                continue
            name = rule.endpoint.replace(".", "_") + ("_at_version" if VERSIONED in path else "")
            shown = {"operationId": name, "tags": [rule.endpoint.partition(".")[0]]}
            shown |= {"security": []} if is_public(app.view_functions[rule.endpoint]) else {}
            paths.setdefault(path, {})[method.lower()] = shown | _show(operation, path, schemas)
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
            "schemas": components,
        },
    }


def _schemas() -> tuple[Schemas, dict[str, Any]]:
    """Return each type's schema, and the named schemas that they refer to."""
    kinds: list[Any] = [Refusal, *OWN_REFUSALS.values()]
    for each in OPERATIONS.values():
        kinds += [each.body, *each.query.values()]
        kinds += [body for bodies in each.answers.values() for body in bodies]
    found, named = TypeAdapter.json_schemas(
        [(k, "validation", TypeAdapter(k)) for k in dict.fromkeys(kinds) if not isinstance(k, str)],
        ref_template="#/components/schemas/{model}",
    )
    return {kind: schema for (kind, _), schema in found.items()}, named["$defs"]


def _show(operation: Operation, path: str, schemas: Schemas) -> dict[str, Any]:
    def content(*bodies: Any) -> dict[str, Any]:
        pairs = [(b, {}) if isinstance(b, str) else (JSON, {"schema": schemas[b]}) for b in bodies]
        return {"content": dict(pairs)} if pairs else {}

    text = {"type": "string"}
    parameters = [
        *(
            {"name": n, "in": "path", "required": True, "schema": text}
            for n in re.findall(r"{(\w+)}", path)
        ),
        *({"name": n, **IN_QUERY, "schema": schemas[k]} for n, k in operation.query.items()),
        *({"name": n, "in": "header", "schema": text} for n in operation.headers),
    ]
    refusal = content(next((v for k, v in OWN_REFUSALS.items() if path.startswith(k)), Refusal))
    responses = {
        str(status): {"description": HTTPStatus(status).phrase, **content(*bodies)}
        for status, bodies in operation.answers.items()
    } | {status: {"description": why, **refusal} for status, why in REFUSALS.items()}
    shown = {"summary": operation.summary, "parameters": parameters, "responses": responses}
    if operation.body:
        shown["requestBody"] = {"required": True, **content(operation.body)}
    if operation.form:
        form = {"multipart/form-data": {"schema": operation.form}}
        shown["requestBody"] = {"required": True, "content": form}
    return shown
