"""The shapes of the answers on OpenAI's routes."""

from typing import Any, Literal

from tokenspool.tasks.jobs.job import Status
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.web.http.openapi.job_answers import Answer, AssistantMessage, Deleted


class Model(Answer):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    workers: int
    queued: int
    default: bool
    task: Kind
    dimensions: int | None
    served_at: float


class RemovedModel(Deleted):
    failed_jobs: int


class Models(Answer):
    object: Literal["list"]
    data: list[Model]


class Embedding(Answer):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddedInputs(Answer):
    total: int
    embedded: int
    truncated: int


class EmbeddingUsage(Answer):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Answer):
    """`data` is empty until the job has completed."""

    object: Literal["list"]
    id: str
    status: Status
    error: dict[str, str] | None
    model: str
    inputs: EmbeddedInputs
    usage: EmbeddingUsage
    data: list[Embedding]


class Usage(Answer):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Chance(Answer):
    token: str
    logprob: float
    bytes: list[int]


class Logprob(Chance):
    top_logprobs: list[Chance]


class ChatLogprobs(Answer):
    content: list[Logprob]


class ChatChoice(Answer):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class Envelope(Answer):
    id: str
    created: int
    model: str
    usage: Usage


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextLogprobs(Answer):
    """With echo, the first token has no probability."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Answer):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"]


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ContentPart(Answer):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str
    logprobs: list[Logprob] | None = None


class ResponseItem(Answer):
    id: str
    type: Literal["message", "reasoning", "function_call", "function_call_output"]
    status: Literal["in_progress", "completed", "incomplete"]
    role: str | None = None
    content: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None


class ResponseUsage(Answer):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(Answer):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    model: str
    output: list[ResponseItem]
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    usage: ResponseUsage | None
    background: bool
    previous_response_id: str | None
    metadata: dict[str, Any]


class InputTokens(Answer):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Tokenized(Answer):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Answer):
    prompt: str


class File(Answer):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"]


class RequestCounts(Answer):
    total: int
    completed: int
    failed: int


class Batch(Answer):
    id: str
    object: Literal["batch"]
    status: str
    endpoint: str
    model: str | None
    completion_window: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    errors: dict[str, Any] | None
    request_counts: RequestCounts
    usage: ResponseUsage
    metadata: dict[str, Any]
    webhook: dict[str, Any] | None
    created_at: int
    expires_at: int
    paused_at: int | None
    completed_at: int | None
