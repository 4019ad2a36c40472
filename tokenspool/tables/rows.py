"""An input's rows, and their cells as text."""

import datetime
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tokenspool.tables.shape import Shape

# Takes one line for the user: something that was assumed, or that cannot be kept.
Note = Callable[[str], None]

MAX_PLACES_SHOWN = 5


@dataclass(slots=True)
class Row:
    number: int  # as a spreadsheet counts it; in other files its line, or its place in an array
    place: str  # for messages: "line 3" or "row 3"
    columns: dict[str, Any]
    # Either a prompt, which is empty in a row that is to be skipped, or a whole request.
    prompt: str = ""
    body: dict[str, Any] | None = None
    url: str = "/v1/jobs"
    # The template's fields that are empty in a row that still has a prompt.
    gaps: Sequence[str] = ()
    # What a spreadsheet shows where that is not the cell's value: a format, or a merged cell.
    shown: dict[str, str] = field(default_factory=dict)
    images: Sequence[str] = ()  # as its cells name them. With one, the prompt may be empty.

    def values(self) -> dict[str, Any]:
        """Return the cells with their types, but as shown where they are merged or zero-padded."""
        return self.columns | {
            name: text
            for name, text in self.shown.items()
            if self.columns[name] is None or re.match(r"0\d[\d -]*$", text)
        }


class Source(ABC):
    """An input. Its rows can be read any number of times, and are not kept."""

    # Of a workbook: the suffix under which it can be written back whole.
    workbook_suffix: str | None = None
    shape = Shape()

    def __init__(self) -> None:
        # In their order. They are all known once the rows have been read.
        self.columns: dict[str, Any] = {}

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...


class Places:
    """Counts the places where something holds, and names the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[str] = []

    def add(self, place: str) -> None:
        self.count += 1
        if self.count <= MAX_PLACES_SHOWN:
            self._first.append(place)

    def __bool__(self) -> bool:
        return bool(self.count)

    def __str__(self) -> str:
        more = self.count - len(self._first)
        return ", ".join(self._first) + (f" and {more:,} more" if more else "")


@lru_cache(4096)
def folded(name: str) -> str:
    """Normalise a name, ignoring case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float):
        # As many digits as a spreadsheet shows, so that 0.1 + 0.2 is 0.3.
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def unused(name: str, taken: Iterable[str]) -> str:
    """Return the name, with a number after it if it is taken in any letter case."""
    names, free, number = {each.casefold() for each in taken}, name, 1
    while free.casefold() in names:
        number += 1
        free = f"{name}_{number}"
    return free
