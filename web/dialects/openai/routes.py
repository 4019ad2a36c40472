"""OpenAI's routes for models, chat completions and completions."""

from typing import Any

from flask import Blueprint, Response

from tokenspool.web.dialects.openai import models
from tokenspool.web.dialects.openai.chat.wire import ChatChoice
from tokenspool.web.dialects.openai.choices import KEEP_ALIVE, Choice, show_stream
from tokenspool.web.dialects.openai.completions.wire import TextChoice
from tokenspool.web.dialects.openai.endpoints import ENDPOINTS
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Call

routes = Blueprint("openai", __name__, url_prefix="/v1")
models.add_routes(routes)


@routes.post("/chat/completions")
def chat() -> Response:
    return _complete("/v1/chat/completions", ChatChoice)


@routes.post("/completions")
def completions() -> Response:
    return _complete("/v1/completions", TextChoice)


def _complete(path: str, kind: type[Choice[Any]]) -> Response:
    body, endpoint, shared = read_body(), ENDPOINTS[path], services()
    queue, jobs = endpoint.prepare(body, shared, caller())
    call = Call(queue, jobs, body)
    if not body.get("stream"):
        return call.answer(lambda ended: endpoint.answer(ended, shared))
    choices = [kind(i, call.ids[i], job.view, shared.store) for i, job in enumerate(jobs)]
    with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
    return call.stream(
        lambda updates: show_stream(choices, updates, with_usage),
        lambda index, tokens: choices[index].chunks(tokens) or KEEP_ALIVE,
    )
