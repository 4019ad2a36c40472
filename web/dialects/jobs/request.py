"""A /v1/jobs body, and the job that it asks for."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field, field_validator

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import Priority
from tokenspool.web.chat.job import job_of
from tokenspool.web.chat.request import ChatFields, ChatMessage
from tokenspool.web.chat.turn.plan import Turn
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import (
    MAX_MESSAGES,
    JobOptions,
    Sampling,
    Text,
    TokenIds,
    TopLogprobs,
)
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import make_spec
from tokenspool.web.submit.structured import ResponseFormat, asked_schema, format_grammar


class Message(ChatMessage):
    """A call may also be a bare name with its arguments, as chat templates take it."""

    @field_validator("tool_calls", mode="before")
    @classmethod
    def _wrap_bare_calls(cls, calls: Any) -> Any:
        if not isinstance(calls, list):
            return calls
        return [
            {"function": each} | each if isinstance(each, dict) and "name" in each else each
            for each in calls
        ]


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class JobRequest(Sampling, ChatFields, JobOptions):
    model_config = ConfigDict(extra="forbid")

    prompt: Text | TokenIds | None = Field(None, description="Text or token ids.")
    messages: Messages | None = Field(None, description="A chat, for the model's template.")
    model: str | None = Field(None, description="Default: the default model.")
    logprobs: bool | TopLogprobs | None = Field(None, description="True, or how many alternatives.")
    response_format: ResponseFormat | None = None
    priority: Priority | None = None
    stream: bool | None = None


def make_job(
    asked: JobRequest, body: dict[str, Any], model: ServedModel, retention: float, owner: str
) -> NewJob:
    if bool(asked.messages) == bool(asked.prompt):
        raise invalid("prompt", "Send one of prompt and messages.")
    param = "messages" if asked.messages else "prompt"
    turn = (_from_chat if asked.messages else _from_prompt)(asked, model, owner)
    logprobs = (
        (0 if asked.logprobs else None) if isinstance(asked.logprobs, bool) else asked.logprobs
    )
    spec = make_spec(model, turn.prompt, asked, param, logprobs=logprobs, **turn.spec_fields)
    job = job_of(turn, spec, asked, body, retention, asked.priority)
    return job if asked.messages else replace(job, view={})


def _from_prompt(asked: JobRequest, model: ServedModel, owner: str) -> Turn:
    for name in ChatFields.model_fields:
        if getattr(asked, name) not in (None, "disabled"):
            raise invalid(name, f"{name} is for a chat. Send messages in place of prompt.")
    prompt = model.encode(asked.prompt) if isinstance(asked.prompt, str) else asked.prompt
    return Turn(prompt or [], partial(format_grammar, asked.response_format, owner), {})


def _from_chat(asked: JobRequest, model: ServedModel, owner: str) -> Turn:
    schema = asked_schema(asked.response_format)
    may_be_more = asked.tools or asked.reasoning_effort or asked.chat_template_kwargs
    if schema is None or may_be_more:
        return asked.plan(model, owner, asked.messages or (), schema, asked.asked_tokens)
    # Its `text` is read as JSON, so no reasoning may come first.
    turn = asked.plan(model, owner, asked.messages or (), None, asked.asked_tokens)
    grammar = partial(format_grammar, asked.response_format, owner)
    return turn._replace(make_grammar=grammar, reading={})
