"""Reading a multipart upload straight into Redis, so that it needs neither memory nor a disk."""

import io
from contextlib import suppress
from typing import Annotated, Any, Literal

from flask import request
from pydantic import Field
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import FormDataParser

from tokenspool.tasks.batches.files import Upload
from tokenspool.tasks.config.settings import YEAR
from tokenspool.tasks.errors import FileGoneError, RedisAwayError
from tokenspool.tasks.pacing import pace
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request import query
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.services import services

MAX_FILE_BYTES = 200 * 2**20
# For the form around the file.
MAX_FORM_BYTES = 2**19
MAX_FORM_PARTS = 16
MAX_NAME_CHARACTERS = 255
Lifetime = Annotated[int, Field(ge=1, le=YEAR)]
Purpose = Literal["batch", "table", "vision", "user_data"]
HOW = "Send a multipart form with one `file` and `purpose`: curl -F purpose=batch -F file=@FILE."


class Sink(io.RawIOBase):
    """Writes to an upload in Redis, where werkzeug expects a temporary file."""

    def __init__(self, upload: Upload):
        self._upload = upload

    def write(self, data: Any) -> int:
        if self._upload.size + len(data) > MAX_FILE_BYTES:
            raise RequestEntityTooLarge
        self._upload.write(data)
        pace()
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        return 0


def receive_file() -> str:
    """Store the request's file, and return its id. Nothing is left of an upload that fails."""
    upload = Upload(services().redis, caller().owner)
    try:
        _receive(upload)
    except Exception as error:
        with suppress(RedisAwayError):
            services().files.delete(upload.id, caller().owner)
        _drain()
        if isinstance(error, RequestEntityTooLarge):
            message = f"The file is over {MAX_FILE_BYTES:,} bytes. Split it."
            raise ApiError(413, "file_too_large", message, "file") from error
        if isinstance(error, FileGoneError):
            raise ApiError(503, "upload_lost", "Redis lost part of the file. Try again.") from error
        raise
    return upload.id


def _receive(upload: Upload) -> None:
    request.max_content_length = MAX_FILE_BYTES + MAX_FORM_BYTES
    sinks = [Sink(upload)]

    def only_sink(*arguments: Any, **named: Any) -> Any:
        if not sinks:
            raise invalid("file", f"There are several files. {HOW}")
        return sinks.pop()

    parser = FormDataParser(only_sink, MAX_FORM_BYTES, max_form_parts=MAX_FORM_PARTS)
    kind, length = request.mimetype, request.content_length
    if kind != "multipart/form-data":
        raise invalid("file", HOW)
    _, form, files = parser.parse(request.stream, kind, length, request.mimetype_params)
    if "file" not in files:
        raise invalid("file", HOW)
    if not upload.size:
        raise invalid("file", "The file is empty.")
    # Anthropic's upload form has no purpose.
    usual = "user_data" if "anthropic-version" in request.headers else ""
    purpose = query.parse("purpose", form.get("purpose", usual), Purpose)
    name, seconds = "expires_after[seconds]", services().settings.batch_retention
    if name in form:
        seconds = query.parse(name, form[name], Lifetime)
    filename = (files["file"].filename or "upload")[-MAX_NAME_CHARACTERS:]
    upload.finish(filename, purpose, seconds)


def _drain() -> None:
    """Read and drop the rest of the body.

    Most clients read no answer before they have sent all, and would see only a reset.
    """
    source = request.environ["wsgi.input"]
    if (request.content_length or 0) <= 5 * MAX_FILE_BYTES:
        with suppress(OSError):
            for _ in range(5 * MAX_FILE_BYTES // 2**16):
                pace()
                if not source.read(2**16):
                    return
