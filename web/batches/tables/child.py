"""The child process that turns a table into requests, or writes it back with the answers.

It works in a folder that has `table`, and for the results also the batch's `requests` and
`answers`. It writes `out` there, and returns a report.
"""

import json
import os
import signal
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any

from tokenspool.errors import StartError
from tokenspool.tables.batch.answers import EXTRAS, answer_of
from tokenspool.tables.batch.outcomes import COLUMNS, Columns, Entry, outcome
from tokenspool.tables.batch.requests import (
    MAX_BYTES_PER_BATCH,
    MAX_REQUESTS_PER_BATCH,
    Options,
    RequestMaker,
    RowRequest,
    batch_line,
)
from tokenspool.tables.reader import open_source
from tokenspool.tables.rows import Row, as_text
from tokenspool.tables.shape import NO_SEPARATOR, Hints
from tokenspool.tables.template import NoSuchColumnError, Template
from tokenspool.tables.writer import JSON_SUFFIXES, check_output, write_table
from tokenspool.tasks.grammars import confined

MAX_SECONDS = 300
MAX_COLUMNS_SHOWN = 500
MAX_CHARACTERS_SHOWN = 2000
PROMPTS_SHOWN = 3
ROWS_SAMPLED = 50
MAX_CHARACTERS_PER_FIRST_ROW = 100
JOB_FIELDS = ("model", "max_tokens", "temperature")
HINTS = ("encoding", "sheet", "separator", "header_row")
TOO_BIG = "Split it, or use the command `tokenspool batch`, which has no such limit."


class Table:
    def __init__(self, file: IO[bytes], name: str, options: dict[str, Any]):
        self.notes: dict[str, None] = {}
        template = Template(options.get("column"), options.get("template"))
        hints = Hints(**{name: value for name, value in options.items() if name in HINTS})
        self._source = open_source(file, name, template, hints, self._note)
        fields = {name: value for name, value in options.items() if name in JOB_FIELDS}
        self._maker = RequestMaker(Options(fields, options.get("system"), options["raw"]), name)
        own = PurePath(name).suffix.lower()
        self._suffix = self._source.workbook_suffix or (
            own if own in (*JSON_SUFFIXES, ".tsv") else ".jsonl" if own == ".json" else ".csv"
        )

    def requests(self, lines: IO[bytes]) -> dict[str, Any]:
        """Write a batch's input, in which each request is named for its row's index."""
        first, urls = [], set()
        for index, (row, request) in enumerate(self._pairs()):
            if not request:
                continue
            lines.write(batch_line(str(index), request.body))
            urls.add(request.url)
            if self._maker.prompts <= PROMPTS_SHOWN:
                first.append((row.prompt or request.body)[:MAX_CHARACTERS_SHOWN])
            if self._maker.prompts > MAX_REQUESTS_PER_BATCH:
                raise StartError(f"It has over {MAX_REQUESTS_PER_BATCH:,} prompts. {TOO_BIG}")
            if lines.tell() > MAX_BYTES_PER_BATCH:
                raise StartError(f"Its prompts are over {MAX_BYTES_PER_BATCH:,} bytes. {TOO_BIG}")
        if len(urls) > 1:
            raise StartError(f"Its requests are for several routes. {TOO_BIG}")
        check_output(self._source, self._maker.rows, self._suffix, len(COLUMNS), self._note)
        return {
            "columns": _shown(list(self._source.columns)),
            "prompts": self._maker.prompts,
            "first_prompts": first,
            "endpoint": urls.pop(),
        }

    def results(self, requests: IO[bytes], lines: IO[bytes], out: IO[bytes]) -> dict[str, Any]:
        """Write the table back, with the answers so far beside its rows.

        A row finds its answer by its request and not by its place, since a batch may outlast the
        release that read its table.
        """
        answers = {each["custom_id"]: answer_of(each) for each in map(json.loads, lines)}
        by_request = defaultdict[str, deque[dict[str, Any] | None]](deque)
        for each in map(json.loads, requests):
            by_request[_canonical(each["body"])].append(answers.get(each["custom_id"]))
        entries = []
        for n, (row, asked) in enumerate(self._pairs()):
            own = by_request.get(_canonical(json.loads(asked.body))) if asked else None
            wants_json, answer = bool(asked and asked.wants_json), own.popleft() if own else None
            entries.append(Entry(n, row.number, row.place, bool(asked), wants_json, answer))
        extras = {name for each in answers.values() for name in each if EXTRAS.fullmatch(name)}
        columns = Columns(self._source.columns, [], extras, self._suffix)
        added = (columns.values(outcome(entry)) for entry in entries)
        write_table(out, self._suffix, self._source, columns.names, added, self._note)
        return {"suffix": self._suffix}

    def shape(self) -> dict[str, Any]:
        """Say how the file is read, and what else the user may choose."""
        shape = self._source.shape
        return {
            "sheet": shape.sheet,
            "sheets": _shown(list(shape.sheets)),
            "separator": "none" if shape.separator == NO_SEPARATOR else shape.separator,
            "header_row": shape.header_row,
            "first_rows": [{"row": row.number, "text": _glimpse(row.cells)} for row in shape.top],
        }

    def wordiest_column(self) -> str | None:
        """Name the column with the most words in the first rows, where a prompt is likeliest."""
        words = Counter[str]()
        for row in islice(self._source.rows(), ROWS_SAMPLED):
            words.update({name: len(as_text(cell).split()) for name, cell in row.columns.items()})
        return max(_shown(list(words)), key=words.__getitem__, default=None)

    def _pairs(self) -> Iterator[tuple[Row, RowRequest | None]]:
        return self._maker.pair(self._source.rows(), self._note)

    def _note(self, line: str) -> None:
        self.notes[line] = None


def _shown(columns: list[str]) -> list[str]:
    return [each[:MAX_CHARACTERS_SHOWN] for each in columns[:MAX_COLUMNS_SHOWN] if each]


def _glimpse(cells: Sequence[Any]) -> str:
    texts = filter(None, (as_text(cell).strip() for cell in cells))
    return " · ".join(texts)[:MAX_CHARACTERS_PER_FIRST_ROW]


def _canonical(body: dict[str, Any]) -> str:
    return json.dumps(body, sort_keys=True)


def _suggestion(file: IO[bytes], name: str, options: dict[str, Any]) -> str | None:
    with suppress(StartError):
        return Table(file, name, options).wordiest_column()
    return None


def convert(folder: str, task: str, name: str, options: dict[str, Any]) -> dict[str, Any]:
    os.chdir(folder)
    shape: dict[str, Any] = {}
    with Path("table").open("rb") as file, Path("out").open("wb") as out:
        try:
            table = Table(file, name, options)
            shape = table.shape()
            if task == "requests":
                return shape | table.requests(out) | {"notes": list(table.notes)}
            with Path("requests").open("rb") as requests, Path("answers").open("rb") as lines:
                return table.results(requests, lines, out)
        except NoSuchColumnError as error:
            report = shape | {"problem": str(error), "columns": _shown(error.columns)}
            # Naming a column vouches for the header, so a doubtful one gets no suggestion.
            is_in_doubt = shape["first_rows"] and shape["header_row"] is None
            if error.columns and not is_in_doubt and not options.keys() & {"column", "template"}:
                same = {each: shape[each] for each in HINTS if shape.get(each) is not None}
                first = {"column": error.columns[0]}
                report["wordiest_column"] = _suggestion(file, name, options | same | first)
            return report
        except StartError as error:
            return shape | {"problem": str(error)}
        except MemoryError:
            return {
                "problem": f"It needs over {confined.MAX_MEMORY_BYTES:,} bytes of memory. {TOO_BIG}"
            }


if __name__ == "__main__":
    os.nice(10)
    signal.alarm(MAX_SECONDS)  # On a busy machine, its time on the CPU may never add up to that.
    # openpyxl imports numpy, which reserves memory for each thread.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    confined.serve(lambda asked: convert(**asked), MAX_SECONDS)
