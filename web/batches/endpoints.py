"""The routes that a batch's lines may name: OpenAI's, /v1/rerank and /v1/jobs."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenspool.tasks.jobs.events import Token
from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.web.dialects.cohere.request import prepare_rerank
from tokenspool.web.dialects.cohere.wire import show_rerank
from tokenspool.web.dialects.jobs.request import JobRequest, make_job
from tokenspool.web.dialects.jobs.wire import show_message, show_outcome, show_stream
from tokenspool.web.dialects.openai.chat.request import prepare_chat
from tokenspool.web.dialects.openai.chat.wire import ChatChoice
from tokenspool.web.dialects.openai.choices import show_whole
from tokenspool.web.dialects.openai.completions.request import prepare_completion
from tokenspool.web.dialects.openai.completions.wire import TextChoice
from tokenspool.web.dialects.openai.embeddings.request import prepare_embedding
from tokenspool.web.dialects.openai.embeddings.wire import show_embeddings
from tokenspool.web.dialects.openai.jobs import Prepare
from tokenspool.web.dialects.openai.responses.request import prepare_response
from tokenspool.web.dialects.openai.responses.stored import show_stored
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.body import validate
from tokenspool.web.http.services import Services
from tokenspool.web.submit.intake import retention_of

# The input file has these, and the results would be twice the size with them.
PROMPTS = ("prompt", "messages", "tools")


class Endpoint(NamedTuple):
    """A route in two halves: `prepare` makes a body's queue and jobs, `answer` shows them ended.

    Both raise ApiError: `answer` does for a chat or a completion whose job did not complete.
    """

    prepare: Prepare
    answer: Callable[[list[Job], Services], Mapping[str, Any]]
    task: Kind = "generate"


def _prepare(body: dict[str, Any], services: Services, caller: Caller) -> tuple[str, list[NewJob]]:
    asked = validate(JobRequest, body)
    model = services.models.choose(asked.model)
    retention = retention_of(asked.retention, services.settings)
    return model.queue, [make_job(asked, body, model, retention, caller.owner)]


def _answer(jobs: list[Job], services: Services) -> dict[str, Any]:
    shown: dict[str, Any] = {**show_outcome(jobs[0]), **show_message(jobs[0], services.store)}
    shown["request"] = {k: v for k, v in shown["request"].items() if k not in PROMPTS}
    if shown["request"].get("logprobs", False) is not False:
        tokens = (each for each in services.store.events(jobs[0].id) if isinstance(each, Token))
        lines = show_stream(((0, [token]) for token in tokens), "ndjson")
        shown["tokens"] = JsonArray(map(json.loads, lines))
    return shown


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(
        prepare_chat, lambda jobs, services: show_whole(ChatChoice, jobs, services.store)
    ),
    "/v1/completions": Endpoint(
        prepare_completion, lambda jobs, services: show_whole(TextChoice, jobs, services.store)
    ),
    "/v1/responses": Endpoint(
        prepare_response, lambda jobs, services: show_stored(jobs[0], services.store)
    ),
    "/v1/embeddings": Endpoint(
        prepare_embedding, lambda jobs, services: show_embeddings(jobs[0], services.store), "embed"
    ),
    "/v1/rerank": Endpoint(
        prepare_rerank, lambda jobs, services: show_rerank(jobs[0], services.store), "rerank"
    ),
    "/v1/jobs": Endpoint(_prepare, _answer),
}
