"""The /v1/messages routes."""

from flask import Blueprint, Response, jsonify, request

from tokenspool.web.dialects.anthropic.request import MessagesRequest, make_job
from tokenspool.web.dialects.anthropic.wire import Reply, show_error, show_stream
from tokenspool.web.dialects.openai.jobs import JobFactory
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Call

PATH = "/v1/messages"
routes = Blueprint("anthropic", __name__, url_prefix=PATH)


@routes.post("")
def create() -> Response:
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
def count_tokens() -> Response:
    asked = MessagesRequest.read(read_body())
    return jsonify(input_tokens=len(asked.plan(services().models.choose(asked.model)).turn.prompt))


@routes.after_app_request
def reshape_error(response: Response) -> Response:
    """Rewrite an error under /v1/messages in Anthropic's shape, even if no route was found."""
    is_ours = f"{request.path}/".startswith(f"{PATH}/")
    if is_ours and response.status_code >= 400 and response.is_json:
        shown = show_error(response.status_code, response.get_json()["error"])
        response.set_data(jsonify(shown).get_data())
    return response
