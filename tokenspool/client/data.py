"""What the client sends and gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypedDict

Status = Literal["queued", "running", "completed", "failed", "cancelled"]
OPEN_BATCH_STATUSES = ("validating", "in_progress", "finalizing", "cancelling")


class JobFields(TypedDict, total=False):
    """A job's request, beside its prompt. None is as good as an absent field."""

    messages: Sequence[Mapping[str, Any]] | None
    model: str | None
    max_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: bool | int | None
    ignore_eos: bool | None
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    truncation: Literal["disabled", "auto"] | None
    priority: Literal["high", "normal", "low"] | None
    timeout: float | str | None
    retention: float | str | None
    metadata: Mapping[str, Any] | None
    webhook_url: str | None


class PoolingFields(TypedDict, total=False):
    model: str | None
    truncation: Literal["disabled", "auto"] | None
    priority: Literal["high", "normal", "low"] | None
    timeout: float | str | None
    retention: float | str | None
    metadata: Mapping[str, Any] | None
    webhook_url: str | None


class EmbeddingFields(PoolingFields, total=False):
    """An embeddings request, beside its inputs."""

    dimensions: int | None
    prompt_name: str | None


class RerankFields(PoolingFields, total=False):
    """A rerank request, beside its query and documents."""

    top_n: int | None
    return_documents: bool | None
    rank_fields: Sequence[str] | None
    max_tokens_per_doc: int | None


@dataclass(frozen=True, kw_only=True)
class ResponseObject:
    # As the server sent it, with any fields that are newer than this client.
    raw: dict[str, Any] = field(repr=False, compare=False)

    @classmethod
    def load(cls, raw: dict[str, Any]) -> Self:
        known: dict[str, Any] = {each.name: raw.get(each.name) for each in fields(cls)}
        if known.get("usage"):
            known["usage"] = Usage.load(known["usage"])
        return cls(**known | {"raw": raw})


@dataclass(frozen=True)
class Usage(ResponseObject):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Ranked(ResponseObject):
    index: int  # among the documents that were sent
    relevance_score: float
    document: dict[str, Any] | None


@dataclass(frozen=True)
class Job(ResponseObject):
    id: str
    status: Status
    model: str
    text: str
    finish_reason: str | None
    usage: Usage
    error: dict[str, Any] | None
    queue_position: int | None
    attempts: int
    worker: str | None
    last_event_id: int
    priority: str
    metadata: dict[str, Any]
    request: dict[str, Any]
    webhook: dict[str, Any] | None
    created_at: float
    started_at: float | None
    finished_at: float | None
    expires_at: float | None
    waiting_reason: dict[str, Any] | None  # while no live worker can run it
    message: dict[str, Any] | None  # a chat's answer taken apart, once the job has ended
    message_finish_reason: str | None
    dropped_turns: int
    timings: dict[str, float | None]
    prompt_progress: dict[str, int] | None  # while a long prompt is computed
    request_id: str | None  # the X-Request-Id of the request that made it

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "running")


@dataclass(frozen=True)
class Token(ResponseObject):
    id: int
    token_id: int
    text: str
    logprob: float | None
    top_logprobs: list[dict[str, Any]] | None
    delta: dict[str, Any] | None = None  # its part of the job's message, if that was asked for


@dataclass(frozen=True)
class End(ResponseObject):
    """A stream's last event. Its text is what was still held back, most often nothing."""

    id: int
    status: Status
    finish_reason: str
    text: str
    usage: Usage
    error: dict[str, Any] | None
    delta: dict[str, Any] | None = None


Event = Token | End


class BatchFields(TypedDict, total=False):
    endpoint: str
    completion_window: str | None
    metadata: Mapping[str, Any] | None
    output_expires_after: Mapping[str, Any] | None
    webhook_url: str | None


@dataclass(frozen=True)
class Batch(ResponseObject):
    id: str
    status: str
    endpoint: str
    request_counts: dict[str, int]
    errors: dict[str, Any] | None
    metadata: dict[str, Any]
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    paused_at: int | None
    waiting_reason: dict[str, Any] | None  # while its key's budget is spent

    @property
    def has_ended(self) -> bool:
        return self.status not in OPEN_BATCH_STATUSES


@dataclass(frozen=True)
class BatchResult(ResponseObject):
    """One request's result: the `body` that its route answered, or an `error`."""

    custom_id: str
    body: dict[str, Any] | None
    error: dict[str, Any] | None

    @classmethod
    def load(cls, raw: dict[str, Any]) -> Self:
        body = None if raw["error"] else raw["response"]["body"]
        return cls(raw["custom_id"], body, raw["error"], raw=raw)

    @property
    def job(self) -> Job | None:
        """The body as a job, for a request to /v1/jobs that succeeded."""
        return Job.load(self.body) if self.body and "attempts" in self.body else None


@dataclass(frozen=True)
class DailyUsage(ResponseObject):
    """What one key used of one model on one day. `key` is None for --api-key, and with no keys."""

    day: str
    key: str | None
    key_name: str | None
    model: str
    jobs: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class ApiKey(ResponseObject):
    id: str | None
    name: str | None
    status: Literal["active", "expired", "revoked"]
    admin: bool
    created_at: float | None
    expires_at: float | None
    max_jobs: int | None
    max_storage: int | None
    highest_priority: str
    tokens_per_day: int | None
    models: list[str] | None
    today: dict[str, int | None]
    notice: str | None  # of what may surprise whoever has just made or changed it
    key: str | None = field(repr=False)  # the secret, only when it has just been made


@dataclass(frozen=True)
class Model(ResponseObject):
    id: str
    task: str
    state: str
    reason: str | None
    default: bool
    workers: int
    queued: int
    max_model_len: int
