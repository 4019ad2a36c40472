"""Files, batches and result lines as OpenAI's clients expect them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, TypeVar, cast

from typing_extensions import TypedDict

from tokenspool.tasks.batches.files import File
from tokenspool.tasks.batches.lease import Entry, Result
from tokenspool.tasks.batches.store import Batch
from tokenspool.tasks.jobs.job import Job
from tokenspool.tasks.jobs.view import LineView
from tokenspool.web.batches.lines import fault
from tokenspool.web.dialects.openai.responses.wire import ResponseUsageJson
from tokenspool.web.http.openapi.declarations import PageJson
from tokenspool.web.http.request.answers import Spool, json_line
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.services import services

MAX_REASON_CHARACTERS = 500


class FileJson(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"]


class RequestCountsJson(TypedDict):
    total: int
    completed: int
    failed: int


class BatchJson(TypedDict):
    id: str
    object: Literal["batch"]
    status: str
    paused_at: int | None
    waiting_reason: dict[str, Any] | None
    endpoint: str
    model: str | None
    completion_window: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    errors: dict[str, Any] | None
    request_counts: RequestCountsJson
    cut_short: int
    stopped: int
    first_failure: str | None
    filename: str | None
    owner: str | None
    usage: ResponseUsageJson
    metadata: dict[str, Any]
    webhook: dict[str, Any] | None
    created_at: int
    expires_at: int
    finalizing_at: int | None
    in_progress_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None


Listed = TypeVar("Listed", FileJson, BatchJson)


def show_file(file: File) -> FileJson:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.name,
        "purpose": file.purpose,
        "status": "processed",
    }


def show_batch(batch: Batch) -> BatchJson:
    used, moments = batch.usage, batch.moments
    return {
        "id": batch.id,
        "object": "batch",
        # A pause is no status, since a client would take one that it does not know for an end.
        "status": batch.status,
        "paused_at": batch.paused_at,
        "waiting_reason": batch.waiting_reason if batch.status == "in_progress" else None,
        "endpoint": batch.endpoint,
        "model": batch.model,
        "completion_window": batch.window,
        "input_file_id": batch.input_file,
        "output_file_id": batch.output_file,
        "error_file_id": batch.error_file,
        "errors": {"object": "list", "data": batch.faults} if batch.faults else None,
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "cut_short": batch.cut_short,
        "stopped": batch.stopped,
        "first_failure": batch.first_failure,
        "filename": batch.name,
        "owner": services().keyring.name_of(batch.owner),
        "usage": {
            "input_tokens": used["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": used["cached_tokens"]},
            "output_tokens": used["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": used["prompt_tokens"] + used["completion_tokens"],
        },
        "metadata": batch.metadata,
        "webhook": batch.webhook,
        "created_at": batch.created_at,
        "expires_at": batch.deadline,
        "finalizing_at": moments["completed"],
        "in_progress_at": moments["in_progress"],
        "completed_at": moments["completed"],
        "failed_at": moments["failed"],
        "expired_at": moments["expired"],
        "cancelling_at": moments["cancelling"],
        "cancelled_at": moments["cancelled"],
    }


def show_page(shown: Iterator[Listed], limit: int) -> PageJson[Listed]:
    data = list(islice(shown, limit))
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    more = any(shown)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}


def answered(batch_id: str, entry: Entry, body: Mapping[str, Any], jobs: Sequence[Job]) -> Result:
    line = _line(batch_id, entry, 200, body, None, cast(LineView, jobs[0].view).get("headers"))
    # A prompt counts once, however many choices it has.
    firsts = [job for job in jobs if not job.view.get("choice")]
    prompt, cached = sum(j.prompt_tokens for j in firsts), sum(j.cached_tokens for j in firsts)
    written = sum(job.completion_tokens for job in jobs)
    cut = int(any(job.finish_reason == "length" for job in jobs))
    return Result(entry, "output", line.pieces(), line.size, prompt, written, cached, cut)


def refused(batch_id: str, entry: Entry, error: ApiError, was_run: bool = True) -> Result:
    body = {"error": error.describe()} if was_run else None
    line = _line(batch_id, entry, error.status, body, fault(error, entry.line))
    reason = error.message[:MAX_REASON_CHARACTERS].encode(errors="replace").decode()
    return Result(entry, "error", line.pieces(), line.size, reason=reason if was_run else "")


def _line(
    batch_id: str,
    entry: Entry,
    status: int,
    body: Mapping[str, Any] | None,
    error: dict[str, Any] | None,
    headers: dict[str, str] | None = None,
) -> Spool:
    line_id = f"batch_req_{batch_id[-16:]}{entry.line:06}"
    request_id = entry.jobs[0] if entry.jobs else line_id
    response: Any = body and {"status_code": status, "request_id": request_id, "body": body}
    if response and headers:
        response["headers"] = headers
    names = {"id": line_id, "custom_id": entry.custom_id, "line": entry.line}
    return json_line({**names, "response": response, "error": error})
