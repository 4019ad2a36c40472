"""The /v1/batches routes."""

import re
from dataclasses import asdict
from typing import Annotated, Literal

from flask import Blueprint
from pydantic import Field

from tokenspool.tasks.batches.store import Batch, Batches, NewBatch
from tokenspool.tasks.config.settings import YEAR
from tokenspool.tasks.errors import (
    FileGoneError,
    KeyReusedError,
    NotInputError,
    OwnerFullError,
    RedisAwayError,
)
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.units import parse_seconds
from tokenspool.web.batches.endpoints import ENDPOINTS
from tokenspool.web.batches.file_routes import ID, no_such_file, own_ids
from tokenspool.web.batches.lines import with_version
from tokenspool.web.batches.upload import Lifetime
from tokenspool.web.batches.wire import BatchJson, show_batch, show_page
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, After, DeletedJson, PageJson, takes
from tokenspool.web.http.request import query
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.errors import ApiError, invalid, quoted
from tokenspool.web.http.request.fields import WHOLE, Metadata, Strict
from tokenspool.web.http.request.origin import origin
from tokenspool.web.http.services import services
from tokenspool.web.relay.webhooks.guard import webhook_for
from tokenspool.web.submit.intake import idempotency, key_reused

routes = Blueprint("batches", __name__, url_prefix="/v1/batches")

MAX_OPEN_BATCHES = 100
MAX_PAGE_SIZE = 100
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]


class ExpiresAfter(Strict):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[Lifetime, WHOLE]


class BatchRequest(Strict):
    input_file_id: str
    endpoint: str = Field(description=f"One of {', '.join(ENDPOINTS)}.")
    completion_window: str = Field("24h", description="A number and s, m, h or d; at most 365d.")
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = Field(None, description="From the batch's end.")
    webhook_url: str | None = Field(None, description="It gets one event, at the batch's end.")


@routes.post("")
@takes(BatchRequest, IDEMPOTENT)
def create() -> BatchJson:
    """Create a batch."""
    body = read_body()
    return create_batch(validate(BatchRequest, body), idempotency(body))


def create_batch(
    asked: BatchRequest, once: tuple[str, str], table: str = "", earlier: str = ""
) -> BatchJson:
    """Make a batch. `once` is as `idempotency` gives it, and the rest as in `NewBatch`."""
    settings, who = services().settings, caller()
    kept = asked.output_expires_after
    input_id = asked.input_file_id if ID.fullmatch(asked.input_file_id) else ""
    file = services().files.get(input_id)
    batch = NewBatch(
        input_file=input_id,
        endpoint=query.parse("endpoint", with_version(asked.endpoint), Literal[*ENDPOINTS]),
        window=asked.completion_window,
        window_seconds=_seconds(asked.completion_window),
        retention=kept.seconds if kept else settings.batch_retention,
        metadata=asked.metadata or {},
        caller=asdict(who),
        webhook=webhook_for(asked.webhook_url or settings.webhook_url, "batch", settings),
        origin=origin(),
        table=table,
        earlier=earlier,
        name=file.name if file else "",
    )
    admission = Admission(who.owner, None, MAX_OPEN_BATCHES, *once)
    batch_id = None
    try:
        batch_id = Batches(services().redis).create(batch, admission, who.sees_all)
        return show_batch(find_batch(batch_id))
    except FileGoneError:
        raise no_such_file(asked.input_file_id, "input_file_id") from None
    except NotInputError:
        raise invalid("input_file_id", "That file's purpose is not batch.") from None
    except KeyReusedError:
        raise key_reused() from None
    except OwnerFullError:
        message = f"{MAX_OPEN_BATCHES} batches may be unfinished at a time. Try again later."
        raise ApiError(429, "too_many_batches", message) from None
    except RedisAwayError as error:
        if admission.idempotency or not (batch_id or error.may_have_run):
            raise
        message = f"{error.reason}, and the batch may have been stored. List them first."
        raise ApiError(
            503, "redis_unavailable", message, None, {"x-should-retry": "false"}
        ) from error


@routes.get("")
def list_batches(*, limit: Limit = 20, after: After = "") -> PageJson[BatchJson]:
    """List batches."""
    batches = filter(None, map(Batches(services().redis).get, own_ids("batch", after)))
    return show_page(map(show_batch, batches), limit)


@routes.get("/<batch_id>")
def get(batch_id: str) -> BatchJson:
    """Read a batch."""
    return show_batch(find_batch(batch_id))


@routes.delete("/<batch_id>")
def delete(batch_id: str) -> DeletedJson:
    """Delete a batch, with its jobs and results."""
    Batches(services().redis).delete(find_batch(batch_id).id)
    return {"id": batch_id, "object": "batch", "deleted": True}


@routes.post("/<batch_id>/cancel")
def cancel(batch_id: str) -> BatchJson:
    """Cancel a batch."""
    return _steer(batch_id, "cancel")


@routes.post("/<batch_id>/pause")
def pause(batch_id: str) -> BatchJson:
    """Pause a batch."""
    return _steer(batch_id, "pause")


@routes.post("/<batch_id>/resume")
def resume(batch_id: str) -> BatchJson:
    """Resume a batch."""
    return _steer(batch_id, "resume")


def _steer(batch_id: str, verb: Literal["pause", "resume", "cancel"]) -> BatchJson:
    Batches(services().redis).control(find_batch(batch_id).id, verb)
    return get(batch_id)


def find_batch(batch_id: str) -> Batch:
    batch = Batches(services().redis).get(batch_id) if ID.fullmatch(batch_id) else None
    if not batch or not caller().sees(batch.owner):
        message = f"There is no batch {quoted(batch_id)}. It may have expired or been deleted."
        raise ApiError(404, "batch_not_found", message)
    return batch


def _seconds(window: str) -> int:
    found = re.fullmatch(r"[0-9]{1,9}[smhd]", window)
    if not found or not 0 < (seconds := int(parse_seconds(window))) <= YEAR:
        message = f"completion_window must be like 24h or 7d, up to 365d, not {quoted(window)}."
        raise invalid("completion_window", message)
    return seconds
