"""Splitting the lines of CSV into cells, by its rules or as a person typed them."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenspool.errors import StartError
from tokenspool.tables.shape import NO_SEPARATOR
from tokenspool.tables.text import plain

# So that a quote which is never closed does not take a whole large file into memory.
MAX_CHARACTERS_PER_CELL = 2**24
# Up to the first quote that is not doubled.
WITHIN_QUOTES = re.compile(r'(?:[^"]+|"")*+')


class Dialect(NamedTuple):
    separator: str
    # Whether a space follows each separator, and is no part of the cell.
    is_spaced: bool = True
    # Whether a quote may be text even at the start of a cell.
    is_typed: bool = False

    def looks_like_rows(self, lines: Iterable[str], width: int) -> bool:
        """Tell whether each line of one record has the separators of a whole row."""
        separator = self.separator
        # In prose, a space follows a comma.
        prose = NO_SEPARATOR if self.is_spaced or separator == "\t" else f"{separator} "
        return width > 1 and all(
            # A tab that indents a line separates nothing.
            line.lstrip("\t").count(separator) - line.count(prose) >= width - 1
            for line in lines
            if line.strip()
        )


class Record(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]  # as they stand in the file

    @property
    def is_blank(self) -> bool:
        return not "".join(self.cells).strip()


class QuoteError(StartError):
    def __init__(self, name: str, line: int, cause: str):
        super().__init__(
            f'{name}, line {line}: {cause}. Within a quoted cell, write a quote as "".'
        )


def quoted_records(
    text: Iterable[str], name: str, dialect: Dialect, is_strict: bool = True
) -> Iterator[Record]:
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in text:
            taken.append(line)
            yield plain(line)

    csv.field_size_limit(MAX_CHARACTERS_PER_CELL)
    reader = csv.reader(
        lines(), delimiter=dialect.separator, skipinitialspace=dialect.is_spaced, strict=is_strict
    )
    number = 1
    try:
        for cells in reader:
            yield Record(number, cells, taken.copy())
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        cause = "a quote is not closed, or text follows the closing one"
        if "limit" in str(error):
            cause = (
                f"a quote is not closed, or a cell is over {MAX_CHARACTERS_PER_CELL:,} characters"
            )
        raise QuoteError(name, number, cause) from error


class TypedRecords:
    """Cells as people type them and spreadsheets copy them: in quotes only where that is needed."""

    def __init__(self, text: Iterable[str], name: str, dialect: Dialect, width: int):
        self._lines, self._name, self._dialect, self._width = iter(text), name, dialect, width
        self._ahead = deque[str]()

    def __iter__(self) -> Iterator[Record]:
        number, separator = 1, self._dialect.separator
        while line := self._next_line():
            lines, cells, rest, has_more = [line], [], line.rstrip("\r\n"), separator
            while has_more:
                rest = rest.lstrip(" ") if self._dialect.is_spaced else rest
                enclosed, rest = self._enclosed(rest, lines) or ("", rest)
                cell, has_more, rest = rest.partition(separator)
                cells.append(enclosed + cell)
                # No separator shows whether the next line is a row, or the rest of this one.
                if self._width == 1 and cell.startswith('"') and cell.count('"') % 2:
                    raise QuoteError(self._name, number, "a quote is not closed")
            yield Record(number, cells, lines)
            number += len(lines)

    def _enclosed(self, start: str, lines: list[str]) -> tuple[str, str] | None:
        """Return the cell that quotes enclose here, if they do, and the rest of its last line."""
        if not start.startswith('"'):
            return None
        more = list(self._lines_to_a_quote()) if WITHIN_QUOTES.fullmatch(start, 1) else []
        whole = f"{start[1:]}\n{''.join(map(plain, more))}".removesuffix("\n")
        end = WITHIN_QUOTES.match(whole).end()  # type: ignore[union-attr]
        is_closed = whole[end : end + 2] in ('"', f'"{self._dialect.separator}')
        if more:
            is_needed = not self._dialect.looks_like_rows([*lines, *more], self._width)
        else:
            is_needed = self._width == 1 or '"' in whole[:end]
        if is_closed and is_needed:
            lines += more
            return whole[:end].replace('""', '"'), whole[end + 1 :]
        self._ahead.extendleft(reversed(more))
        return None

    def _lines_to_a_quote(self) -> Iterator[str]:
        size = 0
        while size < MAX_CHARACTERS_PER_CELL and (line := self._next_line()):
            yield line
            size += len(line)
            if not WITHIN_QUOTES.fullmatch(line):
                return

    def _next_line(self) -> str:
        return self._ahead.popleft() if self._ahead else next(self._lines, "")
