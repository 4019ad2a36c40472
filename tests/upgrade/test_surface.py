"""Every route, field, command and option of a release still exists."""

import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.upgrade.releases import until_serving

pytestmark = pytest.mark.slow


def _values(schema):
    return [*schema.get("enum", []), *([schema["const"]] if "const" in schema else [])]


class Description:
    """An OpenAPI document as sets of paths, which are the same with or without a $ref."""

    def __init__(self, document):
        self._document, self.offered, self.required = document, set(), set()
        self.needed_by = defaultdict(set)  # for each required field, the objects that need it
        for name, schema in document["components"]["schemas"].items():
            self._add_schema(f"schema {name}", schema)
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                self._add_operation(f"{method} {path}", operation)

    def _resolve(self, node):
        if "$ref" not in node:
            return node
        _, _, kind, name = node["$ref"].split("/")
        return self._document["components"][kind][name]

    def _add_operation(self, route, operation):
        self.offered |= {route, f"{route} is {operation.get('operationId')}"}
        for parameter in map(self._resolve, operation.get("parameters", [])):
            place = f"{route} request {parameter['in']}.{parameter['name']}"
            self._add_schema(place, parameter["schema"])
            if parameter.get("required"):
                self.required.add(place)
                self.needed_by[place].add(route)
        bodies = {"request": operation.get("requestBody", {})} | operation["responses"]
        for name, body in zip(bodies, map(self._resolve, bodies.values()), strict=True):
            self.offered.add(f"{route} {name}")
            self.offered |= {f"{route} {name} header {each}" for each in body.get("headers", {})}
            for media_type, content in body.get("content", {}).items():
                self._add_schema(f"{route} {name} {media_type}", content.get("schema", {}))

    def _add_schema(self, place, schema, within=()):
        self.offered.add(place)
        if not isinstance(schema, dict) or schema.get("$ref") in within:
            return
        if "$ref" in schema:
            within, schema = (*within, schema["$ref"]), self._resolve(schema)
        types = schema.get("type", [])
        self.offered |= {
            f"{place}: {each}" for each in ([types] if isinstance(types, str) else types)
        }
        self.offered |= {f"{place} = {each!r}" for each in _values(schema)}
        # Where a place takes several kinds of object, each is known by its `type`.
        tag = schema.get("properties", {}).get("type", {})
        tags = [tag["pattern"]] if "pattern" in tag else _values(tag)
        kinds = {f"{place}.type = {each!r}" for each in tags} or {place}
        for name in schema.get("required", []):
            self.required.add(f"{place}.{name}")
            self.needed_by[f"{place}.{name}"] |= kinds
        parts = [(f".{name}", part) for name, part in schema.get("properties", {}).items()]
        parts += [
            ("[]", schema[key]) for key in ("items", "additionalProperties") if schema.get(key)
        ]
        parts += [("", part) for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, [])]
        for step, part in parts:
            self._add_schema(place + step, part, within)


def test_all_that_its_openapi_describes_still_exists(mixed, old, http):
    mixed.redis()
    until_serving(api := mixed.api_of(old))
    before, now = (
        Description(client.get("/openapi.json").json()) for client in (mixed.client(api), http)
    )
    assert "post /v1/jobs request application/json.priority = 'low'" in before.offered
    assert "get /v1/jobs/{job_id} 200 application/json.usage.cached_tokens" in before.offered
    assert sorted(before.offered - now.offered) == []

    # A request may need nothing more, and an answer may promise nothing less.
    asked = {each for each in now.required - before.required if " request " in each}
    assert sorted(each for each in asked if now.needed_by[each] & before.offered) == []
    assert (
        sorted(each for each in before.required - now.required if re.search(r" \d{3} ", each)) == []
    )


def options_in(help_text):
    """The flags and arguments, and each with each of its choices."""
    found = set()
    for entry in re.findall(r"^  (-\S.*?|[A-Z]+)(?:  .*)?$", help_text, re.MULTILINE):
        for name, _, value in (each.partition(" ") for each in entry.split(", ")):
            choices = re.split("[,|]", value.strip("{}")) if re.search("[{|]", value) else []
            found |= {name, *(f"{name} {choice}" for choice in choices)}
    return found


def options_of(version, *command):
    """Those of the command and of its subcommands, each after its command's name."""
    help_text = version.command(*command, "--help")
    found = {" ".join([*command, each]) for each in options_in(help_text)}
    for verbs in re.findall(r"^  \{([\w,-]+)\}", help_text, re.MULTILINE):
        for verb in verbs.split(","):
            found |= options_of(version, *command, verb)
    return found


def test_every_option_of_its_commands_still_exists(old, new):
    listed = old.command("--help").partition("commands:\n")[2].partition("\n\n")[0]
    commands = [line.split()[0] for line in listed.splitlines()]
    with ThreadPoolExecutor(2) as pool:
        before, now = pool.map(
            lambda version: set().union(*(options_of(version, each) for each in commands)),
            (old, new),
        )
    assert {"up --data-dir", "keys create --admin", "batch --format csv", "batch --model"} <= before
    assert sorted(before - now) == []
