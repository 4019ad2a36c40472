"""The shapes of the answers about jobs, workers, files and batches. More fields may be added."""

from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from tokenspool.tasks.jobs.job import Status
from tokenspool.tasks.jobs.spec import Kind, Priority

T = TypeVar("T")


class Answer(BaseModel):
    # Only the document needs these, so an API process does not build them as it starts.
    model_config = ConfigDict(defer_build=True)


class Error(Answer):
    message: str
    type: str
    code: str
    param: str | None


class Refusal(Answer):
    error: Error


class Page(Answer, Generic[T]):
    data: list[T]
    has_more: bool
    next_after: str | None = None


class FirstRow(Answer):
    row: int
    text: str


class TablePreview(Answer):
    problem: str | None
    columns: list[str]
    wordiest_column: str | None
    prompts: int
    first_prompts: list[str]
    notes: list[str]
    sheet: str | None
    sheets: list[str]
    separator: str | None
    header_row: int | None
    first_rows: list[FirstRow]


class Deleted(Answer):
    id: str
    object: str
    deleted: Literal[True]


class JobUsage(Answer):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Attempt(Answer):
    number: int
    worker: str
    started_at: float
    finished_at: float | None
    tokens: int
    outcome: str | None


class WaitingReason(Answer):
    """Why no live worker can run a queued job."""

    code: str
    message: str


class Timings(Answer):
    queue_seconds: float | None
    prompt_seconds: float | None
    first_token_seconds: float | None
    paused_seconds: float | None
    tokens_per_second: float | None


class PromptProgress(Answer):
    processed: int
    total: int


class FunctionCall(Answer):
    name: str
    arguments: str


class ChatCall(Answer):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(Answer):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatCall] | None = None


class JobState(Answer):
    """All that a job's cancel token gets to see."""

    id: str
    status: Status
    finish_reason: Literal["stop", "length", "cancelled", "timeout", "error"] | None


class Job(JobState):
    model: str
    text: str
    message: AssistantMessage | None
    message_finish_reason: str | None
    dropped_turns: int
    usage: JobUsage
    error: Error | None
    queue_position: int | None
    waiting_reason: WaitingReason | None
    prompt_progress: PromptProgress | None
    timings: Timings
    attempts: int
    attempt_history: list[Attempt]
    worker: str | None
    owner: str | None
    last_event_id: int
    priority: Priority
    metadata: dict[str, Any]
    request: dict[str, Any]
    webhook: dict[str, Any] | None
    stream_url: str
    cancel_url: str
    created_at: float
    started_at: float | None
    finished_at: float | None
    expires_at: float | None


class Health(Answer):
    status: Literal["ok"]


class Ready(Answer):
    status: Literal["ready"]
    models: list[str]


class Worker(Answer):
    id: str
    model: str
    device: str
    concurrency: int
    running: int
    context_length: int
    seen_at: float


class Workers(Answer):
    data: list[Worker]


class Queue(Answer):
    depth: int
    oldest_wait_seconds: float | None


class ModelStatus(Answer):
    model: str
    task: Kind
    default: bool
    workers: int
    slots: int
    running: int
    queued: int
    queues: dict[Priority, Queue]
    completion_tokens: int


class MissingWorker(Answer):
    id: str
    model: str | None
    seen_at: float


class RedisMemory(Answer):
    memory_bytes: int | None
    memory_limit_bytes: int | None


class DeploymentStatus(Answer):
    status: Literal["ok", "degraded", "no_worker"]
    time: float
    queued: int
    running: int
    models: list[ModelStatus]
    missing_workers: list[MissingWorker]
    api_processes: int
    open_streams: int
    redis: RedisMemory
