"""Ollama's routes that make jobs: chat, generate, and the two for embeddings."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from flask import Blueprint

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.job import Job
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import TurnView
from tokenspool.web.dialects.ollama.embeddings import (
    OllamaEmbeddingJson,
    OllamaEmbeddingRequest,
    OllamaEmbedJson,
    OllamaEmbedRequest,
    VectorRequest,
    make_jobs,
    show_embed,
    show_embedding,
)
from tokenspool.web.dialects.ollama.fields import name_ignored
from tokenspool.web.dialects.ollama.loading import keep_alive, load_or_unload
from tokenspool.web.dialects.ollama.names import name_or_default
from tokenspool.web.dialects.ollama.request import (
    AnswerRequest,
    OllamaChatRequest,
    OllamaGenerateRequest,
    make_job,
)
from tokenspool.web.dialects.ollama.wire import (
    NDJSON,
    Form,
    Lines,
    OllamaAnswerJson,
    Reply,
    show_stream,
)
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Call, Deferred, retry_through_outage
from tokenspool.web.submit.intake import retention_of
from tokenspool.web.submit.pooling import briefly_kept

T = TypeVar("T")

NO_ROUTE = (
    "Of Ollama's routes, these are served under /api: chat, generate, embed, embeddings, tags,"
    " show, ps, pull, delete and version. To add a model of your own, or to give one another name,"
    " run `tokenspool models add FILE --name NAME` on the server."
)

routes = Blueprint("ollama", __name__, url_prefix="/api")


@routes.post("/chat")
@takes(OllamaChatRequest, IDEMPOTENT)
def chat() -> Deferred[OllamaAnswerJson] | Lines:
    """Answer a chat; with no messages, load or unload the model."""
    return _answer(OllamaChatRequest)


@routes.post("/generate")
@takes(OllamaGenerateRequest, IDEMPOTENT)
def generate() -> Deferred[OllamaAnswerJson] | Lines:
    """Answer a prompt; with none, load or unload the model."""
    return _answer(OllamaGenerateRequest)


@routes.post("/embed")
@takes(OllamaEmbedRequest, IDEMPOTENT)
def embed() -> Deferred[OllamaEmbedJson]:
    """Embed texts, as vectors with a length of 1."""
    return _embed(OllamaEmbedRequest, show_embed)


@routes.post("/embeddings")
@takes(OllamaEmbeddingRequest, IDEMPOTENT)
def embeddings() -> Deferred[OllamaEmbeddingJson]:
    """Embed one text."""
    return _embed(OllamaEmbeddingRequest, show_embedding)


def _answer(kind: type[AnswerRequest]) -> Deferred[OllamaAnswerJson] | Lines:
    body, shared = read_body(), services()
    asked, catalog, store = validate(kind, body), shared.models.catalog(), shared.store
    name = name_or_default(catalog, asked.model, "generate")
    name_ignored(asked.ignored(body))
    is_chat, shows_thinking = kind is OllamaChatRequest, asked.think is not False
    form = Form(asked.model or name, is_chat, shows_thinking, asked.has_context)
    if asked.is_empty:
        return load_or_unload(
            catalog, name, asked.keep_alive, lambda did: form.answer(done=True, done_reason=did)
        )
    model = shared.models.load(catalog.find_for("generate", name))
    retention = retention_of(asked.retention, shared.settings)
    job = make_job(asked, body, model, retention, caller().owner)
    call = Call(model.queue, [job], body)
    keep_alive(catalog, name, asked.keep_alive)
    [job_id], context = call.ids, job.spec.prompt if form.has_context else []
    new_reply = partial(
        Reply, form, job_id, cast(TurnView, job.view), context, model.identity.eos_ids
    )

    def whole(ended: list[Job]) -> OllamaAnswerJson:
        log = store.events(job_id) if form.has_context else store.answer_events(ended[0])
        return new_reply().whole(log, ended[0])

    def read_job() -> Job | None:
        with suppress(RedisAwayError):  # The answer is whole, and lacks only its durations.
            return retry_through_outage(lambda: store.get(job_id))
        return None

    if not asked.stream:
        return call.answer(whole)
    reply = new_reply()
    stream = call.stream(
        lambda updates: show_stream(reply, updates, read_job), lambda _, tokens: reply.lines(tokens)
    )
    stream.content_type = NDJSON
    return stream


def _embed(
    kind: type[VectorRequest], show: Callable[[str, Sequence[Job], Store], T]
) -> Deferred[T]:
    body, shared = read_body(), services()
    asked, catalog, store = validate(kind, body), shared.models.catalog(), shared.store
    name = name_or_default(catalog, asked.model, "embed")
    name_ignored(asked.ignored(body))
    shown = asked.model or name
    if not asked.texts:
        return load_or_unload(catalog, name, asked.keep_alive, lambda _: show(shown, [], store))
    model = shared.models.load(catalog.find_for("embed", name))
    jobs = [briefly_kept(job, body) for job in make_jobs(asked, model, shared, caller())]
    call = Call(model.queue, jobs, body)
    keep_alive(catalog, name, asked.keep_alive)
    return call.answer(lambda ended: show(shown, ended, store))
