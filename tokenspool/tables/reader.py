"""Telling what kind of file the input is, and opening it as rows."""

import re
from itertools import islice
from pathlib import PurePath
from typing import IO

from tokenspool.errors import StartError
from tokenspool.tables.delimited import Delimited
from tokenspool.tables.json_lines import JsonRecords
from tokenspool.tables.plain import Lines, MarkdownTable, markdown_header
from tokenspool.tables.rows import Note, Source
from tokenspool.tables.separator import is_within_cell, sample_of
from tokenspool.tables.shape import NO_HEADER, NO_SEPARATOR, Hints
from tokenspool.tables.template import DEFAULT_COLUMN, Template
from tokenspool.tables.text import TextFile

ZIP = b"PK\x03\x04"
UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls file, or one with a password. Save it as plain xlsx or CSV.",
    b"\x1f\x8b": "compressed. Unpack it first.",
    b"PAR1\x15": "a Parquet file. Export it as JSON Lines or CSV.",
    b"%PDF-": "a PDF. Put its prompts in a text, CSV or xlsx file.",
    b"{\\rtf": "rich text. Save it as plain text.",
}
FORMATS_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def open_source(file: IO[bytes], name: str, template: Template, hints: Hints, note: Note) -> Source:
    """Open a seekable file, which must stay open and unchanged while the source is in use."""
    file.seek(0)
    start = file.read(8)
    if what := next((what for mark, what in UNREADABLE.items() if start.startswith(mark)), None):
        raise StartError(f"{name} is {what}")
    if hints.format == "xlsx" or start.startswith(ZIP):
        # openpyxl is slow to import.
        from tokenspool.tables.xlsx.workbook import Workbook

        if hints.encoding or hints.separator or hints.format not in (None, "xlsx"):
            note(f"{name} is a workbook, so --encoding, --separator and --format do not apply.")
        return Workbook(file, name, template, hints, note)
    if hints.sheet:
        note(f"{name} is not a workbook, so --sheet does not apply.")
    text = TextFile(file, name, hints.encoding, note)
    text.drop_fence()
    source = _text_source(text, template, hints, note)
    if (hints.separator or hints.header_row is not None) and not source.shape.separator:
        note(f"{name} is JSON or Markdown, so --separator and --header-row do not apply.")
    return source


def _text_source(text: TextFile, template: Template, hints: Hints, note: Note) -> Source:
    form = hints.format or _format_of(text)
    if form == "jsonl":
        return JsonRecords(text, template, note)
    if form == "lines":
        if hints.separator or hints.header_row:
            raise StartError("--format lines has no --separator or --header-row; leave one out")
        return Lines(text, template)
    header_line = markdown_header(text)
    if header_line and not is_within_cell(text, header_line):
        return MarkdownTable(text, template, note, header_line)
    sample = sample_of(text, template, hints)
    has_separator = hints.separator and sample.separator != NO_SEPARATOR
    if not (form or has_separator or hints.header_row or template.missing_from([DEFAULT_COLUMN])):
        if hints.header_row == NO_HEADER or not sample.is_plainly_a_table:
            return Lines(text, template)
        note(f"{text.name} is taken as a table. If each line is a prompt, add --header-row 0.")
    return Delimited(text, sample, template, note, is_strict=bool(hints.format))


def _format_of(text: TextFile) -> str | None:
    if JSON_START.match("".join(islice(filter(str.strip, text), 4))):
        return "jsonl"
    return FORMATS_BY_SUFFIX.get(PurePath(text.name).suffix.lower())
