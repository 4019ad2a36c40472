"""Batches as the routes use them: create, read, pause, resume, cancel and delete."""

import json
import math
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, Self

from tokenspool.tasks.errors import raise_refusal
from tokenspool.tasks.jobs.job import new_id
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.jobs.traces import UNKNOWN, Origin
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import compact
from tokenspool.tasks.webhooks.webhook import Webhook

USAGE = ("prompt_tokens", "completion_tokens", "cached_tokens")
MOMENTS = ("in_progress", "completed", "failed", "expired", "cancelling", "cancelled")


@dataclass(frozen=True)
class NewBatch:
    input_file: str
    endpoint: str
    window: str  # as the caller wrote it
    window_seconds: float
    retention: float
    metadata: dict[str, Any]
    # What its jobs need of the caller, who is gone by the time that they are made.
    caller: dict[str, Any]
    webhook: Webhook | None = None
    origin: Origin = UNKNOWN
    table: str = ""  # the file from which `input_file` was made. Both then belong to the batch.
    earlier: str = ""  # a file with the answers that the table has already. It belongs to it too.
    name: str = ""  # the input file's name


@dataclass(frozen=True)
class Batch:
    id: str
    status: str
    owner: str
    caller: dict[str, Any]
    origin: Origin
    endpoint: str
    model: str | None
    default_model: str | None  # of the lines that name none, once one has been submitted
    window: str
    name: str | None
    input_file: str
    earlier_file: str | None
    output_file: str | None
    error_file: str | None
    total: int
    completed: int
    cut_short: int  # those of `completed` that the token limit ended
    failed: int
    stopped: int  # those of `failed` that a cancel or the deadline left without an answer
    first_failure: str | None
    usage: dict[str, int]
    faults: list[dict[str, Any]]
    metadata: dict[str, Any]
    webhook: dict[str, Any] | None
    # The last line that was taken from the input, and where the next one starts.
    line: int
    offset: int
    created_at: int
    deadline: int
    paused_at: int | None
    waiting_reason: dict[str, Any] | None
    moments: dict[str, int | None]

    @classmethod
    def from_stored(cls, batch_id: str, stored: dict[str, str]) -> Self:
        def whole(name: str) -> int:
            return int(stored.get(name, 0))

        is_stopped = {"cancelling_at", "overdue"} & stored.keys()
        return cls(
            id=batch_id,
            status=stored["status"],
            owner=stored["owner"],
            caller=json.loads(stored["caller"]),
            origin=Origin(*json.loads(stored["origin"])) if "origin" in stored else UNKNOWN,
            endpoint=stored["endpoint"],
            model=stored.get("model") or None,
            default_model=stored.get("default_model"),
            window=stored["window"],
            name=stored.get("name"),
            input_file=stored["input"],
            earlier_file=stored.get("earlier"),
            output_file=stored["output"] if whole("output_lines") else None,
            error_file=stored["error"] if whole("error_lines") else None,
            total=whole("total"),
            completed=whole("output_lines"),
            cut_short=whole("cut_short"),
            failed=whole("error_lines"),
            stopped=whole("error_lines") - whole("failures") if is_stopped else 0,
            first_failure=stored.get("first_failure"),
            usage={name: whole(name) for name in USAGE},
            faults=json.loads(stored.get("faults", "[]")),
            metadata=json.loads(stored["metadata"]),
            webhook=json.loads(stored.get("delivery", "null")),
            line=whole("line"),
            offset=whole("offset"),
            created_at=whole("created") // 1000,
            deadline=whole("deadline") // 1000,
            paused_at=whole("paused") // 1000 or None,
            waiting_reason=json.loads(stored.get("waiting_reason", "null")),
            moments={name: whole(f"{name}_at") // 1000 or None for name in MOMENTS},
        )


class Batches:
    def __init__(self, redis: RedisClient):
        self._redis = redis

    def create(self, batch: NewBatch, admission: Admission, sees_all: bool = False) -> str:
        """Store a batch and return its id, or a retry's first. `max_open` counts batches."""
        optional = {"table": batch.table, "earlier": batch.earlier, "name": batch.name}
        fields = {
            "endpoint": batch.endpoint,
            "window": batch.window,
            "retention": str(math.ceil(batch.retention * 1000)),
            "metadata": compact(batch.metadata),
            "caller": compact(batch.caller),
            "origin": compact(list(batch.origin)),
            "output": new_id("file-"),
            "error": new_id("file-"),
            **{name: value for name, value in optional.items() if value},
            **(batch.webhook.stored_fields() if batch.webhook else {}),
        }
        answer = self._redis.run_durably(
            "batches/create",
            *(new_id("batch_"), admission.owner, batch.input_file),
            *(admission.idempotency, admission.fingerprint),
            *(math.ceil(batch.window_seconds * 1000), admission.max_open or 2**31, int(sees_all)),
            *chain.from_iterable(fields.items()),
        )
        raise_refusal(answer)
        return str(answer[1])

    def made_under(self, idempotency: str) -> str | None:
        """Return the id of the batch that an earlier try made, if it is still there."""
        found: str | None = self._redis.call("HGET", key("idempotency", idempotency), "ids")
        return found

    def get(self, batch_id: str) -> Batch | None:
        with self._redis.commands() as client:
            stored: Any = client.hgetall(key("batch", batch_id))
        return Batch.from_stored(batch_id, stored) if stored else None

    def control(self, batch_id: str, verb: Literal["pause", "resume", "cancel"]) -> None:
        """Pause, resume or cancel a batch. One that has ended or is cancelling stays so."""
        self._redis.run("batches/control", batch_id, verb)

    def delete(self, batch_id: str) -> None:
        while self._redis.run("batches/delete", batch_id):
            pass
