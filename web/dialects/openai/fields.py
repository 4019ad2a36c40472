"""The request fields that OpenAI's routes share, and those that are refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field

from tokenspool.tasks.jobs.spec import Priority
from tokenspool.web.http.request.body import validate
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.request.fields import WHOLE, JobOptions, Sampling, Strict
from tokenspool.web.http.request.refusals import refuse_unhonoured
from tokenspool.web.http.services.models import ServedModel

MAX_CHOICES = 128
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES), WHOLE]
PriorityOrZero = Annotated[
    Priority | Annotated[int, Field(ge=0, le=0)] | None,
    Field(description="0 is vLLM's default, and means normal."),
]

# OpenAI's own fields that would change the answer. Other servers' are in request/refusals.py.
REFUSED = {
    "audio": "Only text is generated.",
    "moderation": "",
    "web_search_options": "",
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    "suffix": "",
    "conversation": "Use previous_response_id.",
    "context_management": "",
}
TIERS: dict[str | None, Priority] = {"flex": "low", "priority": "high", "fast": "high"}


class StreamOptions(Strict):
    include_usage: bool | None = None


class OpenAiRequest(Sampling, JobOptions):
    """Unknown fields are ignored, but for those of other servers that would change the answer."""

    refused: ClassVar[dict[str, str]] = REFUSED
    # A `max_tokens` beyond the context is not refused, since clients send the limit of a model that
    # they know.
    ends_at_context = True

    model: str | None = Field(None, description="Needed when several models are served.")
    stream: bool | None = None
    store: bool | None = Field(None, description="False erases the job a minute after its end.")
    stream_options: StreamOptions | None = None
    service_tier: str | None = Field(None, description="flex is low priority, priority is high.")
    priority: PriorityOrZero = None
    skip_special_tokens: Literal[True] | None = None

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        for name, advice in cls.refused.items():
            if body.get(name) or body.get(name) == {}:
                raise unsupported(name, advice)
        refuse_unhonoured(body, cls.model_fields)
        return validate(cls, body)

    @property
    def asked_priority(self) -> Priority | None:
        return self.priority if isinstance(self.priority, str) else TIERS.get(self.service_tier)

    def room_in(self, model: ServedModel) -> int | None:
        """Return the tokens that truncation must leave, unless they would crowd out the chat."""
        asked = self.asked_tokens
        return asked if asked and asked <= model.context_length // 2 else None


def unsupported(param: str, advice: str = "", what: str = "") -> Exception:
    message = f"{what or param} is not supported. {advice}".strip()
    return invalid(param, message, "unsupported_parameter")


def as_sent(value: BaseModel) -> dict[str, Any]:
    return value.model_dump(by_alias=True, exclude_none=True)
