"""OpenAI's routes for models, chat completions and completions."""

from typing import Any, Literal

from flask import Blueprint
from pydantic import ConfigDict, Field
from typing_extensions import TypedDict
from werkzeug.routing import PathConverter

from tokenspool.tasks.models.catalog import ModelJson
from tokenspool.tasks.models.registry import RemovedModelJson
from tokenspool.web.dialects.openai.chat.request import ChatRequest, prepare_chat
from tokenspool.web.dialects.openai.chat.stored import ended_choices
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
from tokenspool.web.dialects.openai.completions.request import CompletionRequest, prepare_completion
from tokenspool.web.dialects.openai.completions.wire import CompletionJson, TextChoice
from tokenspool.web.dialects.openai.jobs import Prepare
from tokenspool.web.http.access.callers import caller, require_admin
from tokenspool.web.http.openapi.declarations import IDEMPOTENT, takes
from tokenspool.web.http.request.body import read_body, validate
from tokenspool.web.http.request.fields import Strict, Text
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import Call, Deferred
from tokenspool.web.submit.streams import Stream
from tokenspool.web.submit.waiting import Wait

routes = Blueprint("openai", __name__, url_prefix="/v1")
routes.record_once(lambda state: state.app.url_map.converters.update(model=NameConverter))


class NameConverter(PathConverter):
    """A model that is served from a folder has a name that starts with a slash."""

    regex = ".+?"
    part_isolating = False


class DefaultModelRequest(Strict):
    model_config = ConfigDict(extra="forbid")

    model: Text | None = Field(None, description="Null undoes the choice.")


class ModelsJson(TypedDict):
    object: Literal["list"]
    data: list[ModelJson]


@routes.post("/chat/completions")
@takes(ChatRequest, IDEMPOTENT)
def chat() -> Deferred[ChatCompletionJson] | Stream:
    """Complete a chat."""
    return _complete(prepare_chat, ChatChoice)


@routes.get("/chat/completions/<completion_id>")
def stored_chat(completion_id: str, *, wait: Wait = 0) -> ChatCompletionJson:
    """Read a chat completion that has ended, or wait so many seconds for its end."""
    return show_whole(ChatChoice, ended_choices(completion_id, wait), services().store)


@routes.post("/completions")
@takes(CompletionRequest, IDEMPOTENT)
def completions() -> Deferred[CompletionJson] | Stream:
    """Complete prompts."""
    return _complete(prepare_completion, TextChoice)


@routes.get("/models")
def models(*, all: bool = False) -> ModelsJson:
    """List the models that take jobs, or with `all` also those that have never been loaded."""
    return {"object": "list", "data": services().models.catalog().describe_all(all)}


@routes.get("/models/<model:name>")
def model(name: str) -> ModelJson:
    """Read a model."""
    catalog = services().models.catalog()
    return catalog.describe(catalog.find(name))


@routes.delete("/models/<model:name>")
def delete_model(name: str) -> RemovedModelJson:
    """Unload and remove a model, and fail its waiting jobs; for admins."""
    require_admin()
    return services().on_demand.remove(name).describe()


@routes.post("/default_model")
@takes(DefaultModelRequest)
def default_model() -> ModelsJson:
    """Choose the model of the requests that name none; for admins."""
    require_admin()
    services().registry.choose_default(validate(DefaultModelRequest, read_body()).model)
    return models()


def _complete(
    prepare: Prepare, kind: type[Choice[Any, Name, Shown]]
) -> Deferred[Whole[Name, Shown]] | Stream:
    body, shared = read_body(), services()
    queue, jobs = prepare(body, shared, caller())
    call = Call(queue, jobs, body)
    if not body.get("stream"):
        return call.answer(lambda ended: show_whole(kind, ended, shared.store))
    choices = [kind(i, call.ids[i], job.view, shared.store) for i, job in enumerate(jobs)]
    with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
    return call.stream(
        lambda updates: show_stream(choices, updates, with_usage),
        lambda index, tokens: choices[index].chunks(tokens) or KEEP_ALIVE,
    )
