"""A job as data: what is submitted, and what can be read back."""

import math
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic_core import from_json

from tokenspool.tasks.images.store import ImageFile
from tokenspool.tasks.jobs.spec import PRIORITIES, JobSpec, Kind, Priority
from tokenspool.tasks.jobs.timings import (
    PromptProgress,
    Timings,
    load_prompt_progress,
    load_timings,
)
from tokenspool.tasks.jobs.view import PlainView, View
from tokenspool.tasks.jobs.waiting import WaitingReasonJson
from tokenspool.tasks.redis.records import compact, dump_large, load_large
from tokenspool.tasks.webhooks.webhook import Webhook

Status = Literal["queued", "running", "completed", "failed", "cancelled"]
STATUSES: tuple[Status, ...] = get_args(Status)
OPEN = ("queued", "running")
ENDED = ("completed", "failed", "cancelled")
# With `store: false`, a job is kept only for its own call to read.
UNSTORED_SECONDS = 60
JOB_ID = re.compile(r"job_[0-9a-f]{40}")


def new_id(prefix: str) -> str:
    """Make an id of the time and 104 random bits, so ids sort and a deleted one is a cursor."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(13)}"


def new_job_id() -> str:
    return new_id("job_")


class Link(NamedTuple):
    """What a job adds to a conversation. It is kept while its job is, or a link that follows it."""

    follows: str  # the job that made the link before, or "" for the first
    items: list[dict[str, Any]]

    def stored_fields(self) -> dict[str, str]:
        return {"follows": self.follows, "items": dump_large(self.items).decode()}


@dataclass(slots=True)
class NewJob:
    spec: JobSpec
    retention: float
    request: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    priority: Priority = "normal"
    timeout: float | None = None
    view: View = field(default_factory=PlainView)
    id: str = field(default_factory=new_job_id)
    webhook: Webhook | None = None
    link: Link | None = None
    vector_bytes: int = 0  # the size of the results of an embedding or a reranking job
    budgeted: int | None = None  # how many tokens of answer to reserve from its key's budget
    # The images of its prompt, and any others in its request or link, each listed once.
    images: list[ImageFile] = field(default_factory=list)
    # Whether to keep it out of the archive, since its batch or call will soon erase or expire it.
    stays: bool = False
    request_id: str = ""
    trace: str = ""  # what its spans need of its request, if that is traced

    def as_submitted(self, job_id: str, model: str) -> "Job":
        """Show the job as it was stored, for when Redis went away before it was read back."""
        counts = dict.fromkeys(("tokens", "cached", "attempts"), 0)
        stored = dict.fromkeys(STORED_FIELDS, None) | counts | self.stored_fields()
        stored |= {"status": "queued", "model": model, "owner": "", "history": ""}
        stored |= {"kind": self.spec.kind, "prompt_tokens": len(self.spec.prompt)}
        stored |= {"priority": PRIORITIES.index(self.priority), "created": int(time.time() * 1000)}
        return Job.from_stored(job_id, 0, "", stored)

    def stored_fields(self) -> dict[str, str | int]:
        return {
            "spec": self.spec.dumps(),
            "request": dump_large(self.request).decode(),
            "metadata": compact(self.metadata) if self.metadata else "{}",
            "view": dump_large(self.view).decode(),
            "retention": math.ceil(self.retention * 1000),
            **({"request_id": self.request_id} if self.request_id else {}),
            **({"trace": self.trace} if self.trace else {}),
            **(self.webhook.stored_fields() if self.webhook else {}),
            **({"stays": 1} if self.stays else {}),
            **(self.link.stored_fields() if self.link else {}),
        }


@dataclass
class PastAttempt:
    number: int
    worker: str
    started_at: float
    finished_at: float | None
    tokens: int
    outcome: str | None


@dataclass(slots=True)
class Job:
    id: str
    kind: Kind
    needs: str  # the abilities that it needs of a worker, with commas between them
    status: Status
    model: str
    owner: str
    priority: Priority
    queue_position: int | None
    text: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    finish_reason: str | None
    error: dict[str, str] | None
    attempts: int
    history: list[PastAttempt]
    worker: str | None
    request: dict[str, Any]
    metadata: dict[str, Any]
    view: View
    created_at: float
    started_at: float | None
    finished_at: float | None
    expires_at: float | None
    webhook: dict[str, Any] | None = None  # how its delivery stands
    waiting_reason: WaitingReasonJson | None = None
    timings: Timings = field(default_factory=Timings)
    prompt_progress: PromptProgress | None = None
    request_id: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status in OPEN

    @property
    def last_event_id(self) -> int:
        return self.completion_tokens + (not self.is_open)

    @property
    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "cached_tokens": self.cached_tokens,
        }

    @classmethod
    def from_stored(cls, job_id: str, position: int, text: str, stored: dict[str, Any]) -> Self:
        attempts, tokens = int(stored["attempts"]), int(stored["tokens"])
        history = _history(stored["history"].splitlines(), attempts, tokens)
        paused = _paused(history, _seconds(stored["finished"]))
        is_running = stored["status"] == "running"
        return cls(
            id=job_id,
            kind=stored["kind"],
            needs=stored["needs"] or "",
            status=stored["status"],
            model=stored["model"],
            owner=stored["owner"],
            priority=PRIORITIES[int(stored["priority"])],
            queue_position=position or None,
            text=text if stored["status"] in OPEN else text + from_json(stored["held"]),
            prompt_tokens=int(stored["prompt_tokens"]),
            completion_tokens=tokens,
            cached_tokens=int(stored["cached"]),
            finish_reason=stored["finish_reason"],
            error=_optional(stored["error"]),
            attempts=attempts,
            history=history,
            worker=None if stored["status"] == "queued" else stored["worker"],
            request=load_large(stored["request"]),
            metadata=from_json(stored["metadata"]),
            view=load_large(stored["view"]),
            created_at=int(stored["created"]) / 1000,
            started_at=_seconds(stored["started"]),
            finished_at=_seconds(stored["finished"]),
            expires_at=_seconds(stored["expires"]),
            webhook=_optional(stored["delivery"]),
            request_id=stored.get("request_id"),
            timings=load_timings(stored, paused),
            prompt_progress=load_prompt_progress(
                stored["prompt_progress"] if is_running else None, tokens
            ),
        )


# What `Job.load` reads, apart from `request` and `view`, which may be large.
STORED_FIELDS = (
    *("kind", "needs", "model", "owner", "priority", "held", "prompt_tokens", "tokens", "cached"),
    *("finish_reason", "error", "attempts", "history", "worker", "metadata"),
    *("created", "started", "finished", "expires", "delivery"),
    *("first_token_at", "token_at", "prompt_progress", "request_id"),
)


def _history(lines: list[str], attempts: int, tokens: int) -> list[PastAttempt]:
    """Parse lines of `worker start tokens_before`, then `end tokens_after outcome` if ended."""
    history = []
    for number, line in enumerate(lines, attempts - len(lines) + 1):
        worker, start, before, *ending = line.split(" ")
        end, after, outcome = ending[:3] if ending else ("", str(tokens), "")
        made = int(after) - int(before)
        history.append(
            PastAttempt(number, worker, int(start) / 1000, _seconds(end), made, outcome or None)
        )
    return history


def _paused(history: list[PastAttempt], finished_at: float | None) -> float:
    """Add up the time from each attempt's end to the next one's start, or to the job's end."""
    resumed = [*(each.started_at for each in history[1:]), finished_at]
    pairs = zip(history, resumed, strict=False)
    return sum(until - each.finished_at for each, until in pairs if until and each.finished_at)


def _optional(stored: str | None) -> Any:
    return from_json(stored) if stored else None


def _seconds(milliseconds: str | None) -> float | None:
    return int(milliseconds) / 1000 if milliseconds else None
