"""OpenAI's routes that make jobs, as functions that need no HTTP request. Batches run on these."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.web.dialects.openai.chat import request as chat
from tokenspool.web.dialects.openai.chat.wire import ChatChoice
from tokenspool.web.dialects.openai.choices import show_whole
from tokenspool.web.dialects.openai.completions import request as completions
from tokenspool.web.dialects.openai.completions.wire import TextChoice
from tokenspool.web.dialects.openai.embeddings import request as embeddings
from tokenspool.web.dialects.openai.embeddings.wire import show_embeddings
from tokenspool.web.dialects.openai.responses import request as responses
from tokenspool.web.dialects.openai.responses.stored import show_stored
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.services import Services


class Endpoint(NamedTuple):
    """A route in two halves: `prepare` makes a body's queue and jobs, `answer` shows them ended.

    Both raise ApiError: `answer` does for a chat or a completion whose job did not complete.
    """

    prepare: Callable[[dict[str, Any], Services, Caller], tuple[str, list[NewJob]]]
    answer: Callable[[list[Job], Services], Mapping[str, Any]]
    task: Kind = "generate"


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(
        chat.prepare, lambda jobs, services: show_whole(ChatChoice, jobs, services.store)
    ),
    "/v1/completions": Endpoint(
        completions.prepare, lambda jobs, services: show_whole(TextChoice, jobs, services.store)
    ),
    "/v1/responses": Endpoint(
        responses.prepare, lambda jobs, services: show_stored(jobs[0], services.store)
    ),
    "/v1/embeddings": Endpoint(
        embeddings.prepare, lambda jobs, services: show_embeddings(jobs[0], services.store), "embed"
    ),
}
