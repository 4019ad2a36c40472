"""What a person is shown of a table, of its requests and of its answers, cut to a size to read."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import TypedDict

from tokenspool.tables.batch.outcomes import Outcome
from tokenspool.tables.rows import Row, as_text
from tokenspool.tables.shape import NO_SEPARATOR, Shape

MAX_COLUMNS = 500
MAX_CHARACTERS = 2000
MAX_CHARACTERS_PER_FIRST_ROW = 100
# The instructions and the fields' descriptions always fit.
MAX_CHARACTERS_PER_MESSAGE = 20_000
MAX_MESSAGES = 50


class FirstRowJson(TypedDict):
    row: int
    text: str


class SentMessageJson(TypedDict):
    role: str  # or "prompt", for text that goes as it is
    text: str


class SentJson(TypedDict):
    """A row's whole request."""

    images: list[str]
    messages: list[SentMessageJson]
    settings: dict[str, str]


class AnsweredRowJson(TypedDict):
    row: int
    asked: str
    values: list[str]
    error: str | None


def show_columns(columns: Iterable[str]) -> list[str]:
    return [each[:MAX_CHARACTERS] for each in list(columns)[:MAX_COLUMNS] if each]


def show_shape(shape: Shape) -> dict[str, Any]:
    """Say how the file is read, and what else the user may choose."""
    return {
        "sheet": shape.sheet,
        "sheets": show_columns(shape.sheets),
        "separator": "none" if shape.separator == NO_SEPARATOR else shape.separator,
        "header_row": shape.header_row,
        "first_rows": [FirstRowJson(row=row.number, text=_glimpse(row.cells)) for row in shape.top],
    }


def show_sent(row: Row, request: str) -> SentJson:
    body = json.loads(request)
    messages = [_message("prompt", body.pop(name)) for name in ("prompt", "input") if name in body]
    if isinstance(chat := body.get("messages"), list) and len(chat) <= MAX_MESSAGES:
        for each in body.pop("messages"):
            is_plain = isinstance(each, dict) and each.keys() == {"role", "content"}
            role, content = (each["role"], each["content"]) if is_plain else ("message", each)
            messages.append(
                _message(role, row.prompt if row.images and role == "user" else content)
            )
    settings = {name: _cut(value) for name, value in list(body.items())[:MAX_COLUMNS]}
    return {"images": list(row.images), "messages": messages, "settings": settings}


def show_answer(row: Row, request: str, found: Outcome, fields: Sequence[str]) -> AnsweredRowJson:
    parsed = found.parsed if isinstance(found.parsed, dict) else {}
    values = [*map(parsed.get, fields)] if fields else [found.columns.get("output")]
    return {
        "row": row.number,
        "asked": _cut(row.images[0] if row.images else row.prompt or request),
        "values": list(map(_cut, values)),
        "error": found.columns.get("error"),
    }


def _message(role: Any, content: Any) -> SentMessageJson:
    return {"role": _cut(role), "text": _cut(content, MAX_CHARACTERS_PER_MESSAGE)}


def _cut(value: Any, most: int = MAX_CHARACTERS) -> str:
    text = as_text(value)
    return f"{text[:most]}… ({len(text) - most:,} more characters)" if len(text) > most else text


def _glimpse(cells: Sequence[Any]) -> str:
    texts = filter(None, (as_text(cell).strip() for cell in cells))
    return " · ".join(texts)[:MAX_CHARACTERS_PER_FIRST_ROW]
