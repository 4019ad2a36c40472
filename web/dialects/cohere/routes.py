"""The rerank routes."""

from flask import Blueprint

from tokenspool.web.dialects.cohere.request import RerankRequest, prepare_rerank
from tokenspool.web.dialects.cohere.wire import RerankJson, show_rerank
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, Accepted, takes
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Deferred
from tokenspool.web.submit.pooling import answer_or_accept
from tokenspool.web.submit.waiting import Wait, await_job

routes = Blueprint("rerank", __name__)


@routes.post("/v1/rerank")
@routes.post("/v2/rerank", endpoint="create_v2")
@routes.post("/rerank", endpoint="create_unversioned")
@takes(RerankRequest, IDEMPOTENT)
def create() -> Deferred[RerankJson] | Accepted[RerankJson]:
    """Order documents by how well they answer a query; with background, only submit them."""
    body = read_body()
    queue, [job] = prepare_rerank(body, services(), caller())
    return answer_or_accept(queue, job, body, show_rerank, "/v1/rerank")


@routes.get("/v1/rerank/<rerank_id>")
def retrieve(rerank_id: str, *, wait: Wait = 0) -> RerankJson:
    """Read a reranking job and its results, or wait so many seconds for its end."""
    return show_rerank(await_job(rerank_id, wait), services().store)
