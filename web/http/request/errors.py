"""Every failure as one JSON shape: {"error": {"message", "type", "code", "param"}}."""

import difflib
import logging
import re
from collections.abc import Iterable

from flask import current_app, request
from typing_extensions import TypedDict
from werkzeug.exceptions import HTTPException

from tokenspool.tasks.errors import (
    BudgetError,
    FileGoneError,
    ImageGoneError,
    ModelGoneError,
    RedisAwayError,
    RedisFullError,
    StorageFullError,
)
from tokenspool.tasks.keys.store import KeyConflictError
from tokenspool.tasks.models.catalog import (
    AmbiguousModelError,
    ModelFailedError,
    ModelLoadingError,
    ModelNotAllowedError,
    UnknownModelError,
    WrongTaskError,
)
from tokenspool.tasks.models.on_demand import NotOnDemandError
from tokenspool.tasks.models.options import ModelOptionError
from tokenspool.tasks.models.registry import ModelInUseError
from tokenspool.web.http.request.hangup import HungUpError
from tokenspool.web.http.request.origin import request_id

log = logging.getLogger(__name__)

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
RETRY_AFTER = {429: "2", 503: "2"}


class ErrorJson(TypedDict):
    message: str
    type: str
    code: str
    param: str | None


class RefusalJson(TypedDict):
    error: ErrorJson


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ):
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers = dict(headers or {})
        if status in RETRY_AFTER:
            self.headers.setdefault("Retry-After", RETRY_AFTER[status])

    def describe(self) -> ErrorJson:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = TYPES.get(self.status, usual)
        return {"message": self.message, "type": kind, "code": self.code, "param": self.param}


def invalid(param: str | None, message: str, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, message, param)


def beyond_context(param: str, context: int, cause: str) -> ApiError:
    """Refuse a job that is too long, in the words by which LiteLLM and others know that error."""
    message = f"This model's maximum context length is {context} tokens. {cause}"
    return invalid(param, message, "context_length_exceeded")


def quoted(value: object, limit: int = 60) -> str:
    """Quote a client's value for a message, escaped and cut to `limit` characters."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = ascii(value[:limit] if isinstance(value, str) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Suggest the nearest known name, in a sentence to end a message with, or return ""."""
    nearest = difflib.get_close_matches(name[:200], known, 1, 0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RedisAwayError):
        return ApiError(503, error.code, f"{error.reason}. Try again shortly.")
    if isinstance(error, RedisFullError):
        return ApiError(503, "redis_full", f"{error.reason}. Try again later.")
    if isinstance(error, StorageFullError):
        # Not a 429, which clients retry: waiting a moment does not help.
        return ApiError(403, "storage_full", str(error))
    if isinstance(error, BudgetError):
        status, code = (429, "budget_reserved") if error.fits_today else (403, "budget_exceeded")
        return ApiError(status, code, str(error))
    if isinstance(error, KeyConflictError):
        return ApiError(409, error.code, str(error), None, {"x-should-retry": "false"})
    if isinstance(error, FileGoneError):
        return ApiError(404, "file_not_found", "The file has expired or been deleted.", "file_id")
    if isinstance(error, ImageGoneError):
        return invalid(None, f"{error}. Send the image itself.", "image_gone")
    if isinstance(error, ModelLoadingError):
        return ApiError(503, "no_model", str(error))
    if isinstance(error, ModelFailedError):
        return ApiError(503, "model_failed", str(error), None, {"x-should-retry": "false"})
    if isinstance(error, ModelOptionError):
        return invalid("model", f"{error}.")
    if isinstance(error, NotOnDemandError):
        return ApiError(409, "not_on_demand", str(error), None, {"x-should-retry": "false"})
    if isinstance(error, ModelNotAllowedError):
        return ApiError(403, "model_not_allowed", str(error), "model")
    if isinstance(error, UnknownModelError):
        return ApiError(404, "model_not_found", str(error), "model")
    if isinstance(error, AmbiguousModelError):
        return invalid("model", str(error))
    if isinstance(error, WrongTaskError):
        return invalid("model", str(error), "unsupported_task")
    if isinstance(error, ModelInUseError):
        return ApiError(409, "model_in_use", str(error), None, {"x-should-retry": "false"})
    if isinstance(error, ModelGoneError):
        return ApiError(
            503, "model_changed", "The model was removed or replaced just now. Try again."
        )
    if isinstance(error, HungUpError):
        return ApiError(503, "shutting_down", "This API process is stopping. Try again.")
    if isinstance(error, HTTPException):
        headers = {name: value for name, value in error.get_headers() if name == "Allow"}
        code = error.name.lower().replace(" ", "_")
        return ApiError(error.code or 500, code, error.description or error.name, None, headers)
    log.error("A request failed: %s", request_id() if request else "a batch's line", exc_info=error)
    return ApiError(500, "internal_error", "The server failed. Its log has the cause.")


def no_such_route() -> ApiError:
    """Make a 404 that lists the routes, and notices a /v1 too few or too many."""
    rules = sorted(each.rule for each in current_app.url_map.iter_rules())
    paths = [
        rule for rule in dict.fromkeys(rules) if "<" not in rule and not rule.startswith("/v2/")
    ]
    asked = request.path[:200].rstrip("/")
    meant = "/v1" + re.sub("^(/v1)*", "", asked)
    hint = f" Did you mean '{meant}'? Check the client's base URL." if meant in paths else ""
    message = (
        f"There is no route {quoted(asked)}.{hint} These are served: {', '.join(paths)}."
        " /openapi.json describes them, and those below them."
    )
    return ApiError(404, "not_found", message)
