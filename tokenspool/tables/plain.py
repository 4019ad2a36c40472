"""Rows from text that a person typed: a prompt a line, or a Markdown table."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from tokenspool.errors import StartError
from tokenspool.tables.header import Header
from tokenspool.tables.rows import Note, Places, Row, Source
from tokenspool.tables.shape import NO_HEADER, NO_SEPARATOR, Shape, TopRow
from tokenspool.tables.template import DEFAULT_COLUMN, Template
from tokenspool.tables.text import TextFile
from tokenspool.tables.top import MAX_TOP_ROWS, Found, is_blank, top_of

RULE = re.compile(r"[:\s]*-+[:\s]*")
BAR = re.compile(r"(?<!\\)\|")
BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)


class Lines(Source):
    def __init__(self, text: TextFile, template: Template):
        self.columns = {DEFAULT_COLUMN: None}
        self._text, self._template = text, template
        top = top_of((TopRow(number, [line]) for number, line in enumerate(text, 1)), None)
        self.shape = Shape(separator=NO_SEPARATOR, header_row=NO_HEADER, top=top)

    def rows(self) -> Iterator[Row]:
        self._template.require(self.columns, self._text.name)
        chosen = self._template.choose(self.columns, self._text.name)
        for number, line in enumerate(self._text, 1):
            if line.strip():
                row = Row(number, f"line {number}", {DEFAULT_COLUMN: line.rstrip("\r\n")})
                yield self._template.fill(row, chosen)


class MarkdownTable(Source):
    def __init__(self, text: TextFile, template: Template, note: Note, header_line: int):
        super().__init__()
        self._text, self._template, self._note = text, template, note
        self._header_line = header_line
        heads = [cell.strip("*`") for cell in _cells(next(islice(text, header_line - 1, None)))]
        row = TopRow(header_line, heads)
        self._header = Header(Found(row), [row])

    def rows(self) -> Iterator[Row]:
        header, outside = self._header, Places()
        chosen = header.choose(self._template, self._text.name, self._note)
        for number, line in enumerate(self._text, 1):
            cells, place = _cells(line), f"line {number}"
            if number == self._header_line or _is_rule(line) or is_blank(cells):
                continue
            if number < self._header_line or not BAR.search(line):
                outside.add(place)
            elif not is_blank(cells[len(header.heads) :]):
                raise StartError(
                    f"{self._text.name}, {place}: it has {len(cells)} cells, and the header"
                    f" {len(header.heads)}. Within a cell, write a bar as \\|."
                )
            elif not header.is_repeated_by(cells):
                yield self._template.fill(Row(number, place, header.label(cells)), chosen)
        self.columns = dict.fromkeys(header.names.values())
        if outside:
            self._note(f"What is outside the Markdown table is left out: {outside}.")


def markdown_header(text: TextFile) -> int | None:
    """Return the line of a Markdown table's header, if one starts near the top."""
    for number, (above, line) in enumerate(pairwise(islice(text, MAX_TOP_ROWS)), 1):
        if _is_rule(line) and BAR.search(above) and len(_cells(above)) == len(_cells(line)):
            return number
    return None


def _is_rule(line: str) -> bool:
    return "|" in line and all(map(RULE.fullmatch, _cells(line)))


def _cells(line: str) -> list[str]:
    cells = BAR.split(line.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [BREAK.sub("\n", cell.strip().replace("\\|", "|")) for cell in cells]
