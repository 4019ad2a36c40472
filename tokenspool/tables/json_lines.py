"""Rows from JSON: OpenAI's batch form, job bodies, or records for a template."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from tokenspool.client.data import JobFields
from tokenspool.errors import StartError
from tokenspool.tables.rows import Note, Row, Source, folded
from tokenspool.tables.template import MAX_NAMES_SHOWN, Template
from tokenspool.tables.text import TextFile, plain

JOB_FIELDS = {folded(name): name for name in ("prompt", "stream", *JobFields.__annotations__)}
BETWEEN = re.compile(r"[\s,\x1e]*")
# Python and pandas write a missing value as NaN.
DECODER = json.JSONDecoder(parse_constant=lambda _: None)
MAX_COLUMNS = 16_384

# A value, with "line" or "item" and its number.
Placed = tuple[str, int, Any]


class JsonRecords(Source):
    def __init__(self, text: TextFile, template: Template, note: Note):
        super().__init__()
        self._text, self._template, self._note = text, template, note
        self._carried: dict[str, None] = {}

    def rows(self) -> Iterator[Row]:
        for unit, number, value in self._records():
            place = f"{unit} {number}"
            where = f"{self._text.name}, {place}"
            record = {"prompt": value} if isinstance(value, str) else value
            if not isinstance(record, dict):
                raise StartError(f"{where}: it must be a JSON object, or a prompt in quotes")
            self.columns.update(dict.fromkeys(record))
            if len(self.columns) > MAX_COLUMNS:
                raise StartError(f"{where}: the records have over {MAX_COLUMNS:,} different keys")
            row = Row(number, place, record)
            if self._template.is_given or isinstance(value, str):
                yield self._template.fill(row, self._template.choose(record, where))
            else:
                yield self._with_request(row, where)
        # A record may lack a key that others have.
        if self._template.is_given and self.columns:
            self._template.require(self.columns, self._text.name)
        if self._carried:
            names = ", ".join(islice(self._carried, MAX_NAMES_SHOWN))
            self._note(
                f"These are no fields of a job, so they are only copied to the results: {names}."
            )

    def _with_request(self, row: Row, where: str) -> Row:
        named = {folded(key): item for key, item in row.columns.items()}
        if isinstance(body := named.get("body"), dict):
            row.body, row.url = body, _url(named.get("url"), body, where)
        elif "prompt" in named or "messages" in named:
            body = {JOB_FIELDS[key]: item for key, item in named.items() if key in JOB_FIELDS}
            self._carried |= {key: None for key in row.columns if folded(key) not in JOB_FIELDS}
            prompt = body.get("prompt")
            if body.get("messages") or (prompt.strip() if isinstance(prompt, str) else prompt):
                row.body = body
        else:
            raise self._template.not_found(list(row.columns), where)
        return row

    def _records(self) -> Iterator[Placed]:
        values = _values(self._text)
        first = list(islice(values, 2))
        if len(first) == 1 and (records := _records_within(first[0][2], self._template)):
            self._note(f"{self._text.name} is one JSON object, and is read as a table by rows.")
            return (("item", number, record) for number, record in enumerate(records, 1))
        return chain(first, values)


def _records_within(table: Any, template: Template) -> list[Any] | None:
    """Return the rows of a table that is one object, in the forms that pandas and R write."""
    if not isinstance(table, dict) or not table:
        return None
    has_columns, columns = not template.missing_from(table), list(table.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        if has_columns and (len(columns) > 1 or all(map(str.isdigit, columns[0]))):
            return [{name: table[name][index] for name in table} for index in columns[0]]
        return columns if not has_columns and "body" not in table else None
    lists = [column for column in columns if isinstance(column, list)]
    if has_columns:
        is_even = len(lists) == len(columns) and len(set(map(len, lists))) == 1
        # A list of numbers may be one prompt's token ids.
        if is_even and any(isinstance(cell, str) for column in lists for cell in column):
            return [dict(zip(table, cells, strict=True)) for cells in zip(*lists, strict=True)]
        return None
    names, data = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(data, list):
        is_even = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
        return [dict(zip(map(str, names), c, strict=True)) for c in data] if is_even else None
    is_request = table.keys() & {"messages", "body"} and not template.is_given
    if len(lists) == 1 and not is_request:
        return lists[0] if all(isinstance(item, dict | str) for item in lists[0]) else None
    return None


def _url(url: Any, body: dict[str, Any], where: str) -> str:
    if url is None:
        kinds = {
            "messages": "/v1/chat/completions",
            "input": "/v1/responses",
            "documents": "/v1/rerank",
        }
        return next((kinds[name] for name in kinds if name in body), "/v1/completions")
    if not isinstance(url, str):
        raise StartError(f"{where}: url must be a route, such as /v1/chat/completions")
    return "/v1/" + url.strip().strip("/").removeprefix("v1/")


def _values(file: TextFile) -> Iterator[Placed]:
    """Yield each JSON value, be it a line, an array's item or spread over lines."""
    lines, text, at = map(plain, file), "", 0
    line = 1  # of `text[at]`
    items, array_line = 0, 0

    def refuse(number: int, cause: str) -> StartError:
        return StartError(f"{file.name}, line {number}: {cause}")

    while True:
        start = BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            if not (text := next(lines, "")):
                break
            at = 0
        elif text[at] == ("]" if array_line else "["):
            array_line, at = 0 if array_line else line, at + 1
        else:
            try:
                value, end = DECODER.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # Doubling the lines keeps the time linear for a value that is spread over many.
                more = islice(lines, text.count("\n", at) if error.pos == len(text) else 0)
                if not (rest := "".join(more)):
                    # A line that is cut short is noticed only on the next, so its own is named.
                    number = line + (text.count("\n", at, error.pos) if array_line else 0)
                    raise refuse(number, f"it is not valid JSON: {error.msg}") from error
                text, at = text[at:] + rest, 0
                continue
            except (ValueError, RecursionError) as error:
                raise refuse(line, "it is too deep or too large") from error
            items += bool(array_line)
            yield ("item", items, value) if array_line else ("line", line, value)
            line, at = line + text.count("\n", at, end), end
    if array_line:
        raise refuse(array_line, "the array is not closed. Is the file cut short?")
