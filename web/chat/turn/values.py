"""Reading arguments that are not written as JSON: bare values, and a response template's kinds.

transformers defines the content parsers and the `transform`; the API cannot import it.
"""

import ast
import json
from collections.abc import Callable
from typing import Any

import regex

from tokenspool.tasks.jobs.view import ArgumentTypes

UNREADABLE = (
    ValueError,
    SyntaxError,
    TypeError,
    LookupError,
    AttributeError,
    RecursionError,
    MemoryError,
    regex.error,
)
JSON_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
}
CONSTANTS = {"true": True, "false": False, "null": None}
NAMED_CALL = {"name": "{name}", "arguments": "{content}"}


def typed(text: str, allowed: list[str]) -> Any:
    """Read an unquoted value as JSON if its type is `allowed`, and otherwise as a string."""
    for read in (json.loads, ast.literal_eval):
        try:
            value = json.loads(_as_json(read(text.strip())))
        except UNREADABLE:
            continue
        if not allowed or set(allowed).intersection(JSON_TYPES.get(type(value), ())):
            return value
    return text


def decode_calls(
    text: str, decoder: dict[str, Any], captures: dict[str, str], types: ArgumentTypes
) -> list[tuple[str, str]]:
    """Return the name and JSON arguments of each call in the text, or none if it is unreadable."""
    try:
        kind = decoder.get("content", "text")
        content = CONTENT_PARSERS[kind](text, decoder.get("content_args", {}))
        scopes = content if decoder.get("transform_each") else [{"content": content}]
        transform = decoder.get("transform", NAMED_CALL if "name" in captures else "{content}")
        made = [_transform(transform, captures | scope) for scope in scopes]
        calls = [call for each in made for call in (each if isinstance(each, list) else [each])]
        has_types = kind in ("json", "python-call-list")
        return [_call(call.get("function", call), None if has_types else types) for call in calls]
    except UNREADABLE:
        return []


def _call(function: dict[str, Any], types: ArgumentTypes | None) -> tuple[str, str]:
    name, given = function["name"].strip(), function.get("arguments") or {}
    arguments = {**(json.loads(given) if isinstance(given, str) else given)}
    for key, value in arguments.items():
        if types is not None and isinstance(value, str):
            arguments[key] = typed(value, types.get(name, {}).get(key, []))
    return name, _as_json(arguments)


def _as_json(value: Any) -> str:
    """Write a value as JSON. It raises for what JSON or UTF-8 cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _transform(shape: Any, scope: Any) -> Any:
    if isinstance(shape, dict):
        return {key: _transform(each, scope) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_transform(each, scope) for each in shape]
    if not (isinstance(shape, str) and regex.fullmatch(r"\{[\w.]+\}", shape)):
        return shape
    for key in shape[1:-1].split("."):
        scope = scope[key]
    return scope


def _text(text: str, options: dict[str, Any]) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: dict[str, Any]) -> Any:
    strings = [
        f"{regex.escape(start)}(?P<string>.*?){regex.escape(end)}"
        for start, end in options.get("string_delims", ())
    ]
    keys = [r'(?<=[{,])\s*(?P<string>[^\s"{}\[\],:<]++)\s*(?=:)'] * bool(
        options.get("unquoted_keys")
    )

    def quote(match: regex.Match[str]) -> str:
        string = match.groupdict().get("string")
        return match[0] if string is None else json.dumps(string)

    pattern = "|".join([*strings, r'"(?:\\.|[^"\\])*+"', *keys])
    try:
        return json.loads(regex.sub(pattern, quote, text, flags=regex.DOTALL))
    except ValueError:
        if options.get("allow_non_json"):
            return _text(text, options)
        raise


def _value(text: str, parser: dict[str, Any] | None) -> Any:
    return (
        CONTENT_PARSERS[parser.get("name", "text")](text, parser.get("args", {}))
        if parser
        else text
    )


def _xml_inline(text: str, options: dict[str, Any]) -> dict[str, Any]:
    by, values = options.get("value_parser_by"), dict[str, list[Any]]()
    for match in regex.finditer(options["tag_pattern"], text, regex.DOTALL):
        parser = by and by["parsers"].get(match[by["group"]])
        value = _value(match["value"], parser or options.get("value_parser"))
        values.setdefault(match["key"], []).append(value)
    merges = options.get("merge_duplicates")
    return {key: each if merges and each[1:] else each[-1] for key, each in values.items()}


def _kv_lines(text: str, options: dict[str, Any]) -> dict[str, Any]:
    lines = text.split(options.get("line_sep", "\n"))
    pairs = [line.partition(options.get("kv_sep", ":")) for line in lines]
    return {
        _text(key, options): _value(_text(value, options), options.get("value_parser"))
        for key, separator, value in pairs
        if separator
    }


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(CONSTANTS[node.id])


def _python_call_list(text: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    calls = []
    listed: Any = ast.parse(text.strip(), mode="eval").body
    for call in listed.elts:
        if call.args:
            raise ValueError("A positional argument has no name.")
        arguments = {
            k.arg: ast.literal_eval(_JsonConstants().visit(k.value)) for k in call.keywords
        }
        calls.append({"name": ast.unparse(call.func).replace(" ", ""), "arguments": arguments})
    return calls


CONTENT_PARSERS: dict[str, Callable[[str, dict[str, Any]], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _xml_inline,
    "kv-lines": _kv_lines,
    "python-call-list": _python_call_list,
}
