"""Telling from a table's first rows which of them is its header."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, IntEnum, auto
from itertools import islice, takewhile
from statistics import mode
from typing import Any, NamedTuple

from tokenspool.tables.rows import as_text
from tokenspool.tables.shape import NO_HEADER, TopRow
from tokenspool.tables.template import Template

MAX_TOP_ROWS = 50
MAX_CELLS_COMPARED = 100
# Also a sum of money, a date or a time.
NUMBER = re.compile(r"[-+$€£( ]*\d[-+$€£) \d.,:/%TZ]*")
# Up to three words, which do not end as a sentence does.
NAME = re.compile(r"(?=.{1,40}$)(\S+ ){0,2}\S*[^\s.?!\u3002\uff01\uff1f]")


class Kind(Enum):
    NUMBER = auto()
    NAME = auto()
    PROSE = auto()


class Evidence(IntEnum):
    """What shows that a row is a header."""

    NONE = 0
    NAMES_ABOVE_PROSE = 1
    TEXT_ABOVE_NUMBERS = 2


class Found(NamedTuple):
    row: TopRow
    is_sure: bool = True
    is_above_numbers: bool = False


def top_of(rows: Iterable[TopRow], header_row: int | None) -> list[TopRow]:
    """Take the first rows, which reach past a header that the user names."""
    filled = (row for row in rows if not is_blank(row.cells))
    return list(islice(filled, MAX_TOP_ROWS + (header_row or 0)))


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(as_text(cell).strip() for cell in cells)


def find_header(top: Sequence[TopRow], template: Template, given: int | None) -> Found:
    """Return the row that the user names, or that has the template's columns, or the likeliest."""
    if given == NO_HEADER or not top:
        return Found(TopRow(NO_HEADER, [""] * mode([len(row.cells) for row in top] or [0])))
    if given:
        return Found(next((row for row in top if row.number == given), TopRow(given, [])))
    grid = _Grid(top)
    named = [i for i, row in enumerate(top) if not template.missing_from(row.cells)]
    # A cell of data, or a title, may be the very word that heads a column.
    if named := [i for i in named if not grid.is_amid_data(i)]:
        return Found(top[next((i for i in named if grid.width(i) > 1), named[0])])
    return grid.likeliest_header()


class _Grid:
    """The kinds of the cells that are filled, by row and column."""

    def __init__(self, top: Sequence[TopRow]):
        self._top = top
        self._kinds = [_kinds(row.cells) for row in top]

    def width(self, i: int) -> int:
        return len(self._kinds[i])

    def is_amid_data(self, i: int) -> bool:
        """Tell whether nothing marks a row out from those above it, which are no narrower."""
        if i == 1 and self.width(0) == 1:
            return False  # A lone cell at the top is a title.
        above = (j - 1 for j in takewhile(self._follows, range(i, 0, -1)))
        return any(self.width(j) >= self.width(i) for j in above) and not self._evidence(i)

    def likeliest_header(self) -> Found:
        """Choose among the rows down to the first that fills the table's columns.

        Those above that one are titles, or a header that leaves a column without a heading.
        """
        counts = Counter(column for kinds in self._kinds for column in kinds)
        usual = {column for column, count in counts.items() if 2 * count > len(self._top)}
        first_full = next((i for i, kinds in enumerate(self._kinds) if usual <= kinds.keys()), 0)
        evidence = [self._evidence(i) for i in range(len(self._top))]
        i = max(range(first_full + 1), key=lambda i: (bool(evidence[i]), self.width(i)))
        if evidence[i] != Evidence.NAMES_ABOVE_PROSE:
            return Found(
                self._top[i], is_sure=bool(evidence[i]), is_above_numbers=bool(evidence[i])
            )
        # A short prompt looks like a name, and so does a title.
        has_rival = (self._follows(i) and evidence[i - 1]) or max(evidence) > evidence[i]
        return Found(self._top[i], len(usual) > 1 and self._follows(i + 1) and not has_rival)

    def _follows(self, i: int) -> bool:
        """Tell whether a row has another directly above it."""
        return i > 0 and self._top[i - 1].number == self._top[i].number - 1

    def _evidence(self, i: int) -> Evidence:
        own = self._kinds[i]
        if Kind.NUMBER in own.values():
            return Evidence.NONE
        below: dict[int, list[Kind]] = {}
        for kinds in self._kinds[i + 1 :]:
            for column, kind in kinds.items():
                below.setdefault(column, []).append(kind)
        if any(set(below.get(column, ())) == {Kind.NUMBER} for column in own):
            return Evidence.TEXT_ABOVE_NUMBERS
        has_prose = any(2 * kinds.count(Kind.NAME) <= len(kinds) for kinds in below.values())
        is_names = set(own.values()) == {Kind.NAME}
        return Evidence.NAMES_ABOVE_PROSE if is_names and has_prose else Evidence.NONE


def _kinds(cells: Sequence[Any]) -> dict[int, Kind]:
    filled = ((i, text) for i, cell in enumerate(cells) if (text := as_text(cell).strip()))
    return {i: _kind(text) for i, text in islice(filled, MAX_CELLS_COMPARED)}


def _kind(text: str) -> Kind:
    if NUMBER.fullmatch(text):
        return Kind.NUMBER
    return Kind.NAME if NAME.fullmatch(text) else Kind.PROSE
