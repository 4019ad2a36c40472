"""Rows from an xlsx workbook."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from tokenspool.errors import StartError, first_line
from tokenspool.tables.header import Header
from tokenspool.tables.rows import Note, Places, Row, Source, as_text, folded
from tokenspool.tables.shape import Hints, Shape, TopRow
from tokenspool.tables.template import Template
from tokenspool.tables.top import find_header, is_blank, top_of
from tokenspool.tables.xlsx.formats import shown
from tokenspool.tables.xlsx.layout import Layout
from tokenspool.tables.xlsx.tables import tables_of

MAX_UNPACKED_BYTES = 2**30
# Strict Open XML differs from the usual kind, for a reader of values, only in its namespaces.
STRICT = b"http://purl.oclc.org/ooxml/"
USUAL_NAMESPACES = {
    b"spreadsheetml/main": b"spreadsheetml/2006/main",
    b"officeDocument/relationships": b"officeDocument/2006/relationships",
}

# A row's number, its values, and openpyxl's cells.
Cells = tuple[int, list[Any], tuple[Any, ...]]


class Workbook(Source):
    def __init__(self, file: IO[bytes], name: str, template: Template, hints: Hints, note: Note):
        super().__init__()
        self.name, self._template, self._note = name, template, note
        with self._reading():
            self.archive = zipfile.ZipFile(file)
            if sum(each.file_size for each in self.archive.infolist()) > MAX_UNPACKED_BYTES:
                raise StartError(
                    f"{name} unpacks to over {MAX_UNPACKED_BYTES:,} bytes. Save the sheet as CSV."
                )
            is_strict = STRICT in self.archive.read("_rels/.rels")
            usual = _with_usual_namespaces(self.archive) if is_strict else file
            book = openpyxl.load_workbook(usual, read_only=True, data_only=True, keep_links=False)
            headers = self._headers(book, hints)
            # The sheets that have the template's columns.
            self._fitting = [s for s in headers if not template.missing_from(headers[s].columns)]
            self._sheet = next(iter(self._fitting or headers))
            self.title: str = self._sheet.title
            self.part: str = self._sheet._worksheet_path
            self.layout = Layout(self.sheet_xml())
            self.tables = list(tables_of(self.archive, self.part))
            has_macros = b"sheet.macroEnabled.main" in self.archive.read("[Content_Types].xml")
        self.workbook_suffix = ".xlsm" if has_macros else ".xlsx"
        self._header = header = headers[self._sheet]
        self.header_row = header.number
        sheets = [s.title for s in book.worksheets if s.sheet_state == "visible" or s in headers]
        self.shape = Shape(self.title, sheets, header_row=header.sure_number, top=header.top)
        if len(headers) > 1:
            note(f"Only the sheet {self.title!r} is read. --sheet names another.")

    def sheet_xml(self) -> bytes:
        return self.archive.read(self.part)

    def rows(self) -> Iterator[Row]:
        header, hidden, chosen = self._header, Places(), self._chosen()
        used = [i for i, name in header.names.items() if name in chosen.values()]
        totals_row = self._totals_row(used)
        for number, column in self.layout.uncalculated:
            if header.number < number != totals_row and column - 1 in used:
                raise StartError(
                    f"{self.name}, row {number}: a formula has no stored value."
                    " Open the file in a spreadsheet program and save it."
                )
        starting: dict[int, list[Any]] = {}
        for area in self.layout.merged:
            starting.setdefault(area.min_row, []).append(area)
        # By column: the last row of a merged cell, and its text.
        merged: dict[int, tuple[int, str]] = {}
        for number, values, cells in self._cells(self._sheet):
            if number <= header.number or number == totals_row or header.is_repeated_by(values):
                continue
            row = Row(number, f"row {number}", header.label(values))
            texts = {i: text for i, (last, text) in merged.items() if number <= last}
            for i, value in enumerate(values):
                if value is not None and (text := shown(value, cells[i].number_format)):
                    texts[i] = text
                if i in used and (value in ERROR_CODES or cells[i].data_type == "e"):
                    raise StartError(f"{self.name}, row {number}: a cell of the prompt is {value}")
            for area in starting.get(number, ()):
                if (i := area.min_col - 1) < len(values):
                    merged[i] = area.max_row, texts.get(i) or as_text(values[i])
            row.shown = {header.names[i]: text for i, text in texts.items() if i in header.names}
            if self.layout.rows[number].is_hidden:
                hidden.add(row.place)
            yield self._template.fill(row, chosen)
        self.columns = dict.fromkeys(header.names.values())
        if hidden:
            self._note(f"Hidden or filtered rows are run too: {hidden}.")

    def _chosen(self) -> dict[str, str]:
        if len(self._fitting) > 1:
            titles = ", ".join(repr(sheet.title) for sheet in self._fitting)
            raise StartError(
                f"{self.name}: the sheets {titles} all have prompts; choose one with --sheet"
            )
        return self._header.choose(self._template, f"{self.name}, sheet {self.title!r}", self._note)

    def _totals_row(self, used: list[int]) -> int | None:
        for table in self.tables:
            has_prompts = all(table.area.min_col <= i + 1 <= table.area.max_col for i in used)
            if table.totals_row and table.area.min_row == self.header_row and has_prompts:
                self._note(f"Row {table.totals_row} has the table's totals, so it is not run.")
                return table.totals_row
        return None

    def _headers(self, book: Any, hints: Hints) -> dict[Any, Header]:
        """Find the header of the sheet that the user names, or else of each visible one."""
        title, headers = hints.sheet, {}
        sheets = [sheet for sheet in book.worksheets if sheet.title == title] or [
            sheet
            for sheet in book.worksheets
            if (folded(sheet.title) == folded(title) if title else sheet.sheet_state == "visible")
        ]
        if not sheets:
            titles = ", ".join(map(repr, book.sheetnames))
            lack = f"no sheet {title!r}" if title else "no visible sheet, so name one with --sheet"
            raise StartError(f"{self.name} has {lack}; there are {titles}")
        for sheet in sheets:
            rows = (TopRow(number, values) for number, values, _ in self._cells(sheet))
            if top := top_of(rows, hints.header_row):
                headers[sheet] = Header(find_header(top, self._template, hints.header_row), top)
        if not headers:
            raise StartError(f"{self.name}{f', sheet {title!r}' if title else ''} has no prompts")
        return headers

    def _cells(self, sheet: Any) -> Iterator[Cells]:
        """Yield each row that is not blank."""
        # Some programs record a wrong size, and the rows beyond it would be lost.
        sheet.reset_dimensions()
        rows = enumerate(sheet.iter_rows(), 1)
        while True:
            with self._reading():
                number, cells = next(rows, (0, ()))
            if not number:
                return
            if not is_blank(values := [_value(cell.value) for cell in cells]):
                yield number, values, cells

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn whatever openpyxl raises for a damaged file into a message."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except StartError:
            raise
        except Exception as error:
            raise StartError(
                f"{self.name} cannot be read as xlsx ({first_line(error)}). Save it as xlsx or CSV."
            ) from error


def _value(value: Any) -> Any:
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    return value


def _with_usual_namespaces(archive: zipfile.ZipFile) -> IO[bytes]:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for name in archive.namelist():
            data = archive.read(name)
            for strict, usual in USUAL_NAMESPACES.items():
                data = data.replace(STRICT + strict, b"http://schemas.openxmlformats.org/" + usual)
            copy.writestr(name, data)
    return file
