"""Rows from CSV, with whichever separator it has."""

import re
from collections.abc import Iterator

from tokenspool.errors import StartError
from tokenspool.tables.header import Header
from tokenspool.tables.records import QuoteError, Record, TypedRecords, quoted_records
from tokenspool.tables.rows import Note, Places, Row, Source
from tokenspool.tables.separator import Sample
from tokenspool.tables.shape import NO_SEPARATOR, Shape
from tokenspool.tables.template import Template
from tokenspool.tables.text import TextFile

DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


class Delimited(Source):
    def __init__(
        self, text: TextFile, sample: Sample, template: Template, note: Note, is_strict: bool
    ):
        """With `is_strict`, valid quoting is never doubted."""
        super().__init__()
        if not sample.top:
            raise StartError(f"{text.name} has no prompts")
        self._text, self._template, self._note = text, template, note
        self._first_number = sample.first_number
        self.header, self.dialect = Header(sample.found, sample.top), sample.dialect
        self.shape = Shape(
            separator=sample.separator, header_row=self.header.sure_number, top=sample.top
        )
        self.has_decimal_commas = False
        # Text with tabs, or in a lone column, has no need of quotes, so people type it without.
        if sample.separator in ("\t", NO_SEPARATOR) and self._has_stray_quote(is_strict):
            self.dialect = self.dialect._replace(is_typed=True)

    def rows(self) -> Iterator[Row]:
        return (row for _, _, row in self.records() if row)

    def records(self) -> Iterator[tuple[int, Record, Row | None]]:
        """Yield every record with its number, and its row unless it is a title, header or blank."""
        header, width, doubtful = self.header, len(self.header.heads), Places()
        chosen = header.choose(self._template, self._text.name, self._note)
        for number, record in enumerate(self._records(), self._first_number):
            line, cells, lines = record
            if number <= header.number or record.is_blank or header.is_repeated_by(cells):
                yield number, record, None
                continue
            if len(cells) > width and "".join(cells[width:]).strip():
                raise StartError(
                    f"{self._text.name}, line {line}: it has {len(cells)} cells, and the table"
                    f" {width} columns. Put quotes around a cell that has a"
                    f" {self.dialect.separator!r} in it, or name another --separator."
                )
            if len(lines) > 1 and self.dialect.looks_like_rows(lines, width):
                doubtful.add(f"lines {line} to {line + len(lines) - 1}")
            if self.dialect.separator == ";" and not self.has_decimal_commas:
                self.has_decimal_commas = any(map(DECIMAL_COMMA.fullmatch, cells))
            place = f"line {line}" if line == number else f"line {line} (row {number})"
            row = Row(number, place, header.label(cells))
            yield number, record, self._template.fill(row, chosen)
        self.columns = dict.fromkeys(header.names.values())
        if doubtful:
            self._note(
                f"Quotes make one row of what look like several: {doubtful}."
                ' If a quote is text, put its cell in quotes and write it as "".'
            )

    def _records(self) -> Iterator[Record]:
        text = self._text
        if self.dialect.is_typed:
            return iter(TypedRecords(text, text.name, self.dialect, len(self.header.heads)))
        return quoted_records(text, text.name, self.dialect)

    def _has_stray_quote(self, is_strict: bool) -> bool:
        line, width = 1, len(self.header.heads)
        try:
            for line, _, lines in self._records():
                if len(lines) > 1 and not is_strict and self.dialect.looks_like_rows(lines, width):
                    self._note(
                        f"{self._text.name}, line {line}: a quote seems to be text, since the lines"
                        " after it look like rows. If it opens a cell, add --format csv."
                    )
                    return True
                line += len(lines)
        except QuoteError:
            self._note(f"{self._text.name}, line {line}: a quote is taken as text, and is kept.")
            return True
        return False
