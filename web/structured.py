"""Structured output: from a response format to a grammar that llguidance is known to take."""

import json
from typing import Annotated, Any, Literal

import gevent
from llguidance import LLMatcher, LLParserLimits
from pydantic import AfterValidator, Field

from tasks.errors import first_line
from web.body import size_as_json
from web.errors import invalid
from web.fields import Strict

SCHEMA_BYTES = 2**20
ANY_OBJECT = {"type": "object"}
# With free whitespace, a small model can fill its whole answer with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _within_size(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := size_as_json(schema)) > SCHEMA_BYTES:
        raise ValueError(f"It is {size:,} bytes as JSON, and the limit is {SCHEMA_BYTES:,}")
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(_within_size)]


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: JsonSchema | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way.")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


def schema_of(
    kind: str, named: NamedSchema | None, param: str = "response_format.json_schema"
) -> dict[str, Any] | None:
    """None stands for free text."""
    if kind != "json_schema":
        return ANY_OBJECT if kind == "json_object" else None
    if not named or named.definition is None:
        raise invalid(f"{param}.schema", f"{param}.schema is needed with the type json_schema.")
    return named.definition


def asked_schema(asked: ResponseFormat | None) -> dict[str, Any] | None:
    return schema_of(asked.type, asked.json_schema) if asked else None


def json_rule(schema: dict[str, Any]) -> str:
    """The schema as the right side of a Lark rule."""
    return f"%json {json.dumps(schema | {'x-guidance': LAYOUT})}"


def format_grammar(asked: ResponseFormat | None) -> str | None:
    schema = asked_schema(asked)
    return None if schema is None else checked(f"start: {json_rule(schema)}", "response_format")


def checked(lark: str, param: str) -> str:
    """Compiling can take a second, so it is kept off the thread that serves the streams."""
    grammar = LLMatcher.grammar_from_lark(lark)

    def compile_it() -> str:
        try:
            return LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))
        except ValueError as error:
            return str(error)

    if fault := gevent.get_hub().threadpool.apply(compile_it):
        reason = first_line(ValueError(fault))[:300]
        raise invalid(param, f"{param}: the schema cannot be enforced: {reason}", "invalid_schema")
    return grammar
