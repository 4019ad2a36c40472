"""A program that finishes the draft of a grammar on its input, and tries it out."""

import json
from typing import Any

from llguidance import LLMatcher

from tokenspool.tasks import confined
from tokenspool.tasks.grammars.limits import (
    MAX_ALTERNATIVES,
    MAX_NARROW_ALTERNATIVES,
    parser_limits,
)
from tokenspool.tasks.grammars.notes import ALL_ARGUMENTS, UNQUOTED, GrammarNotes, UnquotedString
from tokenspool.tasks.grammars.validation import validator_for
from tokenspool.web.submit.schemas.document import below
from tokenspool.web.submit.schemas.probe import as_lark, fault_in, reason_of
from tokenspool.web.submit.schemas.rewrite import Rewrite

TRIAL_BYTES = 64
# The formats that a validator knows. Any other only describes a string.
CHECKED_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
)


def finish(parts: list[str]) -> str:
    """Make a grammar, or raise a ValueError. `parts` alternate between Lark and a schema."""
    rules: dict[str, str] = {}
    added: list[str] = []
    loosened: list[str] = []
    checks: dict[str, Any] = {}
    is_wide = has_strict_answer = False
    for number, part in enumerate(dict.fromkeys(parts[1::2])):
        schema, is_strict, name, key, unquoted = json.loads(part)
        has_strict_answer |= is_strict and not name
        schema.pop(UNQUOTED, None)
        try:
            if unquoted:
                argument = UnquotedString(**unquoted)
                rules[part], schema[UNQUOTED] = argument.rule, unquoted
                places = [below("#", keyword) for keyword in argument.keywords]
                needs_check = True
            else:
                rewrite = Rewrite(schema)
                rules[part], places = as_lark(rewrite.schema), list(rewrite.loosened)
                is_wide |= _is_wide(rules[part], rewrite.most_alternatives)
                needs_check = any(map(_can_be_broken, rewrite.loosened.items()))
            if is_strict and needs_check:
                validator_for(schema)
                rule = f"checked_json_{number}"
                added.append(f"\n{rule}[capture]: {rules[part]}")
                rules[part], checks[rule] = rule, schema
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if name else str(error)) from None
        loosened += [name + _among_arguments(place, key) for place in places]
    lark = "".join([rules[part] if n % 2 else part for n, part in enumerate(parts)] + added)
    if fault := LLMatcher.validate_grammar(lark, limits=parser_limits(is_wide)):
        raise ValueError(reason_of(fault))
    notes = GrammarNotes(list(dict.fromkeys(loosened)), checks, is_wide, has_strict_answer)
    return notes.attach(lark)


def _among_arguments(place: str, key: str | None) -> str:
    """Turn a place in the schema of the argument `key` into one in that of its tool."""
    if place.startswith(whole := below("#", "$defs", ALL_ARGUMENTS)):
        return f"#{place.removeprefix(whole)}"
    if key is None or place.startswith(("#/$defs/", "#/definitions/")):
        return place
    return below("#", "properties", key) + place[1:]


def _is_wide(rule: str, alternatives: int) -> bool:
    """Try a schema's rule, and tell whether it needs the wider limits."""
    if alternatives > MAX_ALTERNATIVES:
        raise ValueError(
            f"it has {alternatives:,} optional properties or branches in one place,"
            f" and the limit is {MAX_ALTERNATIVES:,}"
        )
    lark = f"start: {rule}"
    if alternatives <= MAX_NARROW_ALTERNATIVES and not fault_in(lark, steps=TRIAL_BYTES):
        return False
    if fault := fault_in(lark, is_wide=True, steps=TRIAL_BYTES):
        raise ValueError(fault)
    return True


def _can_be_broken(loosened: tuple[str, Any]) -> bool:
    place, value = loosened
    return not place.endswith("/format") or value in CHECKED_FORMATS


def _answer(parts: list[str]) -> tuple[str, str]:
    try:
        return finish(parts), ""
    except ValueError as error:
        return "", str(error)


if __name__ == "__main__":
    confined.serve(_answer)
