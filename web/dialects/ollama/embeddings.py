"""The bodies of /api/embed and /api/embeddings, their jobs, and those jobs' vectors."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from tokenspool.tasks.errors import ModelGoneError
from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import EmbeddingView
from tokenspool.web.dialects.ollama.fields import OllamaRequest, unknown_fields
from tokenspool.web.dialects.ollama.wire import nanoseconds
from tokenspool.web.dialects.openai.embeddings.request import prepare_embedding
from tokenspool.web.dialects.openai.embeddings.wire import embedded_items
from tokenspool.web.dialects.openai.jobs import within_size
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.fields import WHOLE
from tokenspool.web.http.services import Services
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.pooling import MAX_INPUTS, MAX_TOKENS_PER_REQUEST

# LangChain sends all of a corpus in one request, which then makes several jobs.
MAX_TEXTS = 8 * MAX_INPUTS
# A text has fewer tokens than bytes, and this leaves room for the model's own.
BYTES_PER_JOB = MAX_TOKENS_PER_REQUEST * 7 // 8
PASSED_ON = {"dimensions", "prompt_name", "priority", "timeout", "retention", "metadata"}


class VectorRequest(OllamaRequest):
    dimensions: Annotated[int, Field(ge=0), WHOLE] = Field(0, description="As on /v1/embeddings.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")
    options: dict[str, Any] | None = Field(None, description="None has an effect.")

    @property
    def texts(self) -> list[str]:
        raise NotImplementedError

    def ignored(self, body: dict[str, Any]) -> list[str]:
        known = type(self).model_fields
        return unknown_fields(body, known) + unknown_fields(self.options, prefix="options.")


class OllamaEmbedRequest(VectorRequest):
    input: str | Annotated[list[str], Field(max_length=MAX_TEXTS)] = ""

    @property
    def texts(self) -> list[str]:
        return [self.input] * bool(self.input) if isinstance(self.input, str) else self.input


class OllamaEmbeddingRequest(VectorRequest):
    prompt: str = ""

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if self.prompt else []


class OllamaEmbedJson(TypedDict):
    """`truncated` counts the texts that were cut."""

    model: str
    embeddings: JsonArray[list[float]]
    total_duration: NotRequired[int]
    load_duration: NotRequired[int]
    prompt_eval_count: NotRequired[int]
    truncated: NotRequired[int]


class OllamaEmbeddingJson(TypedDict):
    embedding: list[float]
    truncated: NotRequired[int]


def make_jobs(
    asked: VectorRequest, model: ServedModel, services: Services, who: Caller
) -> list[NewJob]:
    """Make the jobs that /v1/embeddings would make of the texts, a job's worth at a time."""
    body = {k: v for k, v in asked.model_dump(include=PASSED_ON).items() if v}
    body |= {"model": model.name.id, "truncation": "auto" if asked.truncates(model) else "disabled"}

    def jobs() -> Iterator[NewJob]:
        for start, texts in _groups(asked.texts):
            try:
                queue, [job] = prepare_embedding(body | {"input": texts}, services, who)
            except ApiError as error:
                message = error.message.replace('truncation to "auto"', "truncate to true")
                place = f"Counting from input[{start}]: " if start else ""
                raise ApiError(error.status, error.code, place + message) from None
            if queue != model.queue:
                raise ModelGoneError
            yield job

    return within_size(jobs())


def _groups(texts: list[str]) -> Iterator[tuple[int, list[str]]]:
    start = size = 0
    for index, length in enumerate(len(text.encode()) for text in texts):
        if index > start and (index - start == MAX_INPUTS or size + length > BYTES_PER_JOB):
            yield start, texts[start:index]
            start, size = index, 0
        size += length
    yield start, texts[start:]


def show_embed(model: str, jobs: Sequence[Job], store: Store) -> OllamaEmbedJson:
    """Show vectors with a length of 1, which Ollama promises on this route for every model."""
    vectors: JsonArray[list[float]] = JsonArray()
    for job in jobs:
        for vector in _vectors(job, store):
            length = math.hypot(*vector) or 1.0
            is_unit = math.isclose(length, 1, abs_tol=1e-5)
            vectors.append(vector if is_unit else [number / length for number in vector])
    if not jobs:
        return {"model": model, "embeddings": vectors}
    return {
        "model": model,
        "embeddings": vectors,
        "total_duration": nanoseconds(max(j.finished_at or 0 for j in jobs) - jobs[0].created_at),
        "load_duration": nanoseconds(jobs[0].timings.queue_seconds or 0),
        "prompt_eval_count": sum(job.prompt_tokens for job in jobs),
        **_truncated(jobs),
    }


def show_embedding(_: str, jobs: Sequence[Job], store: Store) -> OllamaEmbeddingJson:
    return {"embedding": next(_vectors(jobs[0], store)) if jobs else [], **_truncated(jobs)}


class Truncated(TypedDict, total=False):
    truncated: int


def _truncated(jobs: Sequence[Job]) -> Truncated:
    count = sum(cast(EmbeddingView, job.view)["truncated"] for job in jobs)
    return {"truncated": count} if count else {}


def _vectors(job: Job, store: Store) -> Iterator[list[float]]:
    items = embedded_items(job.id, cast(EmbeddingView, job.view), store)
    return (cast(list[float], item["embedding"]) for item in items)
