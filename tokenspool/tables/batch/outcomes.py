"""What became of a row, as the columns that go beside its own."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tokenspool.errors import reword_advice
from tokenspool.tables.rows import unused
from tokenspool.tables.writer import JSON_SUFFIXES

COLUMNS = ("output", "status", "finish_reason", "error", "prompt_tokens", "completion_tokens")
AT_LIMIT = "It reached the token limit. A higher --max-tokens runs only such rows again."
BROKEN_JSON = "Its JSON ended early. Does --stop end it?"


class Entry(NamedTuple):
    """A row, and its answer if it has one."""

    n: int  # counted from 0, where `number` is the one that the user sees
    number: int
    place: str
    has_prompt: bool
    wants_json: bool
    answer: dict[str, Any] | None


class Outcome(NamedTuple):
    # Its status, except that text which the token limit ended is cut_short too.
    kind: str
    columns: dict[str, Any]
    parsed: Any = None  # the answer, if it is JSON


def outcome(entry: Entry) -> Outcome:
    """Judge a row. Text that is cut short is of use, so its status is completed. JSON is not."""
    if not (answer := entry.answer):
        status = "pending" if entry.has_prompt else "skipped"
        return Outcome(status, {"status": status})
    if "error" in answer:
        return Outcome("failed", {"status": "failed", "error": reword_advice(answer["error"])})
    is_at_limit, parsed, is_whole = answer["finish_reason"] == "length", None, True
    if "tool_calls" in answer:
        is_whole = not any(isinstance(call["arguments"], str) for call in answer["tool_calls"])
    elif entry.wants_json:
        try:
            parsed = json.loads(answer["output"])
            # More digits might have followed a bare number.
            is_whole = not is_at_limit or not isinstance(parsed, int | float)
            is_at_limit &= "choice_2" in answer
        except (ValueError, RecursionError):
            is_whole = False
    if not is_whole:
        error = AT_LIMIT if answer["finish_reason"] == "length" else BROKEN_JSON
        return Outcome("cut_short", answer | {"status": "cut_short", "error": error})
    kind = "cut_short" if is_at_limit else "completed"
    return Outcome(kind, answer | {"status": "completed"}, parsed)


class Columns:
    """The added columns: the schema's fields, the usual ones, and those that some answers need."""

    def __init__(self, own: Iterable[str], fields: Sequence[str], extras: set[str], suffix: str):
        extras = extras if suffix in JSON_SUFFIXES else extras - {"response"}
        self._fields = fields
        self._ours = [*COLUMNS, *sorted(extras, key=lambda name: (name[0], len(name), name))]
        taken = list(own)
        self.names: list[str] = []
        for name in (*fields, *self._ours):
            self.names.append(unused(name, [*taken, *self.names]))

    def values(self, found: Outcome) -> list[Any]:
        parsed = found.parsed if isinstance(found.parsed, dict) else {}
        return [*map(parsed.get, self._fields), *map(found.columns.get, self._ours)]
