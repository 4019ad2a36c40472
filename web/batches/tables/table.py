"""An uploaded table or set of images: the requests of its rows, and its rows with their answers."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import IO, Any

from tokenspool.errors import StartError
from tokenspool.tables import folder
from tokenspool.tables.batch.images import ZippedImages
from tokenspool.tables.batch.outcomes import AT_LIMIT, COLUMNS, Columns, Entry, Outcome, outcome
from tokenspool.tables.batch.requests import (
    MAX_BYTES_PER_BATCH,
    MAX_REQUESTS_PER_BATCH,
    Options,
    RequestMaker,
    RowRequest,
    batch_line,
)
from tokenspool.tables.batch.schema import Schema
from tokenspool.tables.reader import open_source
from tokenspool.tables.rows import Row, Source, as_text
from tokenspool.tables.shape import Hints
from tokenspool.tables.template import Template
from tokenspool.tables.writer import JSON_SUFFIXES, check_output, write_table
from tokenspool.web.batches.tables import shown
from tokenspool.web.batches.tables.answers import Answers, kept_line

# This many bytes of images, written in base64, still fit a batch's input file.
MAX_IMAGES_BYTES = 100 * 2**20
PROMPTS_SHOWN = 3
ANSWERS_SHOWN = 20
ROWS_SAMPLED = 50
JOB_FIELDS = ("model", "max_tokens", "temperature")
HINTS = ("encoding", "sheet", "separator", "header_row")
TOO_BIG = "Split it, or use the command `tokenspool batch`, which has no such limit."
CUT_SHORT = "It reached the limit for an answer's tokens before its last field."


def has_images(name: str) -> bool:
    return name.lower().endswith(".zip")


class Table:
    def __init__(self, file: IO[bytes], name: str, options: dict[str, Any]):
        self.notes: dict[str, None] = {}
        self._images = ZippedImages(file, name) if has_images(name) else None
        self.source = self._open(file, name, options)
        schema = Schema(options["schema"]) if "schema" in options else None
        self._fields = schema.fields if schema else []
        given = {name: value for name, value in options.items() if name in JOB_FIELDS}
        self._maker = RequestMaker(
            Options(given, options.get("system"), options["raw"], schema, self._images), name
        )
        own = PurePath(name).suffix.lower()
        others = {".json": ".jsonl", ".zip": ".xlsx"}
        self._suffix = self.source.workbook_suffix or (
            own if own in (*JSON_SUFFIXES, ".tsv") else others.get(own, ".csv")
        )

    def requests(
        self, answers: Answers, sample: int | None, lines: IO[bytes], kept: IO[bytes]
    ) -> dict[str, Any]:
        """Write a batch's input, of the rows that have no answer or have failed.

        The other rows' answers are written to `kept`.
        """
        first, urls, size = [], set(), 0
        written = answered = cut_short = 0
        for index, (row, request) in enumerate(self._pairs()):
            if not request:
                continue
            line = batch_line(str(index), body := self._sent(request))
            if (answer := answers.take(body)) and "error" not in answer:
                kept.write(kept_line(body, answer))
                answered += 1
                cut_short += answer["finish_reason"] == "length"
            elif written != sample:
                lines.write(line)
                written += 1
            urls.add(request.url)
            if self._maker.prompts <= PROMPTS_SHOWN:
                first.append((row, request.body))
            if self._maker.prompts > MAX_REQUESTS_PER_BATCH:
                raise StartError(f"It has over {MAX_REQUESTS_PER_BATCH:,} prompts. {TOO_BIG}")
            if (size := size + len(line)) > MAX_BYTES_PER_BATCH:
                raise StartError(f"Its prompts are over {MAX_BYTES_PER_BATCH:,} bytes. {TOO_BIG}")
        if len(urls) > 1:
            raise StartError(f"Its requests are for several routes. {TOO_BIG}")
        added = len(self._fields) + len(COLUMNS)
        check_output(self.source, self._maker.rows, self._suffix, added, self._note)
        return {
            "columns": shown.show_columns(self.source.columns),
            "prompts": self._maker.prompts,
            "counts": {
                "prompts": self._maker.prompts,
                "answered_before": answered,
                "cut_short_before": cut_short,
            },
            "first_prompts": [(row.prompt or body)[: shown.MAX_CHARACTERS] for row, body in first],
            "first_requests": [shown.show_sent(*each) for each in first],
            "endpoint": urls.pop(),
            "notes": list(self.notes),
        }

    def results(self, answers: Answers, out: IO[bytes]) -> dict[str, Any]:
        """Write the table back, with the answers so far beside its rows."""
        # The columns are all known only once the rows have been read.
        outcomes = [found for _, _, found in self._outcomes(answers)]
        columns = Columns(self.source.columns, self._fields, answers.extras, self._suffix)
        added = map(columns.values, outcomes)
        write_table(out, self._suffix, self.source, columns.names, added, self._note)
        return {"suffix": self._suffix}

    def first_answers(self, answers: Answers) -> dict[str, Any]:
        rows = (
            shown.show_answer(row, request.body, found, self._fields)
            for row, request, found in self._outcomes(answers)
            if request and found.kind != "pending"
        )
        return {"fields": self._fields, "rows": list(islice(rows, ANSWERS_SHOWN))}

    def wordiest_column(self) -> str | None:
        """Name the column with the most words in the first rows, where a prompt is likeliest."""
        words = Counter[str]()
        for row in islice(self.source.rows(), ROWS_SAMPLED):
            words.update({name: len(as_text(cell).split()) for name, cell in row.columns.items()})
        return max(shown.show_columns(words), key=words.__getitem__, default=None)

    def _open(self, file: IO[bytes], name: str, options: dict[str, Any]) -> Source:
        prompt = options.get("column"), options.get("template")
        if not self._images:
            hints = Hints(**{name: value for name, value in options.items() if name in HINTS})
            return open_source(file, name, Template(*prompt), hints, self._note)
        if options["raw"]:
            raise StartError("Images need a chat, and cannot go with --raw.")
        if self._images.size > MAX_IMAGES_BYTES:
            raise StartError(f"Its images are over {MAX_IMAGES_BYTES:,} bytes. {TOO_BIG}")
        template = Template(*prompt, [folder.COLUMN])
        return folder.Folder(name, self._images.files, template, self._note)

    def _outcomes(self, answers: Answers) -> Iterator[tuple[Row, RowRequest | None, Outcome]]:
        for n, (row, asked) in enumerate(self._pairs()):
            answer = answers.take(self._sent(asked)) if asked else None
            wants_json = bool(asked and asked.wants_json)
            found = outcome(Entry(n, row.number, row.place, bool(asked), wants_json, answer))
            # That message advises an option of the command line, which the page does not have.
            if found.columns.get("error") == AT_LIMIT:
                found.columns["error"] = CUT_SHORT
            yield row, asked, found

    def _sent(self, request: RowRequest) -> str:
        return self._images.inline(request.body) if self._images else request.body

    def _pairs(self) -> Iterator[tuple[Row, RowRequest | None]]:
        return self._maker.pair(self.source.rows(), self._note)

    def _note(self, line: str) -> None:
        self.notes[line] = None
