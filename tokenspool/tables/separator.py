"""Telling from the first lines of a text what separates its cells."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tokenspool.tables.records import Dialect, QuoteError, Record, quoted_records
from tokenspool.tables.shape import NO_SEPARATOR, Hints, TopRow, separator_named
from tokenspool.tables.template import Template
from tokenspool.tables.text import TextFile
from tokenspool.tables.top import find_header, top_of

# Where two fit equally well, the first is taken, since text has it less often.
SEPARATORS = "\t;|,"
SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]+', re.IGNORECASE)
QUOTED = re.compile(r'"[^"]*"')
MAX_LINES_SAMPLED = 5000


class Sample:
    """A text's first rows, as one separator splits them."""

    def __init__(self, text: TextFile, separator: str, template: Template, header_row: int | None):
        self.separator = separator
        # A spreadsheet does not show the line that names the separator.
        self.first_number = 0 if _sep_line(text) else 1
        self.records: dict[int, Record] = {}
        self.top = top_of(self._rows(text), header_row)
        self.found = find_header(self.top, template, header_row)
        number, heads = self.found.row
        self._is_header_given = bool(header_row)
        self.has_columns = not template.missing_from(heads)
        self._is_header_first = bool(self.top) and self.top[0].number == number
        table = [self.records[row.number] for row in self.top if row.number >= number]
        first = table[0] if table else Record(0, [], [])
        spaces = QUOTED.sub("x", "".join(first.lines)).count(f"{separator} ")
        self.dialect = Dialect(separator, is_spaced=0 < len(first.cells) - 1 <= spaces)
        # Of the rows below the header: how many cells each has, and how many have as many as it.
        self._lengths = [len(row.cells) for row in self.top if row.number > number]
        self._even = self._lengths.count(len(heads))

    @property
    def merit(self) -> tuple[int, ...]:
        """Rank the separator. A table without a flaw counts for more than a column's name."""
        flawless_rows = self._even if self._is_flawless else 0
        return (
            flawless_rows,
            self.has_columns,
            self.found.is_sure,
            self._even,
            -self.found.row.number,
        )

    @property
    def is_split(self) -> bool:
        """Tell whether the separator makes columns, and is not a sign within a lone column."""
        if len(self.found.row.cells) < 2:
            return False
        # In prose, a space follows a comma or a semicolon.
        may_be_prose = self.separator in ",;" and self.dialect.is_spaced
        if self.has_columns:
            return not may_be_prose or self._is_header_first or self._are_most(self._even)
        if may_be_prose and not (self.found.is_above_numbers or self._is_header_given):
            return False
        return self._are_most(sum(length > 1 for length in self._lengths))

    @property
    def is_plainly_a_table(self) -> bool:
        """Tell whether this is a table, in a file where each line might be a prompt.

        A sentence may have a column's name between commas, so the lines below must fit too. Only
        tabs, with which a spreadsheet saves text, are believed below a title.
        """
        has_tabs = self.separator == "\t"
        if self.has_columns and self._is_header_first:
            return self._are_most(self._even) or has_tabs
        is_table = self.is_split and self._is_flawless and self._even > 0
        return is_table and (self._is_header_first or has_tabs)

    @property
    def _is_flawless(self) -> bool:
        return self.found.is_sure and self._even == len(self._lengths)

    def _are_most(self, rows: int) -> bool:
        return 2 * rows > len(self._lengths)

    def _rows(self, text: TextFile) -> Iterator[TopRow]:
        lines = islice(text, MAX_LINES_SAMPLED)
        records = quoted_records(lines, text.name, Dialect(self.separator), is_strict=False)
        with suppress(QuoteError):
            for number, record in enumerate(records, self.first_number):
                if number:
                    self.records[number] = record
                    yield TopRow(number, record.cells)


def sample_of(text: TextFile, template: Template, hints: Hints) -> Sample:
    """Split a text by the separator that the user or the file names, or else by the best."""
    if named := separator_named(hints.separator) if hints.separator else _sep_line(text):
        return Sample(text, named, template, hints.header_row)
    whole, *others = (
        Sample(text, each, template, hints.header_row) for each in NO_SEPARATOR + SEPARATORS
    )
    split = [each for each in others if each.is_split and each.has_columns >= whole.has_columns]
    return max(split, key=lambda each: each.merit, default=whole)


def is_within_cell(text: TextFile, line: int) -> bool:
    """Tell whether a quoted cell runs on from this line near the top to the next."""
    return any(
        record.line <= line < record.line + len(record.lines) - 1
        for separator in SEPARATORS
        for record in Sample(text, separator, Template(), None).records.values()
    )


def _sep_line(text: TextFile) -> str | None:
    found = SEP_LINE.fullmatch(next(iter(text), ""))
    return found[1] if found else None
