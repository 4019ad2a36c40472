"""The /v1/embeddings routes."""

from dataclasses import replace

from flask import Blueprint, request

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.web.dialects.openai.embeddings.request import EmbeddingRequest, prepare_embedding
from tokenspool.web.dialects.openai.embeddings.wire import EmbeddingsJson, show_embeddings
from tokenspool.web.http.access.callers import caller, find_job
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, Accepted, takes
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Call, Deferred
from tokenspool.web.submit.intake import accept
from tokenspool.web.submit.waiting import Wait, await_job

routes = Blueprint("embeddings", __name__, url_prefix="/v1/embeddings")

# A corpus goes through in many calls, and a day's worth of its vectors would fill Redis.
ANSWERED_SECONDS = 300


@routes.post("")
@takes(EmbeddingRequest, IDEMPOTENT)
def create() -> Deferred[EmbeddingsJson] | Accepted[EmbeddingsJson]:
    """Embed texts; with background, only submit them."""
    body, shared = read_body(), services()
    queue, [job] = prepare_embedding(body, shared, caller())
    if not body.get("background"):
        may_return = body.get("retention") or body.get("webhook_url")
        if not (may_return or request.headers.get("Idempotency-Key")):
            job = replace(job, retention=min(job.retention, ANSWERED_SECONDS))
        return Call(queue, [job], body).answer(lambda jobs: show_embeddings(jobs[0], shared.store))
    [job_id] = accept(queue, [job], body).ids
    try:
        shown = show_embeddings(find_job(job_id), shared.store)
    except RedisAwayError:
        # It was stored, so it is accepted, whatever has happened since.
        shown = show_embeddings(job.as_submitted(job_id, body.get("model") or ""), shared.store)
    return shown, 202, {"Location": f"/v1/embeddings/{job_id}", "X-Job-Id": job_id}


@routes.get("/<embedding_id>")
def retrieve(embedding_id: str, *, wait: Wait = 0) -> EmbeddingsJson:
    """Read an embedding job and its vectors, or wait so many seconds for its end."""
    return show_embeddings(await_job(embedding_id, wait), services().store)
