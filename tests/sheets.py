"""Files as users save them, read and written without the command."""

import io
import zipfile

import openpyxl

from tokenspool.tables.reader import open_source
from tokenspool.tables.shape import Hints
from tokenspool.tables.template import Template
from tokenspool.tables.writer import check_output, write_table


class Opened:
    def __init__(self, name, content, column=None, template=None, **hints):
        file = io.BytesIO(content.encode() if isinstance(content, str) else content)
        self.notes, self.template = [], Template(column, template)
        self.source = open_source(file, name, self.template, Hints(**hints), self.notes.append)
        self.rows = list(self.source.rows())
        self.prompts = [row.prompt for row in self.rows]

    @property
    def said(self):
        return "\n".join(self.notes)

    def written(self, suffix, names, added):
        check_output(self.source, len(self.rows), suffix, len(names), self.notes.append)
        write_table(
            file := io.BytesIO(), suffix, self.source, names, iter(added), self.notes.append
        )
        return file.getvalue()


def workbook(dress=None, **sheets):
    """`dress` is given the last sheet, to format."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if dress:
        dress(sheet)
    book.save(saved)
    return saved.getvalue()


def parts_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def packed(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def with_replaced(data, *pairs):
    """The workbook with bytes replaced in every part. Each must be there."""
    parts = parts_of(data)
    for old, new in pairs:
        assert any(old in part for part in parts.values()), old
        parts = {name: part.replace(old, new) for name, part in parts.items()}
    return packed(parts)
