"""The /v1/files routes."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, get_args

from flask import Blueprint, Response
from pydantic import Field

from tokenspool.tasks.batches.files import File
from tokenspool.tasks.batches.listing import listed
from tokenspool.tasks.errors import FileGoneError, RedisAwayError
from tokenspool.web.batches.upload import Purpose, receive_file
from tokenspool.web.batches.wire import FileJson, show_file, show_page
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import (
    After,
    DeletedJson,
    Download,
    Order,
    PageJson,
    takes,
)
from tokenspool.web.http.request.errors import ApiError, invalid, quoted
from tokenspool.web.http.request.hangup import HungUpError
from tokenspool.web.http.services import services

routes = Blueprint("files", __name__, url_prefix="/v1/files")

ID = re.compile(r"(file-|batch_)[0-9a-f]{40}")
MAX_PAGE_SIZE = 10_000
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]
FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"enum": list(get_args(Purpose))},
        "expires_after[seconds]": {"type": "integer", "minimum": 1},
    },
}


@routes.post("")
@takes(FORM)
def upload() -> FileJson:
    """Upload a batch's input, or an image."""
    return show_file(find_file(receive_file()))


@routes.get("")
def list_files(
    *, order: Order = "desc", purpose: str = "", limit: Limit = MAX_PAGE_SIZE, after: After = ""
) -> PageJson[FileJson]:
    """List files."""
    files = map(services().files.get, own_ids("file", after, order == "desc"))
    wanted = (file for file in files if file and purpose in ("", file.purpose))
    return show_page(map(show_file, wanted), limit)


@routes.get("/<file_id>")
def get(file_id: str) -> FileJson:
    """Read a file's description."""
    return show_file(find_file(file_id))


@routes.get("/<file_id>/content")
def content(file_id: str) -> Download:
    """Download a file."""
    file, files = find_file(file_id), services().files

    content = files.read(file)
    first = next(content, b"")  # An outage of the archive can still be a 503 here.

    def chunks() -> Iterator[bytes]:
        try:
            yield first
            yield from content
        except (FileGoneError, RedisAwayError) as error:
            raise HungUpError from error

    suffix = ".jsonl" if file.purpose.startswith("batch") else ""
    headers = {
        "Content-Length": str(file.size),
        # Not the caller's own name for it, which could be any text.
        "Content-Disposition": f'attachment; filename="{file.id}{suffix}"',
    }
    return Response(chunks(), headers=headers, content_type="application/octet-stream")


@routes.delete("/<file_id>")
def delete(file_id: str) -> DeletedJson:
    """Delete a file; 409 while a batch uses it."""
    if batch_id := services().files.delete(find_file(file_id).id):
        message = f"{batch_id} is using this file. Cancel it, or wait for its end."
        raise ApiError(409, "file_in_use", message, headers={"x-should-retry": "false"})
    return {"id": file_id, "object": "file", "deleted": True}


def own_ids(kind: Literal["file", "batch"], after: str, newest_first: bool = True) -> Iterator[str]:
    owner = None if caller().sees_all else caller().owner
    if after and not (ID.fullmatch(after) and after.startswith(kind)):
        raise invalid("after", f"after must be a {kind}'s id, not {quoted(after)}.")
    return listed(services().redis, kind, owner, after or None, newest_first)


def no_such_file(file_id: str, param: str | None = None) -> ApiError:
    message = f"There is no file {quoted(file_id)}. It may have expired or been deleted."
    return ApiError(404, "file_not_found", message, param)


def find_file(file_id: str) -> File:
    file = services().files.get(file_id) if ID.fullmatch(file_id) else None
    if not file or not caller().sees(file.owner):
        raise no_such_file(file_id)
    return file
