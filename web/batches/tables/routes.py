"""The /v1/tables routes."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any

from flask import Blueprint, Response
from pydantic import Field
from typing_extensions import TypedDict
from werkzeug.wsgi import FileWrapper

from tokenspool.tables.shape import MAX_HEADER_ROW, NO_HEADER
from tokenspool.tasks.batches.files import CHUNK_BYTES, File, Files, Upload
from tokenspool.web.batches.file_routes import find_file
from tokenspool.web.batches.routes import create_batch, find_batch
from tokenspool.web.batches.tables.conversion import converted
from tokenspool.web.batches.wire import BatchJson
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import Download, takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import MAX_TOKENS, WHOLE, Strict
from tokenspool.web.http.services import services

routes = Blueprint("tables", __name__, url_prefix="/v1/tables")

MAX_TABLE_BYTES = 50 * 2**20
WINDOW_SECONDS = 30 * 86400
Name = Annotated[str, Field(min_length=1, max_length=500)]


class TableRequest(Strict):
    file_id: str = Field(description="A file that was uploaded with the purpose `table`.")
    column: Name | None = None
    template: str | None = Field(None, max_length=6000, description="With columns in {braces}.")
    system: str | None = Field(None, max_length=6000)
    raw: bool = False
    sheet: Name | None = None
    separator: Name | None = Field(None, description="One sign such as `;`, or `tab` or `none`.")
    header_row: Annotated[int, Field(ge=NO_HEADER, le=MAX_HEADER_ROW), WHOLE] | None = Field(
        None, description="The row that names the columns. 0 is none."
    )
    encoding: Name | None = None
    model: Name | None = None
    max_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS), WHOLE] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"file_id"}, exclude_none=True)


class FirstRowJson(TypedDict):
    row: int
    text: str


class TablePreviewJson(TypedDict):
    problem: str | None
    columns: list[str]
    wordiest_column: str | None
    prompts: int
    first_prompts: list[str]
    notes: list[str]
    sheet: str | None
    sheets: list[str]
    separator: str | None
    header_row: int | None
    first_rows: list[FirstRowJson]


@routes.post("/preview")
@takes(TableRequest)
def preview() -> TablePreviewJson:
    """Show a table's columns and first prompts."""
    asked = validate(TableRequest, read_body())
    with converted("requests", _table(asked), asked.options) as (report, _):
        return TablePreviewJson(
            problem=report.get("problem"),
            columns=report.get("columns", []),
            wordiest_column=report.get("wordiest_column"),
            prompts=report.get("prompts", 0),
            first_prompts=report.get("first_prompts", []),
            notes=report.get("notes", []),
            sheet=report.get("sheet"),
            sheets=report.get("sheets", []),
            separator=report.get("separator"),
            header_row=report.get("header_row"),
            first_rows=report.get("first_rows", []),
        )


@routes.post("/batches")
@takes(TableRequest)
def start() -> BatchJson:
    """Make a batch from a table."""
    asked = validate(TableRequest, read_body())
    table, files = _table(asked), Files(services().redis)
    made: list[str] = []

    def store(chunks: Iterable[bytes], purpose: str) -> str:
        made.append((upload := Upload(services().redis, caller().owner)).id)
        for chunk in chunks:
            upload.write(chunk)
        upload.finish(table.name, purpose, WINDOW_SECONDS)
        return upload.id

    try:
        with converted("requests", table, asked.options) as (report, lines):
            _refuse_problem(report)
            requests = store(iter(partial(lines.read, CHUNK_BYTES), b""), "batch")
        # The batch has the request as its metadata, with a copy of the table that lasts as long.
        kept = asked.options | {"file_id": store(files.read(table), "table")}
        batch = create_batch(
            {
                "input_file_id": requests,
                "endpoint": report["endpoint"],
                "completion_window": f"{WINDOW_SECONDS}s",
                "metadata": {"name": table.name, "table": kept},
            },
            asked.model_dump(),
            kept["file_id"],
        )
        # A retry gets its first try's batch, which has files of its own.
        if batch["input_file_id"] == requests:
            made.clear()
        return batch
    finally:
        for file_id in made:
            files.delete(file_id, caller().owner)


@routes.get("/batches/<batch_id>/results")
def results(batch_id: str) -> Download:
    """Download the table with the answers so far."""
    batch = find_batch(batch_id)
    if not isinstance(kept := batch.metadata.get("table"), dict):
        raise invalid(None, "This batch was not made from a table. Download its output file.")
    asked = validate(TableRequest, kept)
    answers = [find_file(each) for each in (batch.output_file, batch.error_file) if each]
    requests = [find_file(batch.input_file)]
    with converted("results", _table(asked), asked.options, requests, answers) as (report, out):
        _refuse_problem(report)
        # The folder goes at once, and the file with the response.
        content = os.fdopen(os.dup(out.fileno()), "rb")
    headers = {
        "Content-Length": str(os.fstat(content.fileno()).st_size),
        "Content-Disposition": f'attachment; filename="{batch.id}{report["suffix"]}"',
    }
    chunks = FileWrapper(content, CHUNK_BYTES)
    return Response(chunks, headers=headers, content_type="application/octet-stream")


def _table(asked: TableRequest) -> File:
    if (file := find_file(asked.file_id)).size > MAX_TABLE_BYTES:
        message = (
            f"A table may have {MAX_TABLE_BYTES:,} bytes. Split it, or use `tokenspool batch`."
        )
        raise invalid("file_id", message, "file_too_large")
    return file


def _refuse_problem(report: dict[str, Any]) -> None:
    if "problem" in report:
        raise invalid("file_id", report["problem"])
