"""An embedding job as OpenAI's list of vectors."""

import base64
import math
from array import array
from collections.abc import Iterator
from typing import Literal

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.job import Job, Status
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import EmbeddingView, is_embedding
from tokenspool.web.http.access.callers import no_such_job
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.submit.pooling import count_done

NUMBERS_PER_READ = 2**15


class EmbeddingJson(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddedInputsJson(TypedDict):
    total: int
    embedded: int
    truncated: int


class EmbeddingUsageJson(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsJson(TypedDict):
    """`data` is empty until the job has completed."""

    object: Literal["list"]
    id: str
    status: Status
    error: dict[str, str] | None
    model: str
    inputs: EmbeddedInputsJson
    usage: EmbeddingUsageJson
    data: JsonArray[EmbeddingJson]


def show_embeddings(job: Job, store: Store) -> EmbeddingsJson:
    if not is_embedding(view := job.view):
        raise no_such_job(job.id)
    data: JsonArray[EmbeddingJson] = JsonArray()
    total = len(view["places"])
    if job.status == "completed":
        for item in embedded_items(job.id, view, store):
            data.append(item)  # One at a time, since a vector may have thousands of numbers.
    done = count_done(job, total, store)
    return {
        "object": "list",
        "id": job.id,
        "status": job.status,
        "error": job.error,
        "model": job.model,
        "inputs": {"total": total, "embedded": done, "truncated": view["truncated"]},
        "usage": {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens},
        "data": data,
    }


def embedded_items(job_id: str, view: EmbeddingView, store: Store) -> Iterator[EmbeddingJson]:
    places, count = view["places"], max(1, NUMBERS_PER_READ // view["stored_dimensions"])
    for start in range(0, len(places), count):
        if not (stored := store.vectors.read(job_id, places[start : start + count])):
            raise no_such_job(job_id)
        for index, vector in enumerate(stored, start):
            yield {"object": "embedding", "index": index, "embedding": _show_vector(vector, view)}


def _show_vector(stored: bytes, view: EmbeddingView) -> str | list[float]:
    vector = array("f", stored)
    if view["dimensions"] < len(vector):
        kept = vector[: view["dimensions"]]
        length = math.hypot(*kept) or 1.0
        vector = array("f", [number / length for number in kept])
    return (
        base64.b64encode(vector).decode()
        if view["encoding_format"] == "base64"
        else vector.tolist()
    )
