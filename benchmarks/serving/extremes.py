"""Requests up to the stated limits, made from the OpenAPI document so that none is left out.

Each is the least that its route takes, with one part grown to a share of what the limits allow.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode

from tokenspool.web.http.request.body import MAX_BODY_BYTES
from tokenspool.web.http.request.parsing import MAX_COSTLY_VALUES, MAX_VALUES

Schema = dict[str, Any]
Grow = Callable[[float], Any]

# What is left for the rest of the body.
ROOM = 0.99
PROMPTS = ("prompt", "messages", "input")
TEXTS = {"text": "a word ", "escapes": '中😀\n"', "JSON in text": "1,"}
ANYTHING = {"numbers": 123456, "fractions": 1.2345678901234567e-300, "lists": [[]]}
MAX_PATH_CHARACTERS = 1000
URL = "its URL"
BOUNDARY = "extreme"


class Request(NamedTuple):
    method: str
    path: str
    body: bytes = b""
    content_type: str = "application/json"


class Extreme(NamedTuple):
    route: str
    part: str
    kind: str  # the same for parts of one type in fields of one name, on any route
    at: Callable[[float], Request]  # It takes a share of the limit, up to 1.


def extremes(document: dict[str, Any], model: str) -> list[Extreme]:
    parts = _Parts(document["components"]["schemas"], model)
    return [
        each
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
        for each in parts.of_route(method.upper(), path, operation)
    ]


class _Parts:
    def __init__(self, named: dict[str, Schema], model: str):
        self._named, self._model = named, model

    def of_route(self, method: str, path: str, operation: dict[str, Any]) -> Iterator[Extreme]:
        route = f"{method} {path}"
        content = operation.get("requestBody", {}).get("content", {})
        yield Extreme(route, URL, route, partial(_by_url, method, path, operation))
        if "multipart/form-data" in content:
            yield Extreme(route, "file", route, lambda share: upload(_text("{}\n", share).encode()))
        elif content:
            schema = self._resolved(content["application/json"]["schema"])
            url = re.sub("{.*?}", "1", path.replace("{name}", self._model))
            for part, kind, grow in self._growths(schema, ()):
                yield Extreme(route, part, kind, partial(self._by_body, method, url, schema, grow))

    def _by_body(self, method: str, url: str, schema: Schema, grow: Grow, share: float) -> Request:
        body, known = grow(share), schema["properties"]
        if not body.keys() & PROMPTS:
            body |= {
                name: self._least(known[name]) for name in [n for n in PROMPTS if n in known][:1]
            }
        body = {"max_tokens": 1} | body if "max_tokens" in known else body
        return Request(method, url, json.dumps(body, separators=(",", ":")).encode())

    def _growths(self, schema: Schema, above: tuple[str, ...]) -> Iterator[tuple[str, str, Grow]]:
        """Yield each way to grow a value: where, of what kind, and the function that does."""
        if name := schema.get("$ref"):
            if name not in above:
                yield from self._growths(self._resolved(schema), (*above, name))
            return
        for branch in schema.get("anyOf") or schema.get("oneOf") or ():
            yield from self._growths(branch, above)
        match schema.get("type"):
            case "string" if not schema.keys() & {"enum", "const", "pattern"}:
                for what, unit in TEXTS.items():
                    yield f" ({what})", what, partial(_text, unit, most=schema.get("maxLength"))
            case "integer" if schema.get("maximum", 10**6) < 10**6:
                yield "", "", lambda share: max(1, int(share * schema["maximum"]))
            case "array":
                item = partial(self._least, schema.get("items", {}))
                yield " (many)", json.dumps(item(0)), partial(_many, item, schema.get("maxItems"))
                for part, kind, grow in self._growths(schema.get("items", {}), above):
                    yield (
                        f"[0]{part}",
                        kind if "=" in kind else f"[{kind}",
                        partial(_inside, None, {}, grow),
                    )
            case "object":
                yield from self._object_growths(schema, above)

    def _object_growths(
        self, schema: Schema, above: tuple[str, ...]
    ) -> Iterator[tuple[str, str, Grow]]:
        least = self._least(schema)
        for name, field in schema.get("properties", {}).items():
            for part, kind, grow in self._growths(field, above):
                yield (
                    f".{name}{part}",
                    kind if "=" in kind else f"{name}={kind}",
                    partial(_inside, name, least, grow),
                )
        if schema.get("additionalProperties") or "patternProperties" in schema:
            yield " (many keys)", "keys", lambda share: least | dict(_many(_member, None, share))
        if schema.get("additionalProperties") is True:
            for what, value in ANYTHING.items():
                many = partial(_many, partial(_same, value), None)
                yield f".x ({what})", what, partial(_inside, "x", least, many)

    def _least(self, schema: Schema, index: int = 0) -> Any:
        """Make the smallest value of a schema. Those of different `index` have different names."""
        schema = self._resolved(schema)
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            return self._least(branches[0], index)
        if choices := schema.get("enum") or [schema[key] for key in schema.keys() & {"const"}]:
            return "user" if "user" in choices else choices[0]
        match schema.get("type"):
            case "object":
                fields = schema.get("properties", {})
                wanted = [*schema.get("required", ()), *(fields.keys() & {"type", "content"})]
                least = {name: self._least(fields[name], index) for name in sorted(wanted)}
                return least | ({"model": self._model} if "model" in least else {})
            case "array":
                return [self._least(schema["items"], index)] * schema.get("minItems", 0)
            case "integer" | "number":
                return max(1, schema.get("minimum", 1))
        return False if schema.get("type") == "boolean" else f"a{index}"

    def _resolved(self, schema: Schema) -> Schema:
        return self._named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def upload(content: bytes) -> Request:
    head = f"--{BOUNDARY}\r\nContent-Disposition: form-data; name="
    before = f'{head}"purpose"\r\n\r\nbatch\r\n{head}"file"; filename="in.jsonl"\r\n\r\n'
    body = before.encode() + content + f"\r\n--{BOUNDARY}--\r\n".encode()
    return Request("POST", "/v1/files", body, f"multipart/form-data; boundary={BOUNDARY}")


def _by_url(method: str, path: str, operation: dict[str, Any], share: float) -> Request:
    asked = [each for each in operation["parameters"] if each["in"] == "query"]
    most = {each["name"]: each["schema"].get("maximum") for each in asked}
    query = urlencode({name: max(1, int(share * each)) for name, each in most.items() if each})
    name = "a" * max(1, int(share * MAX_PATH_CHARACTERS))
    return Request(method, f"{re.sub('{.*?}', name, path)}?{query}")


def _inside(name: str | None, others: dict[str, Any], grow: Grow, share: float) -> Any:
    return [grow(share)] if name is None else others | {name: grow(share)}


def _same(value: Any, index: int) -> Any:
    return value


def _member(index: int) -> tuple[str, int]:
    return str(index), 1


def _text(unit: str, share: float, most: int | None = None) -> str:
    count = most // len(unit) if most else ROOM * MAX_BODY_BYTES / (len(json.dumps(unit)) - 2)
    text = unit * max(1, int(share * count))
    return f"[{text[:-4]}1]" if unit == TEXTS["JSON in text"] else text


def _many(item: Callable[[int], Any], most: int | None, share: float) -> list[Any]:
    """Make a list as long as `most`, the body's size and its counts of values allow."""
    sample = json.dumps(item(MAX_VALUES), separators=(",", ":")) + ","
    values = sum(map(sample.count, ",:[{"))
    costly = sample.count('"') // 2 + sum(map(sample.count, ("[", "{", ".", "e-")))
    fits = min(
        MAX_BODY_BYTES / len(sample), MAX_VALUES / values, MAX_COSTLY_VALUES / (costly or 0.1)
    )
    count = max(1, int(share * min(ROOM * fits, most or fits)))
    return [item(0)] * count if item(0) == item(1) else list(map(item, range(count)))
