"""A chat completion's body, and the jobs that it asks for."""

from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import ChatView
from tokenspool.web.chat.request import ChatFields, ChatMessage
from tokenspool.web.dialects.openai.fields import REFUSED, Choices, OpenAiRequest
from tokenspool.web.dialects.openai.jobs import JobFactory, within_size
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import MAX_MESSAGES, TopLogprobs
from tokenspool.web.http.services import Services
from tokenspool.web.submit.specs import make_spec
from tokenspool.web.submit.structured import ResponseFormat, asked_schema


class ChatRequest(ChatFields, OpenAiRequest):
    refused: ClassVar[dict[str, str]] = REFUSED | {
        "echo": "It is for /v1/completions.",
        "add_special_tokens": "In a chat, the template adds them.",
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    n: Choices | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    modalities: list[Literal["text"]] | None = None


def prepare_chat(
    body: dict[str, Any], services: Services, caller: Caller
) -> tuple[str, list[NewJob]]:
    asked = ChatRequest.read(body)
    if asked.top_logprobs and not asked.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    factory = JobFactory.of(asked, body, services)
    schema = asked_schema(asked.response_format)
    room = asked.room_in(factory.model)
    turn = asked.plan(factory.model, caller.owner, asked.messages, schema, room)
    logprobs = asked.top_logprobs or 0 if asked.logprobs else None
    spec = make_spec(
        factory.model, turn.prompt, asked, "messages", logprobs=logprobs, **turn.spec_fields
    )
    view: ChatView = {
        "kind": "chat",
        **turn.view,
        "logprobs": bool(asked.logprobs),
        "model": factory.model.name.id,
        "choice": 0,
        "other_choices": [],
    }
    first, *others = within_size(factory.jobs(spec, view, asked.n or 1, turn.images))
    cast(ChatView, first.view)["other_choices"] = [each.id for each in others]
    return factory.model.queue, [first, *others]
