"""A reranking job as its results, best first, with the fields of both Cohere and Jina."""

from array import array
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.job import Job, Status
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import RerankView, is_rerank
from tokenspool.web.http.access.callers import no_such_job
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.errors import ApiError, RefusalJson
from tokenspool.web.submit.pooling import count_done

RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")


class RerankResultJson(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class RerankedInputsJson(TypedDict):
    total: int
    scored: int
    truncated: int


class RerankUsageJson(TypedDict):
    prompt_tokens: int
    total_tokens: int


class RerankMetaJson(TypedDict):
    """Where Cohere's clients look for the usage."""

    tokens: dict[Literal["input_tokens"], int]
    warnings: list[str]


class RerankJson(TypedDict):
    """`results` is empty until the job has completed."""

    object: Literal["list"]
    id: str
    status: Status
    error: dict[str, str] | None
    model: str
    inputs: RerankedInputsJson
    usage: RerankUsageJson
    meta: RerankMetaJson
    results: JsonArray[RerankResultJson]


class RerankRefusalJson(RefusalJson):
    """Cohere's clients read the error's `message`, and Jina's its `detail`."""

    message: str
    detail: str


def show_rerank(job: Job, store: Store) -> RerankJson:
    if not is_rerank(view := job.view):
        raise no_such_job(job.id)
    total, cut, tokens = len(view["places"]), view["truncated"], job.prompt_tokens
    warnings = [f"{cut:,} of {total:,} documents were scored by their start alone."] if cut else []
    return {
        "object": "list",
        "id": job.id,
        "status": job.status,
        "error": job.error,
        "model": job.model,
        "inputs": {"total": total, "scored": count_done(job, total, store), "truncated": cut},
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}, "warnings": warnings},
        "results": JsonArray(_results(job.id, view, store) if job.status == "completed" else ()),
    }


def show_rerank_error(failure: ApiError) -> RerankRefusalJson:
    return {"error": failure.describe(), "message": failure.message, "detail": failure.message}


def _results(job_id: str, view: RerankView, store: Store) -> list[RerankResultJson]:
    if not (stored := store.vectors.read(job_id, view["places"])):
        raise no_such_job(job_id)
    scores = array("f", b"".join(stored))
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: view["top_n"]]
    results = [RerankResultJson(index=index, relevance_score=scores[index]) for index in best]
    for result in results if view["documents"] else ():
        result["document"] = view["documents"][result["index"]]
    return results
