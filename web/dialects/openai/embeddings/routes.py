"""The /v1/embeddings routes."""

from flask import Blueprint

from tokenspool.web.dialects.openai.embeddings.request import EmbeddingRequest, prepare_embedding
from tokenspool.web.dialects.openai.embeddings.wire import EmbeddingsJson, show_embeddings
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, Accepted, takes
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Deferred
from tokenspool.web.submit.pooling import answer_or_accept
from tokenspool.web.submit.waiting import Wait, await_job

routes = Blueprint("embeddings", __name__, url_prefix="/v1/embeddings")


@routes.post("")
@takes(EmbeddingRequest, IDEMPOTENT)
def create() -> Deferred[EmbeddingsJson] | Accepted[EmbeddingsJson]:
    """Embed texts; with background, only submit them."""
    body = read_body()
    queue, [job] = prepare_embedding(body, services(), caller())
    return answer_or_accept(queue, job, body, show_embeddings, "/v1/embeddings")


@routes.get("/<embedding_id>")
def retrieve(embedding_id: str, *, wait: Wait = 0) -> EmbeddingsJson:
    """Read an embedding job and its vectors, or wait so many seconds for its end."""
    return show_embeddings(await_job(embedding_id, wait), services().store)
