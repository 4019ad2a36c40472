"""A batch's input, a line at a time, and what a line must look like."""

import codecs
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenspool.tasks.pacing import pace
from tokenspool.web.http.request.body import MAX_BODY_BYTES
from tokenspool.web.http.request.errors import ApiError, invalid, quoted
from tokenspool.web.http.request.parsing import check_values, parse_json

MAX_REQUESTS = 50_000
MAX_LINES = 10 * MAX_REQUESTS  # blank ones too
MAX_CUSTOM_ID_CHARACTERS = 512
MAX_FAULTS_LISTED = 100
MAX_MODELS_COUNTED = 256


class Line(NamedTuple):
    number: int
    start: int
    end: int
    data: bytes  # cut off just beyond the limit, if it is too long

    @property
    def is_blank(self) -> bool:
        return (
            len(self.data) <= MAX_BODY_BYTES and not self.data.removeprefix(codecs.BOM_UTF8).strip()
        )


class LineRequest(NamedTuple):
    custom_id: str
    body: dict[str, Any]

    @property
    def model(self) -> str:
        model = self.body.get("model")
        return model[:200] if isinstance(model, str) and model[:200].isprintable() else ""


class Validation(NamedTuple):
    lines: Counter[str]  # by the model that they name. The rest are under "".
    faults: list[dict[str, Any]]


def split_lines(chunks: Iterable[bytes], number: int = 1, start: int = 0) -> Iterator[Line]:
    """Split chunks into lines. `number` and `start` are those of the first line."""
    data, end = bytearray(), start
    for chunk in chunks:
        at = 0
        while at < len(chunk):
            stop = chunk.find(b"\n", at) + 1
            piece = chunk[at : stop or None]
            at, end = at + len(piece), end + len(piece)
            data += piece[: MAX_BODY_BYTES + 1 - len(data)]
            if stop:
                line, data = Line(number, start, end, bytes(data)), bytearray()
                pace()
                yield line
                number, start = number + 1, end
    if data:
        yield Line(number, start, end, bytes(data))


def with_version(route: str) -> str:
    """Give a route its /v1, which Azure's batches leave out."""
    return route if route.startswith("/v1/") else f"/v1/{route.removeprefix('/')}"


def read_request(line: Line, endpoint: str) -> LineRequest:
    """Parse a line and check all but its body, which the endpoint checks in the line's turn."""
    if len(line.data) > MAX_BODY_BYTES:
        raise invalid(None, f"The line is over {MAX_BODY_BYTES:,} bytes.", "line_too_long")
    try:
        found = parse_json(line.data.removeprefix(codecs.BOM_UTF8).decode(), "The line")
    except UnicodeDecodeError as error:
        raise invalid(None, "It is not UTF-8. Save the file so.", "invalid_encoding") from error
    except json.JSONDecodeError as error:
        message = f"It is not valid JSON: {error.msg} (column {error.pos + 1})."
        raise invalid(None, message, "invalid_json_line") from error
    except ValueError as error:
        raise invalid(None, f"It is not valid JSON: {error}.", "invalid_json_line") from error
    if not isinstance(found, dict):
        raise invalid(None, "A line must be one JSON object.", "invalid_json_line")
    custom_id, method, url, body = map(found.get, ("custom_id", "method", "url", "body"))
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_CUSTOM_ID_CHARACTERS:
        wanted = f"custom_id must be a string of 1 to {MAX_CUSTOM_ID_CHARACTERS} characters"
        raise invalid("custom_id", f"{wanted}, not {quoted(custom_id)}.", "invalid_custom_id")
    if not custom_id.isascii():
        check_values({"custom_id": custom_id})
    if method is not None and not (isinstance(method, str) and method[:5].upper() == "POST"):
        raise invalid("method", f"method must be POST, not {quoted(method)}.", "invalid_method")
    if url is not None and with_version(str(url)) != endpoint:
        message = f"url is {quoted(url)}, and the batch's endpoint is {endpoint}."
        raise invalid("url", message, "mismatched_endpoint")
    if not isinstance(body, dict):
        raise invalid("body", "body must be the request, as a JSON object.", "invalid_body")
    return LineRequest(custom_id, body)


def validate_lines(lines: Iterable[Line], endpoint: str) -> Validation:
    """Check every line of a file, keeping only a digest of each custom_id."""
    seen: dict[bytes, int] = {}
    models = Counter[str]()
    faults: list[dict[str, Any]] = []
    for line in lines:
        if line.number > MAX_LINES or (len(seen) >= MAX_REQUESTS and not line.is_blank):
            limits = f"{MAX_REQUESTS:,} requests in {MAX_LINES:,} lines"
            message = f"A batch may have {limits}. Split the file."
            faults.append(fault(invalid(None, message, "too_many_requests"), line.number))
            break
        if line.is_blank:
            continue
        try:
            request = read_request(line, endpoint)
            digest = hashlib.sha256(request.custom_id.encode()).digest()[:16]
            if (first := seen.setdefault(digest, line.number)) != line.number:
                message = f"custom_id {quoted(request.custom_id)} is also that of line {first}."
                raise invalid("custom_id", message, "duplicate_custom_id")
            is_counted = len(models) < MAX_MODELS_COUNTED or request.model in models
            models[request.model if is_counted else ""] += 1
        except ApiError as error:
            faults.append(fault(error, line.number))
            if len(faults) >= MAX_FAULTS_LISTED:
                break
    if not (seen or faults):
        faults.append(fault(invalid(None, "The file has no requests.", "empty_file")))
    return Validation(models, faults)


def fault(error: ApiError, line: int | None = None) -> dict[str, Any]:
    message = f"Line {line}: {error.message}" if line else error.message
    return {"code": error.code, "line": line, "message": message, "param": error.param}
