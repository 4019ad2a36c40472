"""The file and the options, from which the requests come."""

import argparse
import json
from collections import deque
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO

from tokenspool.commands.client.console import tell, write, write_json
from tokenspool.commands.client.decoding import read_text
from tokenspool.commands.client.request import given_fields
from tokenspool.errors import StartError
from tokenspool.options import from_arguments
from tokenspool.tables import folder
from tokenspool.tables.batch.images import ImageFiles
from tokenspool.tables.batch.outcomes import COLUMNS
from tokenspool.tables.batch.requests import Options, RequestMaker, RowRequest
from tokenspool.tables.batch.schema import Schema
from tokenspool.tables.reader import open_source
from tokenspool.tables.rows import Row
from tokenspool.tables.shape import Hints
from tokenspool.tables.template import Template
from tokenspool.tables.writer import JSON_SUFFIXES, check_output
from tokenspool.units import show_count


class Input:
    def __init__(self, file: IO[bytes] | None, arguments: argparse.Namespace):
        """Without a file, the input is a folder of images."""
        # The file is read more than once, and each note is told once.
        self.note = cache(tell)
        path = Path(arguments.file).expanduser()
        columns = arguments.image_column or ([] if file else [folder.COLUMN])
        if columns and arguments.raw:
            raise StartError("images need a chat, and cannot go with --raw")
        self.images = ImageFiles(path.parent if file else path) if columns else None
        self.template = Template(arguments.column, _template_text(arguments.template), columns)
        schema = Schema(arguments.schema) if arguments.schema else None
        self.fields = schema.fields if schema else []
        if schema and schema.requires_nothing:
            tell('The schema lists no field as "required", so the model may leave any out.')
        self.options = Options(
            given_fields(arguments), arguments.system, arguments.raw, schema, self.images
        )
        hints = from_arguments(Hints, arguments)
        self.source = (
            open_source(file, arguments.file, self.template, hints, self.note)
            if file
            else folder.Folder(str(path), folder.files_in(path), self.template, self.note)
        )
        self.maker = RequestMaker(self.options, arguments.file)

    def pairs(self) -> Iterator[tuple[Row, RowRequest | None]]:
        return self.maker.pair(self.source.rows(), self.note)

    def check_output(self, out: Path) -> None:
        """Say what the results cannot keep. The rows must have been read."""
        suffix, added = out.suffix.lower(), len(self.fields) + len(COLUMNS)
        check_output(self.source, self.maker.rows, suffix, added, self.note)
        if "logprobs" in self.options.fields and suffix not in JSON_SUFFIXES:
            tell("Log probabilities are written only to a .jsonl file.")


def print_prompts(given: Input, out: Path | None, as_json: bool) -> None:
    # A fault anywhere in the file comes before any prompt.
    deque(given.pairs(), 0)
    if out:
        given.check_output(out)
    if given.options.schema and not as_json:
        tell(f"The model is told: {json.dumps(given.options.schema.instruction)}")
    for row, request in given.pairs():
        body = json.loads(request.body) if request else {}
        if request and as_json:
            write_json({"url": request.url, "body": body})
        elif request:
            found = (
                row.images and [*row.images, row.prompt],
                row.prompt,
                *map(body.get, ("prompt", "messages", "input")),
            )
            # In quotes, so that each is one line and its blanks show.
            write(json.dumps(next(filter(None, found), None), ensure_ascii=False) + "\n")
    tell(f"Read {show_count(given.maker.prompts, 'prompt')}. Nothing was sent.")


def _template_text(given: str | None) -> str | None:
    # A template may itself start with @, as in "@{user} wrote".
    if given and given.startswith("@") and "{" not in given:
        if not (text := read_text(given[1:])).strip():
            raise StartError(f"--template: {given[1:]} is empty")
        return text
    return given
