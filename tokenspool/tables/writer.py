"""Writing an input back with added columns. The user's cells stay as they were.

In a spreadsheet, added text stays text: none of it is ever calculated.
"""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from tokenspool.errors import StartError
from tokenspool.tables.delimited import Delimited
from tokenspool.tables.rows import Note, Row, Source, as_text
from tokenspool.tables.shape import NO_HEADER, NO_SEPARATOR

# For each row of the source in turn, a value for each added column.
Added = Iterator[Sequence[Any]]

JSON_SUFFIXES = (".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", *WORKBOOK_SUFFIXES)
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?%?")
# Some readers also end a line at these.
LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
ENCODER = json.JSONEncoder(ensure_ascii=False, default=as_text)
MAX_ROWS_PER_SHEET = 2**20


def check_output(source: Source, rows: int, suffix: str, added: int, note: Note) -> None:
    """Say what a file of this suffix cannot keep, and refuse one that cannot be written."""
    if suffix == ".xlsm" and source.workbook_suffix != suffix:
        raise StartError("--out may end in .xlsm only if the input is a workbook with macros")
    if suffix in WORKBOOK_SUFFIXES and rows >= MAX_ROWS_PER_SHEET:
        raise StartError(f"a sheet holds {MAX_ROWS_PER_SHEET:,} rows; write .csv or .jsonl instead")
    if source.workbook_suffix == suffix:
        from tokenspool.tables.xlsx.patch import check_room

        check_room(source, added, note)
    elif source.workbook_suffix:
        note(
            f"A {suffix} file keeps only this sheet's values. To keep formats, formulas, links,"
            f" macros and other sheets, let --out end in {source.workbook_suffix}."
        )


def write_table(
    file: IO[bytes], suffix: str, source: Source, names: Sequence[str], added: Added, note: Note
) -> None:
    """Write the source's rows and the added columns, in the format that the suffix names."""
    if suffix in WORKBOOK_SUFFIXES:
        # openpyxl is slow to import.
        from tokenspool.tables.xlsx.fresh import write_fresh
        from tokenspool.tables.xlsx.patch import write_patched

        write = write_patched if source.workbook_suffix == suffix else write_fresh
        write(file, source, names, added, note)
        return
    if suffix in JSON_SUFFIXES:
        lines, encoding = _json_lines(source, names, added), "utf-8"
    else:
        # Excel needs the mark to know UTF-8.
        lines, encoding = _delimited(source, names, added, suffix), "utf-8-sig"
    text = io.TextIOWrapper(file, encoding, "backslashreplace", "")
    text.writelines(lines)
    text.detach()


def _json_lines(source: Source, names: Sequence[str], added: Added) -> Iterator[str]:
    for row, values in zip(source.rows(), added, strict=True):
        line = ENCODER.encode(row.values() | dict(zip(names, values, strict=True)))
        if not line.isascii():
            line = LINE_BREAKS.sub(lambda found: json.dumps(found[0])[1:-1], line)
        yield line + "\n"


def _delimited(source: Source, names: Sequence[str], added: Added, suffix: str) -> Iterator[str]:
    separator = "\t" if suffix == ".tsv" else ","
    if isinstance(source, Delimited):
        own = source.dialect.separator
        if own == separator or (suffix == ".csv" and own not in (NO_SEPARATOR, "\t")):
            yield from _extended(source, names, added)
            return
    own_names = list(source.columns)
    # A spreadsheet takes the cells of CSV as it did before. Any other file's text must stay text.
    text = _quoted if isinstance(source, Delimited) else _guarded
    yield separator.join([*map(text, own_names), *map(_guarded, names)]) + "\r\n"
    for row, values in zip(source.rows(), added, strict=True):
        cells = [_own_cell(row, name, text) for name in own_names]
        yield separator.join([*cells, *map(_guarded, values)]) + "\r\n"


def _own_cell(row: Row, name: str, text: Callable[[str], str]) -> str:
    value = row.columns.get(name)
    write = text if isinstance(value, str | None) else _quoted
    return write(row.shown.get(name) or as_text(value))


def _extended(source: Delimited, names: Sequence[str], added: Added) -> Iterator[str]:
    """Yield the source's own lines, with the added cells at the end of each row."""
    dialect, width = source.dialect, len(source.header.heads)
    between = dialect.separator
    point, end = "," if source.has_decimal_commas else ".", "\r\n"
    for number, (_, cells, lines), row in source.records():
        whole = "".join(lines)
        text = whole.rstrip("\r\n")
        end = whole[len(text) :] or end
        if row and source.header.number == NO_HEADER and number == source.header.top[0].number:
            own = (source.header.names.get(i, "") for i in range(width))
            yield between.join([*map(_quoted, own), *map(_guarded, names)]) + end
        if row or NO_HEADER != number == source.header.number:
            # A quote that was text would now pair with one of ours. And a spreadsheet takes a
            # quote after a space for text, so it would split that cell and calculate its pieces.
            has_loose_quote = dialect.is_typed and '"' in text
            if len(cells) > width or has_loose_quote or dialect.is_spaced:
                text = between.join(map(_quoted, cells[:width]))
            ours = [_guarded(value, point) for value in (next(added) if row else names)]
            text = between.join([text, *[""] * (width - len(cells)), *ours])
        yield text + end


def _guarded(value: Any, point: str = ".") -> str:
    """Return an added cell, with an apostrophe before it if a spreadsheet would calculate it."""
    if value is None:
        return '""'
    if type(value) is int:
        return f'"{value}"'
    if isinstance(value, float):
        return _quoted(repr(value).replace(".", point))
    text = as_text(value)
    return _quoted(f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text)


def _quoted(text: str) -> str:
    """Quote a cell, so that it stays whole even where a spreadsheet expects another separator."""
    return '"' + text.replace('"', '""') + '"'
