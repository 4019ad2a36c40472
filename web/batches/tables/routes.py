"""The /v1/tables routes."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from flask import Blueprint, Response
from typing_extensions import TypedDict
from werkzeug.wsgi import FileWrapper

from tokenspool.tasks.batches.files import CHUNK_BYTES, File, Upload
from tokenspool.tasks.batches.store import Batch, Batches
from tokenspool.units import DAY
from tokenspool.web.batches.file_routes import find_file
from tokenspool.web.batches.routes import BatchRequest, create_batch, find_batch
from tokenspool.web.batches.tables.conversion import converted
from tokenspool.web.batches.tables.request import RestRequest, TableRequest
from tokenspool.web.batches.tables.shown import AnsweredRowJson, FirstRowJson, SentJson
from tokenspool.web.batches.tables.table import MAX_IMAGES_BYTES, has_images
from tokenspool.web.batches.wire import BatchJson, show_batch
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, Download, takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.services import services
from tokenspool.web.submit.intake import call_digest, idempotency

routes = Blueprint("tables", __name__, url_prefix="/v1/tables")

MAX_TABLE_BYTES = 50 * 2**20
WINDOW_SECONDS = 30 * DAY
ENDS = ("completed", "failed", "cancelled", "expired")


class TablePreviewJson(TypedDict):
    problem: str | None
    columns: list[str]
    wordiest_column: str | None
    prompts: int
    first_prompts: list[str]
    first_requests: list[SentJson]
    notes: list[str]
    sheet: str | None
    sheets: list[str]
    separator: str | None
    header_row: int | None
    first_rows: list[FirstRowJson]


class TableAnswersJson(TypedDict):
    fields: list[str]
    rows: list[AnsweredRowJson]


@routes.post("/preview")
@takes(TableRequest)
def preview() -> TablePreviewJson:
    """Show a table's columns, and all that its first rows would send."""
    asked = validate(TableRequest, read_body())
    with converted("requests", _table(asked), asked.options | {"sample": 0}) as (report, _):
        return TablePreviewJson(
            problem=report.get("problem"),
            columns=report.get("columns", []),
            wordiest_column=report.get("wordiest_column"),
            prompts=report.get("prompts", 0),
            first_prompts=report.get("first_prompts", []),
            first_requests=report.get("first_requests", []),
            notes=report.get("notes", []),
            sheet=report.get("sheet"),
            sheets=report.get("sheets", []),
            separator=report.get("separator"),
            header_row=report.get("header_row"),
            first_rows=report.get("first_rows", []),
        )


@routes.post("/batches")
@takes(TableRequest, IDEMPOTENT)
def start() -> BatchJson:
    """Make a batch from a table."""
    asked = validate(TableRequest, read_body())
    return _start(asked, idempotency(asked.model_dump()))


@routes.post("/batches/<batch_id>/rest")
@takes(RestRequest)
def rest(batch_id: str) -> BatchJson:
    """Run the rows that have no answer or failed, as a batch that takes this one's place."""
    sample, batches = validate(RestRequest, read_body()).sample, Batches(services().redis)
    # However often it is asked, and from however many tabs, a batch has one successor.
    once = call_digest({})
    if made := batches.made_under(once):
        successor = show_batch(find_batch(made))
    else:
        batch = find_batch(batch_id)
        if batch.owner not in (caller().owner, ""):
            raise ApiError(403, "not_owner", "Only the key that started a batch may run its rest.")
        if batch.status not in ENDS:
            message = "The batch has not ended. Wait for that, or cancel it."
            raise ApiError(409, "batch_open", message, headers={"x-should-retry": "false"})
        successor = _start(_asked(batch).model_copy(update={"sample": sample}), (once, once), batch)
    if successor["id"] != batch_id:
        batches.delete(batch_id)
    return successor


@routes.get("/batches/<batch_id>/answers")
def answers(batch_id: str) -> TableAnswersJson:
    """Show the first rows that have an answer, or have failed."""
    asked = _asked(batch := find_batch(batch_id))
    with converted("answers", _table(asked), asked.options, **_so_far(batch)) as (report, _):
        _refuse_problem(report)
    return TableAnswersJson(fields=report["fields"], rows=report["rows"])


@routes.get("/batches/<batch_id>/results")
def results(batch_id: str) -> Download:
    """Download the table with the answers so far."""
    asked = _asked(batch := find_batch(batch_id))
    with converted("results", _table(asked), asked.options, **_so_far(batch)) as (report, folder):
        _refuse_problem(report)
        # The folder goes at once, and the file with the response.
        content = (folder / "out").open("rb")
    headers = {
        "Content-Length": str(os.fstat(content.fileno()).st_size),
        "Content-Disposition": f'attachment; filename="{batch.id}{report["suffix"]}"',
    }
    chunks = FileWrapper(content, CHUNK_BYTES)
    return Response(chunks, headers=headers, content_type="application/octet-stream")


def _start(asked: TableRequest, once: tuple[str, str], before: Batch | None = None) -> BatchJson:
    """Make a batch of the rows that the one `before` left. If it left none, return that one."""
    table, files = _table(asked), services().files
    so_far, made = _so_far(before) if before else {}, list[str]()

    def store(chunks: Iterable[bytes], purpose: str) -> str:
        made.append((upload := Upload(services().redis, caller().owner)).id)
        for chunk in chunks:
            upload.write(chunk)
        upload.finish(table.name, purpose, WINDOW_SECONDS)
        return upload.id

    try:
        with converted("requests", table, asked.options, **so_far) as (report, folder):
            _refuse_problem(report)
            counts = report["counts"]
            if before and counts["answered_before"] == counts["prompts"]:
                return show_batch(before)
            requests = store(_chunks(folder / "out"), "batch")
            earlier = store(_chunks(folder / "kept"), "table") if counts["answered_before"] else ""
        # The batch has the request as its metadata, with a copy of the table that lasts as long.
        kept = asked.kept | {"file_id": store(files.read(table), "table")}
        # Unchecked, since the request alone may be as large as a caller's metadata.
        wanted = BatchRequest.model_construct(
            input_file_id=requests,
            endpoint=report["endpoint"],
            completion_window=f"{WINDOW_SECONDS}s",
            metadata={"name": table.name, "table": kept, **counts},
        )
        batch = create_batch(wanted, once, kept["file_id"], earlier)
        # A retry gets its first try's batch, which has files of its own.
        if batch["input_file_id"] == requests:
            made.clear()
        return batch
    finally:
        for file_id in made:
            files.delete(file_id, caller().owner)


def _asked(batch: Batch) -> TableRequest:
    if not isinstance(kept := batch.metadata.get("table"), dict):
        raise invalid(None, "This batch was not made from a table. Download its output file.")
    return validate(TableRequest, kept)


def _so_far(batch: Batch) -> dict[str, list[File]]:
    ids: dict[str, list[str | None]] = {
        "earlier": [batch.earlier_file],
        "requests": [batch.input_file],
        "results": [batch.output_file, batch.error_file],
    }
    return {name: [find_file(each) for each in own if each] for name, own in ids.items()}


def _table(asked: TableRequest) -> File:
    file = find_file(asked.file_id)
    if file.size > (most := MAX_IMAGES_BYTES if has_images(file.name) else MAX_TABLE_BYTES):
        message = f"The file may have {most:,} bytes. Split it, or use `tokenspool batch`."
        raise invalid("file_id", message, "file_too_large")
    return file


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _refuse_problem(report: dict[str, Any]) -> None:
    if "problem" in report:
        raise invalid("file_id", report["problem"])
