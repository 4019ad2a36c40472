"""Reading a JSON body as clients really send it, and checking it against a request's type."""

from typing import Any, TypeVar

from flask import g, request
from pydantic import BaseModel, ValidationError

from tokenspool.tasks.pacing import pace
from tokenspool.web.http.request import large_bodies
from tokenspool.web.http.request.errors import ApiError, did_you_mean, invalid, quoted
from tokenspool.web.http.request.parsing import check_values, parse_json

MAX_BODY_BYTES = 32 * 2**20
MAX_FIELDS = 1000
BYTES_PER_READ = 2**16

Checked = TypeVar("Checked", bound=BaseModel)


def read_body() -> dict[str, Any]:
    """Read the body as a JSON object, whatever its content type: `curl -d` sends a wrong one."""
    raw, size, is_held = bytearray(), 0, True
    # What is dropped is still read, since most clients read no answer until they have sent all.
    while size <= MAX_BODY_BYTES and (piece := request.stream.read(BYTES_PER_READ)):
        pace()
        size += len(piece)
        if is_held := is_held and large_bodies.hold(size):
            raw += piece
        else:
            raw.clear()
    if size > MAX_BODY_BYTES:
        raise ApiError(413, "body_too_large", f"The body is over {MAX_BODY_BYTES:,} bytes.")
    if not is_held:
        raise large_bodies.refusal()
    large_bodies.wait_for_turn(whole := bytes(raw))
    g.body = body = parse_object(whole)  # until the view returns
    return body


def parse_object(raw: bytes | str) -> dict[str, Any]:
    try:
        body = parse_json(raw)
    except ValueError as error:
        raise invalid(None, f"The body is not valid JSON: {error}", "invalid_json") from error
    if not isinstance(body, dict):
        raise invalid(None, "The body must be a JSON object.", "invalid_json")
    check_values(body)
    return body


def validate(kind: type[Checked], body: dict[str, Any]) -> Checked:
    """Check a body against a request's type, or raise a 400. A null counts as an absent field."""
    if len(body) > MAX_FIELDS:
        raise invalid(None, f"The body has {len(body):,} fields, and the limit is {MAX_FIELDS:,}.")
    try:
        checked = kind.model_validate({k: v for k, v in body.items() if v is not None})
    except ValidationError as failure:
        # Of a union's complaints, the one that got furthest into the value is the useful one.
        errors = failure.errors(include_url=False)
        rivals = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]]
        error = max(rivals, key=lambda e: (len(e["loc"]), not e["type"].endswith("_type")))
        path = _path(error["loc"], body, error["type"] == "missing")
        if error["type"] == "extra_forbidden":
            hint = did_you_mean(path, kind.model_fields)
            raise invalid(path, f"{quoted(path)} is not a field.{hint}", "unknown_field") from None
        message = error["msg"].removeprefix("Value error, ").rstrip(".")
        if isinstance(error["input"], int | float | str):
            message += f", not {quoted(error['input'])}"
        raise invalid(path or None, f"{path}: {message}." if path else f"{message}.") from None
    pace()
    return checked


def _path(location: tuple[int | str, ...], value: Any, is_missing: bool) -> str:
    """Turn pydantic's location into a field's path, without the names of a union's branches."""
    path = ""
    for step in location:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (is_missing and step == location[-1])):
            path, value = f"{path}.{step}", value.get(step)
    return path.lstrip(".")[:200]
