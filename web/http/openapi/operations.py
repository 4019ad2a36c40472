"""What each route takes and gives. A request's type is the one that validates it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tokenspool.web.batches import file_routes
from tokenspool.web.batches import routes as batch_routes
from tokenspool.web.batches.tables.routes import TableRequest
from tokenspool.web.dialects.anthropic.request import MessagesRequest
from tokenspool.web.dialects.jobs import routes as job_routes
from tokenspool.web.dialects.jobs.request import JobRequest
from tokenspool.web.dialects.jobs.wire import CONTENT_TYPES
from tokenspool.web.dialects.openai.chat.request import ChatRequest
from tokenspool.web.dialects.openai.completions.request import CompletionRequest
from tokenspool.web.dialects.openai.embeddings.request import EmbeddingRequest
from tokenspool.web.dialects.openai.models import DefaultModelRequest
from tokenspool.web.dialects.openai.responses import routes as response_routes
from tokenspool.web.dialects.openai.responses.request import ResponseRequest
from tokenspool.web.dialects.openai.tokens import DetokenizeRequest, TokenizeRequest
from tokenspool.web.dialects.triton.request import GenerateRequest
from tokenspool.web.http.openapi import anthropic_answers as anthropic
from tokenspool.web.http.openapi import openai_answers as openai
from tokenspool.web.http.openapi import triton_answers as triton
from tokenspool.web.http.openapi.job_answers import (
    Deleted,
    DeploymentStatus,
    Health,
    Job,
    JobState,
    Page,
    Ready,
    TablePreview,
    Workers,
)
from tokenspool.web.http.request.fields import MAX_TOKENS
from tokenspool.web.page import routes as page
from tokenspool.web.submit.waiting import MAX_WAIT_SECONDS


@dataclass(frozen=True)
class Operation:
    """One route. `answers` gives each status its bodies: a type for JSON, else a content type."""

    summary: str
    answers: dict[int, list[Any]]
    body: type[BaseModel] | None = None
    query: dict[str, Any] = field(default_factory=dict)
    headers: tuple[str, ...] = ()
    form: dict[str, Any] | None = None


def integer(least: int, most: int, description: str | None = None) -> Any:
    return Annotated[int, Field(ge=least, le=most, description=description)]


def paging(most: int) -> dict[str, Any]:
    after = Annotated[str, Field(description="The last id of the page before.")]
    return {"limit": integer(1, most), "after": after}


def gives(summary: str, *bodies: Any, **query: Any) -> Operation:
    return Operation(summary, {200: list(bodies)}, query=query)


def makes(summary: str, body: type[BaseModel], *bodies: Any) -> Operation:
    return Operation(summary, {200: list(bodies)}, body, headers=("Idempotency-Key",))


SSE = "text/event-stream"
STREAMS = [each.partition(";")[0] for each in CONTENT_TYPES.values()]
FORMAT = {
    "format": Literal[*CONTENT_TYPES],
    "deltas": Annotated[bool, Field(description="Each event also has its part of the message.")],
}
ORDER = Literal["asc", "desc"]
TOKEN = Annotated[str, Field(description="In place of a key, as in the job's own URLs.")]
WAIT = Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)]
UPLOAD = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"enum": ["batch", "table"]},
        "expires_after[seconds]": {"type": "integer", "minimum": 1},
    },
}

# Triton's routes with a version share the entry of those without.
OPERATIONS = {
    "POST /v1/jobs": Operation(
        "Submit a job; with stream, also follow it",
        {202: [Job], 200: STREAMS},
        JobRequest,
        FORMAT,
        ("Idempotency-Key",),
    ),
    "GET /v1/jobs": gives(
        "List jobs, newest first; metadata.KEY=VALUE also filters",
        Page[Job],
        status=Annotated[str, Field(description="One, or several joined by commas.")],
        search=Annotated[
            str, Field(description="An id, or words of its request, text or metadata.")
        ],
        **paging(job_routes.MAX_PAGE_SIZE),
    ),
    "GET /v1/jobs/{job_id}": gives(
        "Read a job, or wait so many seconds for its end",
        Job,
        wait=WAIT,
    ),
    "GET /v1/jobs/{job_id}/stream": Operation(
        "Follow a job's events; 204 when the reader has them all",
        {200: STREAMS, 204: []},
        query={"after": integer(0, MAX_TOKENS, "The last event read."), "token": TOKEN, **FORMAT},
        headers=("Last-Event-ID",),
    ),
    "POST /v1/jobs/{job_id}/cancel": gives("Cancel a job", Job | JobState, token=TOKEN),
    "DELETE /v1/jobs/{job_id}": Operation("Cancel a job and erase it", {204: []}),
    "GET /v1/workers": gives("List the live workers", Workers),
    "GET /v1/status": gives("Queues, workers and Redis's memory", DeploymentStatus),
    "GET /health": gives("Whether this process lives", Health),
    "GET /ready": gives("Whether Redis takes new jobs and a worker is up", Ready),
    "GET /metrics": gives("Metrics for Prometheus", "text/plain"),
    "GET /openapi.json": gives("This document", dict[str, Any]),
    "GET /": gives("The page", "text/html"),
    "GET /client.js": gives("A browser client that reconnects", "text/javascript"),
    "GET /page/{name}": gives("One of the page's files", *page.TYPES.values()),
    "GET /v1/models": gives("List the models", openai.Models),
    "GET /v1/models/{name}": gives("Read a model", openai.Model),
    "DELETE /v1/models/{name}": gives(
        "Remove a model that has no worker, and fail its waiting jobs; for admins",
        openai.RemovedModel,
    ),
    "POST /v1/default_model": Operation(
        "Choose the model of the requests that name none; for admins",
        {200: [openai.Models]},
        DefaultModelRequest,
    ),
    "POST /v1/chat/completions": makes("Complete a chat", ChatRequest, openai.ChatCompletion, SSE),
    "POST /v1/completions": makes("Complete prompts", CompletionRequest, openai.Completion, SSE),
    "POST /v1/responses": makes("Create a response", ResponseRequest, openai.Response, SSE),
    "GET /v1/responses/{response_id}": gives(
        "Read a response, or resume its stream",
        openai.Response,
        SSE,
        stream=bool,
        starting_after=integer(-1, MAX_TOKENS, "The last sequence_number read."),
    ),
    "POST /v1/responses/{response_id}/cancel": gives("Cancel a response", openai.Response),
    "DELETE /v1/responses/{response_id}": gives("Cancel a response and erase it", Deleted),
    "GET /v1/responses/{response_id}/input_items": gives(
        "List a response's conversation",
        Page[openai.ResponseItem],
        order=ORDER,
        **paging(response_routes.MAX_PAGE_SIZE),
    ),
    "POST /v1/responses/input_tokens": Operation(
        "Count the tokens of a response's prompt", {200: [openai.InputTokens]}, ResponseRequest
    ),
    "POST /v1/messages": makes("Answer a chat", MessagesRequest, anthropic.AnthropicMessage, SSE),
    "POST /v1/messages/count_tokens": Operation(
        "Count the tokens of a chat's prompt", {200: [anthropic.TokenCount]}, MessagesRequest
    ),
    "POST /tokenize": Operation(
        "Turn a prompt or a chat into token ids", {200: [openai.Tokenized]}, TokenizeRequest
    ),
    "POST /detokenize": Operation(
        "Turn token ids into text", {200: [openai.Detokenized]}, DetokenizeRequest
    ),
    "POST /v1/embeddings": Operation(
        "Embed texts; with background, only submit them",
        {200: [openai.Embeddings], 202: [openai.Embeddings]},
        EmbeddingRequest,
        headers=("Idempotency-Key",),
    ),
    "GET /v1/embeddings/{embedding_id}": gives(
        "Read an embedding job and its vectors, or wait so many seconds for its end",
        openai.Embeddings,
        wait=WAIT,
    ),
    "POST /v1/files": Operation("Upload a batch's input", {200: [openai.File]}, form=UPLOAD),
    "GET /v1/files": gives(
        "List files",
        Page[openai.File],
        order=ORDER,
        purpose=str,
        **paging(file_routes.MAX_PAGE_SIZE),
    ),
    "GET /v1/files/{file_id}": gives("Read a file's description", openai.File),
    "GET /v1/files/{file_id}/content": gives("Download a file", "application/octet-stream"),
    "DELETE /v1/files/{file_id}": gives("Delete a file; 409 while a batch uses it", Deleted),
    "POST /v1/batches": makes("Create a batch", batch_routes.BatchRequest, openai.Batch),
    "GET /v1/batches": gives(
        "List batches", Page[openai.Batch], **paging(batch_routes.MAX_PAGE_SIZE)
    ),
    "GET /v1/batches/{batch_id}": gives("Read a batch", openai.Batch),
    "DELETE /v1/batches/{batch_id}": gives("Delete a batch, with its jobs and results", Deleted),
    "POST /v1/batches/{batch_id}/cancel": gives("Cancel a batch", openai.Batch),
    "POST /v1/batches/{batch_id}/pause": gives("Pause a batch", openai.Batch),
    "POST /v1/batches/{batch_id}/resume": gives("Resume a batch", openai.Batch),
    "POST /v1/tables/preview": Operation(
        "Show a table's columns and first prompts", {200: [TablePreview]}, TableRequest
    ),
    "POST /v1/tables/batches": Operation(
        "Make a batch from a table", {200: [openai.Batch]}, TableRequest
    ),
    "GET /v1/tables/batches/{batch_id}/results": gives(
        "Download the table with the answers so far", "application/octet-stream"
    ),
    "GET /v2": gives("The server's metadata", triton.ServerMetadata),
    "GET /v2/health/live": gives("Whether this process lives", dict[str, bool]),
    "GET /v2/health/ready": gives("Whether a worker is up; else 400", dict[str, bool]),
    "POST /v2/repository/index": gives("List the models", list[triton.IndexEntry]),
    "GET /v2/models/{name}": gives("A model's metadata", triton.ModelMetadata),
    "GET /v2/models/{name}/config": gives("A model's configuration", triton.ModelConfig),
    "GET /v2/models/{name}/ready": gives("Whether it has a worker; else 400", dict[str, bool]),
    "POST /v2/models/{name}/generate": makes("Generate text", GenerateRequest, triton.Generated),
    "POST /v2/models/{name}/generate_stream": makes("Stream text", GenerateRequest, SSE),
}
