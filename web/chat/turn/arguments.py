"""What a function's schema says of each argument, for formats that write them one by one."""

from typing import Any
from urllib.parse import unquote

from tokenspool.tasks.grammars.notes import ALL_ARGUMENTS
from tokenspool.tasks.jobs.view import ArgumentTypes
from tokenspool.tasks.pacing import pace
from tokenspool.web.chat.turn.formats import dumps
from tokenspool.web.chat.turn.tools import Function
from tokenspool.web.chat.turn.values import JSON_TYPES

MAX_ALTERNATIVES = 256
DEFINITIONS = ("$defs", "definitions")


def properties_of(root: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return the schema of each argument, and the names of those that are required."""
    schema = next(iter(alternatives(root, root)), {})
    properties, required = schema.get("properties"), schema.get("required")
    return (
        properties if isinstance(properties, dict) else {},
        required if isinstance(required, list) else [],
    )


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Follow references and unions, to the schemas of which a value must fit one."""
    found, waiting = [], [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not waiting:
            break
        each = waiting.pop()
        each = each if isinstance(each, dict) else {}
        union = each.get("anyOf") or each.get("oneOf") or each.get("allOf")
        if isinstance(each.get("$ref"), str):
            waiting.append(_referred(each["$ref"], root))
        elif isinstance(union, list) and "type" not in each:
            # zod 3 writes `undefined` as a branch that allows nothing.
            waiting += [branch for branch in reversed(union) if branch != {"not": {}}]
        else:
            found.append(each)
    return found


def with_references_to_definitions(root: dict[str, Any]) -> dict[str, Any]:
    """Make every `$ref` point into the definitions, since only those go with a lone argument.

    zod writes `#/properties/a` for a type that comes twice, and `#` for one that holds itself.
    """
    moved: dict[str, Any] = _redirected(root)
    if moved == root or not isinstance(definitions := moved.get("$defs", {}), dict):
        return root
    whole = {k: v for k, v in moved.items() if k not in (*DEFINITIONS, "$id", "$schema")}
    return moved | {"$defs": definitions | {ALL_ARGUMENTS: whole}}


def on_its_own(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Give one argument's schema the definitions, if it refers to any."""
    if '"$ref"' not in dumps(schema):
        return schema
    return schema | {name: root[name] for name in DEFINITIONS if name in root}


def choices_of(schema: dict[str, Any]) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def types_of(schema: dict[str, Any]) -> list[str]:
    """Return the JSON types of one alternative. None means any."""
    if choices := choices_of(schema):
        return [JSON_TYPES.get(type(each), ("string",))[0] for each in choices]
    given = schema.get("type", [])
    return [
        each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)
    ]


def argument_types(functions: list[Function]) -> ArgumentTypes:
    """List the arguments that may be strings: with no quotes, "1" reads like a number."""
    listed: ArgumentTypes = {}
    for function in functions:
        root = function.parameters or {}
        for key, schema in properties_of(root)[0].items():
            types = {kind for each in alternatives(schema, root) for kind in types_of(each)}
            if "string" in types:
                listed.setdefault(function.name, {})[key] = sorted(types)
    return listed


def _referred(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            root = root[int(name) if isinstance(root, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
    return root


def _redirected(value: Any) -> Any:
    pace()
    if isinstance(value, list):
        return [_redirected(each) for each in value]
    if not isinstance(value, dict):
        return value
    copy = {name: _redirected(each) for name, each in value.items()}
    if isinstance(reference := value.get("$ref"), str):
        base, first, *_ = f"{reference}/".split("/")
        if base == "#" and first not in DEFINITIONS:
            copy["$ref"] = f"#/$defs/{ALL_ARGUMENTS}{reference[1:]}"
    return copy
