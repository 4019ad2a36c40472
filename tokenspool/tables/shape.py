"""Where a table is in its file: what the user says of that, and what was found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenspool.errors import StartError

# No text has it, so a whole line is one cell.
NO_SEPARATOR = "\0"
SEPARATORS_BY_NAME = {
    "comma": ",",
    "semicolon": ";",
    "tab": "\t",
    "\\t": "\t",
    "pipe": "|",
    "none": NO_SEPARATOR,
}
NO_HEADER = 0
MAX_HEADER_ROW = 1000


@dataclass(frozen=True)
class Hints:
    """What the user says of a file. Each is detected if it is None."""

    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    separator: str | None = None  # a character, or its name
    header_row: int | None = None


class TopRow(NamedTuple):
    """One of a table's first rows that are not blank."""

    number: int  # as a spreadsheet counts it
    cells: Sequence[Any]


@dataclass(frozen=True)
class Shape:
    """How a file is read. What its kind of file leaves no choice about is empty."""

    sheet: str | None = None
    sheets: Sequence[str] = ()
    separator: str | None = None
    # None, although there are rows in `top`, means that it is in doubt.
    header_row: int | None = None
    top: Sequence[TopRow] = ()


def separator_named(name: str) -> str:
    separator = SEPARATORS_BY_NAME.get(name.lower(), name)
    if len(separator) != 1 or separator.isalnum() or separator in '"\r\n':
        raise StartError(f"--separator: {name!r} is not one sign such as ';', or tab or none")
    return separator
