"""OpenAI's routes for models, chat completions and completions."""

from typing import Any

from flask import Blueprint

from tokenspool.web.dialects.openai import models
from tokenspool.web.dialects.openai.chat.request import ChatRequest
from tokenspool.web.dialects.openai.chat.wire import ChatChoice, ChatCompletionJson
from tokenspool.web.dialects.openai.choices import (
    KEEP_ALIVE,
    Choice,
    Name,
    Shown,
    Whole,
    show_stream,
    show_whole,
)
from tokenspool.web.dialects.openai.completions.request import CompletionRequest
from tokenspool.web.dialects.openai.completions.wire import CompletionJson, TextChoice
from tokenspool.web.dialects.openai.endpoints import ENDPOINTS
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, takes
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.request.deferred import Deferred
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Call
from tokenspool.web.submit.streams import Stream

routes = Blueprint("openai", __name__, url_prefix="/v1")
models.add_routes(routes)


@routes.post("/chat/completions")
@takes(ChatRequest, IDEMPOTENT)
def chat() -> Deferred[ChatCompletionJson] | Stream:
    """Complete a chat."""
    return _complete("/v1/chat/completions", ChatChoice)


@routes.post("/completions")
@takes(CompletionRequest, IDEMPOTENT)
def completions() -> Deferred[CompletionJson] | Stream:
    """Complete prompts."""
    return _complete("/v1/completions", TextChoice)


def _complete(
    path: str, kind: type[Choice[Any, Name, Shown]]
) -> Deferred[Whole[Name, Shown]] | Stream:
    body, shared = read_body(), services()
    queue, jobs = ENDPOINTS[path].prepare(body, shared, caller())
    call = Call(queue, jobs, body)
    if not body.get("stream"):
        return call.answer(lambda ended: show_whole(kind, ended, shared.store))
    choices = [kind(i, call.ids[i], job.view, shared.store) for i, job in enumerate(jobs)]
    with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
    return call.stream(
        lambda updates: show_stream(choices, updates, with_usage),
        lambda index, tokens: choices[index].chunks(tokens) or KEEP_ALIVE,
    )
