"""A workbook as it came, with cells added to one sheet.

A library that loads and saves a workbook drops what it does not know, such as charts, slicers
and formulas' values. So every part is copied as it is, and the cells go into the sheet's XML.
"""

import html
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple
from xml.sax.saxutils import escape, quoteattr

from openpyxl.utils.cell import get_column_letter, range_boundaries
from openpyxl.worksheet.cell_range import CellRange

from tokenspool.errors import StartError
from tokenspool.tables.rows import Note, Source
from tokenspool.tables.shape import NO_HEADER
from tokenspool.tables.xlsx.archive import copy_parts
from tokenspool.tables.xlsx.cells import Fitter, escaped
from tokenspool.tables.xlsx.layout import MAX_COLUMNS, MAX_ROWS, Element
from tokenspool.tables.xlsx.tables import Table
from tokenspool.tables.xlsx.workbook import Workbook

COLUMN_WIDTH = 18
# A row's hint at which columns it has. It is optional, and would be wrong.
SPANS = re.compile(rb"""\sspans=["'][^"']*["']""")
REF = re.compile(rb"""\sref=["']([^"']*)""")
TABLE_REF = re.compile(r"""(<(?:\w+:)?(?:table|autoFilter|sortState)\s[^>]*?\bref=["'])([^"']*)""")
TABLE_COUNT = re.compile(r"""(<(?:\w+:)?tableColumns\s[^>]*?\bcount=["'])(\d+)""")
BOOK = "xl/workbook.xml"
# Up to the last column of its range, and within that the sheet's title.
FILTER_NAME = re.compile(rb"""(_xlnm\._FilterDatabase["'][^>]*>([^<]*)![$A-Z\d]+:\$?)[A-Z]+""")
TABLE_END = re.compile(r"</(\w+:)?tableColumns>")


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Patch:
    def __init__(self, book: Source):
        assert isinstance(book, Workbook)
        self.book, self.layout = book, book.layout
        self.tables = book.tables
        self.first = 1 + max([self.layout.last_column, *(t.area.max_col for t in self.tables)])

    def takes_our_columns(self, area: CellRange) -> bool:
        return (area.min_row, area.max_col) == (self.book.header_row, self.first - 1)

    def can_grow(self, table: Table) -> bool:
        kind = table.root.get("tableType", "worksheet"), table.root.get("headerRowCount", "1")
        return self.takes_our_columns(table.area) and kind == ("worksheet", "1")

    def filter(self) -> CellRange | None:
        found = self.layout.children.get("autoFilter")
        return _area(found.attributes["ref"]) if found and "ref" in found.attributes else None

    def growing_filter(self) -> CellRange | None:
        area = self.filter()
        return area if area and self.takes_our_columns(area) else None

    def with_grown_filter_name(self, names: Sequence[str]) -> dict[str, bytes]:
        """Widen the hidden name that repeats the filter's range, since LibreOffice sorts by it."""
        if not self.growing_filter() or BOOK not in self.book.archive.namelist():
            return {}
        column = get_column_letter(self.first + len(names) - 1).encode()

        def grown(found: re.Match[bytes]) -> bytes:
            title = html.unescape(found[2].decode(errors="replace"))
            is_ours = self.book.title in (title, title[1:-1].replace("''", "'"))
            return found[1] + column if is_ours else found[0]

        return {BOOK: FILTER_NAME.sub(grown, self.book.archive.read(BOOK))}

    def sheet_edits(
        self, xml: bytes, names: Sequence[str], added: Iterator[Sequence[Any]], note: Note
    ) -> list[Edit]:
        fitter, header, last = Fitter(), self.book.header_row, self.first + len(names) - 1
        edits, widest = list[Edit](), last
        if header == NO_HEADER:
            note(
                "The sheet has no header, so the results have none. From column"
                f" {get_column_letter(self.first)}, they are {', '.join(names)}."
            )
        else:
            heads = list(map(escaped, names))
            edits += self._row_edits(xml, header, heads, self.layout.rows[header].style)
        for row, values in zip(self.book.rows(), added, strict=True):
            cells = fitter.fit(values, row.place)
            edits += self._row_edits(xml, row.number, cells)
            widest = max(widest, self.first + len(cells) - 1)
        fitter.report(note)
        if dimension := self.layout.children.get("dimension"):
            size = f"A1:{get_column_letter(widest)}{max(self.layout.rows)}"
            edits += _new_ref(xml, dimension, size)
        if area := self.growing_filter():
            edits += _new_ref(xml, self.layout.children["autoFilter"], _widened(area.coord, last))
        return sorted(edits + self._width_edits(last))

    def grown_table(self, table: Table, names: Sequence[str]) -> bytes:
        xml, last = self.book.archive.read(table.part).decode(), self.first + len(names) - 1
        taken = max(int(each.attrib["id"]) for each in table.root.iterfind(".//{*}tableColumn"))

        def columns(end: re.Match[str]) -> str:
            new = (
                f'<{end[1] or ""}tableColumn id="{number}" name={quoteattr(escaped(name))}/>'
                for number, name in enumerate(names, taken + 1)
            )
            return "".join(new) + end[0]

        xml = TABLE_REF.sub(lambda found: found[1] + _widened(found[2], last), xml)
        xml = TABLE_COUNT.sub(lambda found: f"{found[1]}{int(found[2]) + len(names)}", xml)
        return TABLE_END.sub(columns, xml).encode()

    def _row_edits(
        self, xml: bytes, number: int, values: Sequence[Any], style: str | None = None
    ) -> list[Edit]:
        """Put the values in a row, in place of empty cells that may be there."""
        row, prefix = self.layout.rows[number], self.layout.prefix
        start, end = (
            next((at for column, at in row.tail if column >= least), row.end)
            for least in (self.first, self.first + len(values))
        )
        styled = f" s={quoteattr(style)}" if style else ""
        cells = (
            _cell(prefix, f'r="{get_column_letter(column)}{number}"{styled}', value)
            for column, value in enumerate(values, self.first)
            if value is not None
        )
        edits = [Edit(start, end, "".join(cells))]
        if spans := SPANS.search(xml, row.start, xml.index(b">", row.start)):
            edits.append(Edit(*spans.span(), ""))
        return edits

    def _width_edits(self, last: int) -> list[Edit]:
        """Widen our columns, unless the sheet has a setting for them."""
        layout, prefix = self.layout, self.layout.prefix
        if any(int(each.attributes["max"]) >= self.first for each in layout.column_styles):
            return []
        text = (
            f'<{prefix}col min="{self.first}" max="{last}" width="{COLUMN_WIDTH}" customWidth="1"/>'
        )
        if layout.column_styles:
            return [Edit(layout.ends["cols"], layout.ends["cols"], text)]
        at = layout.children["sheetData"].start
        whole = f"<{prefix}cols>{text}</{prefix}cols>"
        return [] if "cols" in layout.children else [Edit(at, at, whole)]


def check_room(book: Source, added: int, note: Note) -> None:
    """Say what adding so many columns cannot keep, and refuse if they cannot be added."""
    patch = Patch(book)
    name, first, last = patch.book.name, patch.first, patch.first + added - 1
    if last > MAX_COLUMNS:
        raise StartError(
            f"{name} has no room for {added} more columns; a sheet has {MAX_COLUMNS:,}"
        )
    if b"\0" in patch.book.sheet_xml():
        raise StartError(f"{name} holds its sheet in UTF-16. Save it again, or write a .csv file.")
    fixed = [table.area for table in patch.tables if not patch.can_grow(table)]
    fixed += [area for area in [patch.filter()] if area and not patch.takes_our_columns(area)]
    for area in fixed:
        if area.max_row > patch.book.header_row:
            note(
                f"The results start in column {get_column_letter(first)}, outside the table or"
                f" filter {area.coord}. Sorting that will not move them."
            )
    for _, style in patch.layout.column_styles:
        is_ours = int(style["min"]) <= last and int(style["max"]) >= first
        if is_ours and style.get("hidden") in ("1", "true"):
            note(f"The results start in column {get_column_letter(first)}, among hidden columns.")
    if any(part.startswith("_xmlsignatures/") for part in patch.book.archive.namelist()):
        note(f"The digital signature of {name} will not be valid for the results.")


def write_patched(
    file: IO[bytes], book: Source, names: Sequence[str], added: Iterator[Sequence[Any]], note: Note
) -> None:
    patch = Patch(book)
    archive, xml = patch.book.archive, patch.book.sheet_xml()
    pieces, at = [], 0
    for edit in patch.sheet_edits(xml, names, added, note):
        # Character references are right whichever encoding the XML declares.
        pieces += [xml[at : edit.start], edit.text.encode("ascii", "xmlcharrefreplace")]
        at = edit.end
    changed = {t.part: patch.grown_table(t, names) for t in patch.tables if patch.can_grow(t)}
    changed |= patch.with_grown_filter_name(names)
    changed[patch.book.part] = b"".join([*pieces, xml[at:]])
    copy_parts(archive, file, changed)


def _cell(prefix: str, attributes: str, value: Any) -> str:
    if isinstance(value, str):
        text = f'<{prefix}t xml:space="preserve">{escape(value)}</{prefix}t>'
        kind, content = "inlineStr", f"<{prefix}is>{text}</{prefix}is>"
    else:
        kind, number = ("b", int(value)) if isinstance(value, bool) else ("n", value)
        content = f"<{prefix}v>{number!r}</{prefix}v>"
    return f'<{prefix}c {attributes} t="{kind}">{content}</{prefix}c>'


def _new_ref(xml: bytes, element: Element, ref: str) -> list[Edit]:
    found = REF.search(xml, element.start, xml.index(b">", element.start))
    return [Edit(*found.span(1), ref)] if found else []


def _area(ref: str) -> CellRange:
    """Parse a range, which may be whole columns or rows, as A:C is."""
    left, top, right, bottom = range_boundaries(ref)
    return CellRange(None, left or 1, top or 1, right or MAX_COLUMNS, bottom or MAX_ROWS)


def _widened(ref: str, last: int) -> str:
    area = _area(ref)
    area.max_col = last
    return area.coord
