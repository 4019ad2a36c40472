"""--schema: the fields that become columns, and the words that tell the model of them."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tokenspool.errors import StartError

SCHEMA_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
SCHEMA_EXAMPLE = '{"type": "object", "properties": {"city": {"type": "string"}}}'
BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "maxLength": "at most {} characters",
    "format": "a {}",
    "pattern": "matching {}",
}
# A schema may refer to itself.
MAX_DEPTH_DESCRIBED = 4
MAX_LINES_DESCRIBED = 1000
MAX_REFERENCES_FOLLOWED = 16


class Schema:
    def __init__(self, definition: dict[str, Any]):
        self._definition = definition
        root = self._resolved(definition)
        if not (isinstance(root.get("properties"), dict) and root["properties"]):
            raise StartError(f"--schema needs properties for its columns, as in {SCHEMA_EXAMPLE}")
        self.fields: list[str] = list(root["properties"])
        self.requires_nothing = not root.get("required")
        lines = islice(self._lines(root, 0), MAX_LINES_DESCRIBED)
        opening = [root.get("description"), "Answer with one JSON object that has these fields:"]
        self.instruction = "\n".join([*map(str, filter(None, opening)), *lines])
        # Any other key would have no column.
        is_plain = "properties" in definition and "allOf" not in definition
        self.definition = ({"additionalProperties": False} if is_plain else {}) | definition

    def _lines(self, node: dict[str, Any], depth: int) -> Iterator[str]:
        properties = node.get("properties")
        for name, each in properties.items() if isinstance(properties, dict) else ():
            field = self._resolved(each, name)
            meaning = f": {field['description']}" if field.get("description") else ""
            yield f"{'  ' * depth}- {name} ({self._kind(field, name, 0)}){meaning}"
            if depth < MAX_DEPTH_DESCRIBED:
                for choice in self._choices(field, name) or [field]:
                    inner = self._resolved(choice["items"], name) if _is_list(choice) else choice
                    yield from self._lines(inner, depth + 1)

    def _kind(self, field: dict[str, Any], name: str, depth: int) -> str:
        values = [field["const"]] if "const" in field else field.get("enum")
        if isinstance(values, list):
            return "one of " + ", ".join(json.dumps(each, ensure_ascii=False) for each in values)
        if depth < MAX_DEPTH_DESCRIBED and (choices := self._choices(field, name)):
            return " or ".join(self._kind(each, name, depth + 1) for each in choices)
        types = field["type"] if isinstance(field.get("type"), list) else [field.get("type")]
        for each in types:
            if each is not None and each not in SCHEMA_TYPES:
                raise StartError(
                    f"--schema: {name} has the type {each!r};"
                    f" the types are {', '.join(SCHEMA_TYPES)}"
                )
        kind = " or ".join(filter(None, types)) or "any value"
        if depth < MAX_DEPTH_DESCRIBED and _is_list(field):
            kind += f", each {self._kind(self._resolved(field['items'], name), name, depth + 1)}"
        return ", ".join([kind, *(t.format(field[k]) for k, t in BOUNDS.items() if k in field)])

    def _choices(self, field: dict[str, Any], name: str) -> list[dict[str, Any]]:
        return [self._resolved(each, name) for each in _listed(field, "anyOf", "oneOf")]

    def _resolved(self, node: Any, name: str = "it", depth: int = 0) -> dict[str, Any]:
        """Return a schema with what its $ref and allOf bring in."""
        if isinstance(node, bool) or depth > MAX_REFERENCES_FOLLOWED:
            return {}
        if not isinstance(node, dict):
            raise StartError(f'--schema: {name} must be a schema, such as {{"type": "string"}}')
        parts = _listed(node, "allOf") + ([self._target(node["$ref"])] if "$ref" in node else [])
        merged: dict[str, Any] = {}
        for part in (*(self._resolved(each, name, depth + 1) for each in parts), node):
            both = merged.get("properties"), part.get("properties")
            merged |= part
            if isinstance(both[0], dict) and isinstance(both[1], dict):
                merged["properties"] = both[0] | both[1]
        return merged

    def _target(self, reference: Any) -> Any:
        start, *path = str(reference).split("/")
        node: Any = self._definition if start == "#" else None
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        if node is None:
            raise StartError(f"--schema: it refers to {reference!r}, which is not in it")
        return node


def schema_format(definition: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": definition}}


def _listed(node: dict[str, Any], *keys: str) -> list[Any]:
    return [each for key in keys if isinstance(node.get(key), list) for each in node[key]]


def _is_list(field: dict[str, Any]) -> bool:
    return isinstance(field.get("items"), dict)
