"""Checking finished JSON against a whole schema. As a program, it checks the pairs on its input."""

import contextlib
import json
import sys
from typing import Any

import jsonschema_rs

from tokenspool.tasks import confined
from tokenspool.tasks.grammars.notes import UNQUOTED, UnquotedString

# Generators mix drafts, whatever `$schema` says. The first that can read a schema is used.
DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft201909Validator,
    jsonschema_rs.Draft4Validator,
)
MAX_MESSAGE_CHARACTERS = 300


def validator_for(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Make a validator that fetches nothing, or raise a ValueError that says why it cannot be."""
    own = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    faults = []
    for draft in DRAFTS:
        try:
            return draft(own, validate_formats=True, offline=True, mask="the value")
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            faults.append(str(error))
            own = _with_old_tuples(own)
    raise ValueError(faults[0].partition("\n")[0])


def first_violation(pairs: list[tuple[dict[str, Any], str]]) -> str:
    """Say how the first text that breaks its schema does so, or return an empty string."""
    for schema, text in pairs:
        try:
            validator = validator_for(schema)
            validator.validate(_value(text, schema.get(UNQUOTED), validator))
        except jsonschema_rs.ValidationError as error:
            place = "".join(f"/{step}" for step in error.instance_path)
            return f"at #{place}, {error.message}"[:MAX_MESSAGE_CHARACTERS]
        except ValueError as error:
            return str(error)[:MAX_MESSAGE_CHARACTERS]
    return ""


def _with_old_tuples(value: Any) -> Any:
    """Write each `prefixItems` as the older drafts do, which would pass over it."""
    if isinstance(value, list):
        return [_with_old_tuples(each) for each in value]
    if not isinstance(value, dict):
        return value
    is_tuple = isinstance(value.get("prefixItems"), list)
    names = {"prefixItems": "items", "items": "additionalItems"} if is_tuple else {}
    return {names.get(name, name): _with_old_tuples(each) for name, each in value.items()}


def _value(text: str, unquoted: dict[str, Any] | None, validator: jsonschema_rs.Validator) -> Any:
    if not unquoted:
        return json.loads(text, parse_float=_finite)
    text = UnquotedString(**unquoted).value_in(text)
    # With no quotes, 1 and null may be meant as JSON.
    with contextlib.suppress(ValueError):
        if not isinstance(other := json.loads(text), str) and validator.is_valid(other):
            return other
    return text


def _finite(number: str) -> float:
    """Read 1e999, which JSON allows, as the largest float. Infinity would be no number."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


if __name__ == "__main__":
    confined.serve(first_violation)
