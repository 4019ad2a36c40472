"""Structured output: from a response format to a grammar that llguidance is known to take."""

import hashlib
import json
from typing import Annotated, Any, Literal

from flask import has_request_context
from pydantic import Field

from tokenspool.tasks import confined
from tokenspool.tasks.grammars.notes import UnquotedString
from tokenspool.tasks.pacing import encode_paced
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import Strict, within_bytes
from tokenspool.web.http.services.turns import Turns
from tokenspool.web.submit.intake import refuse_if_at_limit

MAX_SCHEMA_BYTES = 2**20
ANY_OBJECT: dict[str, Any] = {"type": "object"}
TRIAL = "tokenspool.web.submit.schemas.trial"
# It stands on both sides of a schema in a draft of Lark. Neither JSON nor Lark's strings hold it.
SCHEMA_MARK = "\0"
MAX_CACHED_TRIALS = 4096
MAX_CACHED_CHARACTERS = 32 * 2**20

_tried: dict[tuple[str, bytes], tuple[str, str]] = {}
_trials = Turns(4)


JsonSchema = Annotated[dict[str, Any], within_bytes(MAX_SCHEMA_BYTES)]


class StrictSchema(dict[str, Any]):
    """A schema that the answer must fit in full, even where its grammar is looser."""


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: JsonSchema | None = Field(None, alias="schema")
    strict: bool | None = Field(
        None, description="Fail the job if its answer breaks a keyword that had to be loosened."
    )


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: JsonSchema | None = Field(
        None, alias="schema", description="In place of json_schema.schema, as llama.cpp takes it."
    )
    strict: bool | None = Field(None, description="In place of json_schema.strict.")


def schema_of(
    kind: str, named: NamedSchema | None, param: str = "response_format.json_schema"
) -> dict[str, Any] | None:
    """Return the JSON Schema that a response format asks for, or None for free text."""
    if not named or named.definition is None:
        if kind == "json_schema":
            message = f"{param}.schema is needed with the type json_schema."
            raise invalid(f"{param}.schema", message)
        return ANY_OBJECT if kind == "json_object" else None
    if kind == "text":
        raise invalid(f"{param}.schema", f"{param}.schema needs the type json_schema, not text.")
    schema = (ANY_OBJECT if kind == "json_object" else {}) | named.definition
    return StrictSchema(schema) if named.strict else schema


def asked_schema(asked: ResponseFormat | None) -> dict[str, Any] | None:
    if not asked:
        return None
    named = asked.json_schema or NamedSchema.model_validate({})
    if asked.definition is not None and named.definition not in (None, asked.definition):
        message = "response_format has two schemas. Send only json_schema.schema."
        raise invalid("response_format.schema", message)
    definition = named.definition if asked.definition is None else asked.definition
    merged = {"definition": definition, "strict": named.strict or asked.strict}
    return schema_of(asked.type, named.model_copy(update=merged))


def json_rule(
    schema: dict[str, Any], strict: bool | None = None, name: str = "", key: str | None = None
) -> str:
    """Write a schema as the right side of a Lark rule, for `checked_grammar` to finish.

    For messages, `name` is that of its tool, and `key` the one argument that it is for, if any.
    """
    is_strict = bool(strict) or isinstance(schema, StrictSchema)
    return _marked([schema, is_strict, name, key, None])


def unquoted_rule(
    schema: dict[str, Any], strict: bool | None, name: str, argument: UnquotedString
) -> str:
    """Wrap the rule of a string that is not JSON, so that its schema is named as loosened."""
    return _marked([schema, bool(strict), name, argument.key, argument._asdict()])


def format_grammar(asked: ResponseFormat | None, owner: str) -> str | None:
    if (schema := asked_schema(asked)) is None:
        return None
    return checked_grammar(f"start: {json_rule(schema)}", "response_format", owner)


def checked_grammar(lark: str, param: str, owner: str) -> str:
    """Turn Lark into a grammar that is known to compile, or raise a 400.

    A job that is accepted must not fail on its grammar, nor take a worker down with it. A trial is
    kept for its `owner` alone, since a quick answer would tell another key that it had been sent.
    """
    key = owner, hashlib.sha256(lark.encode()).digest()
    if not (tried := _tried.get(key)):
        with _trials.take(owner):
            if not (tried := _tried.get(key)):
                if has_request_context():  # A batch's lines wait for room instead.
                    refuse_if_at_limit()
                tried = _tried[key] = _try(lark)
                _trim_cache()
    grammar, fault = tried
    if fault:
        raise invalid(param, f"{param}: the schema cannot be enforced: {fault}", "invalid_schema")
    return grammar


def _marked(part: list[Any]) -> str:
    return SCHEMA_MARK + "".join(encode_paced(json.JSONEncoder(), part)) + SCHEMA_MARK


def _try(lark: str) -> tuple[str, str]:
    try:
        grammar, fault = confined.call(TRIAL, lark.split(SCHEMA_MARK))
    except confined.OverLimitError as error:
        return "", f"{error} to compile."
    return grammar, fault


def _trim_cache() -> None:
    size = sum(len(grammar) for grammar, _ in _tried.values())
    while len(_tried) > MAX_CACHED_TRIALS or size > MAX_CACHED_CHARACTERS:
        size -= len(_tried.pop(next(iter(_tried)))[0])
