"""The /v1/messages routes."""

from flask import Blueprint
from typing_extensions import TypedDict

from tokenspool.web.dialects.anthropic.request import MessagesRequest, make_job
from tokenspool.web.dialects.anthropic.wire import AnthropicMessageJson, Reply, show_stream
from tokenspool.web.dialects.openai.jobs import JobFactory
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, takes
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Call, Deferred
from tokenspool.web.submit.streams import Stream

routes = Blueprint("anthropic", __name__, url_prefix="/v1/messages")


class TokenCountJson(TypedDict):
    input_tokens: int


@routes.post("")
@takes(MessagesRequest, IDEMPOTENT)
def create() -> Deferred[AnthropicMessageJson] | Stream:
    """Answer a chat."""
    body, shared = read_body(), services()
    asked = MessagesRequest.read(body)
    factory = JobFactory.of(asked, body, shared)
    job = make_job(asked, factory)
    call = Call(factory.model.queue, [job], body)
    [job_id] = call.ids
    call.headers["Request-Id"] = job_id
    reply = Reply(job_id, job, factory.model)
    if asked.stream:
        return call.stream(lambda updates: show_stream(reply, updates))
    return call.answer(lambda _: reply.whole(shared.store.events(job_id)))


@routes.post("/count_tokens")
@takes(MessagesRequest)
def count_tokens() -> TokenCountJson:
    """Count the tokens of a chat's prompt."""
    asked = MessagesRequest.read(read_body())
    turn = asked.plan(services().models.choose(asked.model), caller().owner)
    return {"input_tokens": len(turn.prompt)}
