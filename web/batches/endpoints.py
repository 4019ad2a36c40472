"""The routes that a batch's lines may name: OpenAI's, and /v1/jobs."""

import json
from typing import Any

from tokenspool.tasks.jobs.events import Token
from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.web.dialects.jobs.request import JobRequest, make_job
from tokenspool.web.dialects.jobs.wire import show_message, show_outcome, show_stream
from tokenspool.web.dialects.openai import endpoints as openai
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.answers import JsonArray
from tokenspool.web.http.request.body import validate
from tokenspool.web.http.services import Services
from tokenspool.web.submit.retention import retention_of

# The input file has these, and the results would be twice the size with them.
PROMPTS = ("prompt", "messages", "tools")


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


ENDPOINTS = {**openai.ENDPOINTS, "/v1/jobs": openai.Endpoint(_prepare, _answer)}
