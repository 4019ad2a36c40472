"""A response's body, and the job that it asks for."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import ResponseView
from tokenspool.web.chat.plan import ConversationRequest, plan_chat
from tokenspool.web.chat.turn.plan import Turn
from tokenspool.web.chat.turn.tools import ToolSet
from tokenspool.web.dialects.openai.fields import REFUSED, OpenAiRequest, as_sent
from tokenspool.web.dialects.openai.jobs import JobFactory
from tokenspool.web.dialects.openai.responses.conversation import Conversation, Items, Recall
from tokenspool.web.dialects.openai.responses.items import (
    Item,
    MessageItem,
    added_tools,
    as_messages,
    refer_to_images,
)
from tokenspool.web.dialects.openai.responses.tools import (
    ToolChoice,
    Tools,
    shown_tools,
    tool_set_of,
)
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.request.fields import (
    MAX_MESSAGES,
    WHOLE,
    MaxTokens,
    Strict,
    Text,
    TopLogprobs,
)
from tokenspool.web.http.services import Services
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import make_spec
from tokenspool.web.submit.structured import NamedSchema, schema_of

LOGPROBS = "message.output_text.logprobs"
REPEATED = "It is only repeated in the response."
Label = Annotated[str, Field(max_length=1024)]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Strict):
    format: TextFormat | None = None


class ReasoningOptions(Strict):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class CacheOptions(Strict):
    prewarm: bool | None = Field(None, description="Only compute the prompt, for the cache.")


class ResponseRequest(ConversationRequest, OpenAiRequest):
    refused: ClassVar[dict[str, str]] = REFUSED | {
        "prompt": "Send input and instructions.",
        "response_format": "Use text.format.",
    }

    input: Text | Annotated[list[Item], Field(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    background: bool | None = None
    max_output_tokens: MaxTokens | None = None
    include: list[str] | None = Field(None, description=f"Only {LOGPROBS} has an effect.")
    top_logprobs: TopLogprobs | None = None
    text: TextOptions | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    reasoning: ReasoningOptions | None = None
    max_tool_calls: Annotated[int, Field(ge=0), WHOLE] | None = Field(None, description=REPEATED)
    safety_identifier: Label | None = Field(None, description=REPEATED)
    prompt_cache_key: Label | None = Field(None, description=REPEATED)
    prompt_cache_options: CacheOptions | None = None

    @property
    def asked_tokens(self) -> int | None:
        return 1 if self.is_prewarming else self.max_output_tokens or super().asked_tokens

    @property
    def is_prewarming(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def tool_set(self) -> ToolSet:
        several = self.parallel_tool_calls is not False
        return tool_set_of(self.tools or (), self.tool_choice or "auto", several)

    @property
    def text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat.model_validate({"type": "text"})

    def recall(self, store: Store, caller: Caller) -> Conversation:
        """Return the whole conversation, and take the tools that it adds among the request's."""
        given = self.input or []
        items: list[Item] = (
            [MessageItem(role="user", content=given)] if isinstance(given, str) else given
        )
        conversation = Recall(store, caller).conversation(self.previous_response_id, items)
        if not conversation.items:
            raise invalid("input", "input is needed, unless there is a previous_response_id.")
        self.tools = [*(self.tools or ()), *added_tools(conversation.items)]
        return conversation

    def plan(self, model: ServedModel, owner: str, items: Items) -> Turn:
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (chat := first + as_messages(items)):
            raise invalid("input", "input: it has tools, and no message.")
        return plan_chat(
            self,
            model,
            owner,
            chat,
            schema_of(self.text_format.type, self.text_format, "text.format"),
            self.template_variables(self.reasoning.effort if self.reasoning else None),
            self.room_in(model),
            ("input", "text.format"),
        )


def prepare_response(
    body: dict[str, Any], services: Services, caller: Caller
) -> tuple[str, list[NewJob]]:
    asked = ResponseRequest.read(body)
    if asked.background and asked.store is False:
        raise invalid("store", "A background response must be stored, or it could not be read.")
    factory = JobFactory.of(asked, body, services)
    conversation = asked.recall(services.store, caller)
    turn = asked.plan(factory.model, caller.owner, conversation.items)
    refer_to_images(conversation.items, turn.images)
    logprobs = asked.top_logprobs or (0 if LOGPROBS in (asked.include or ()) else None)
    try:
        spec = make_spec(
            factory.model, turn.prompt, asked, "input", logprobs=logprobs, **turn.spec_fields
        )
    except ApiError as error:
        error.param = "max_output_tokens" if error.param == "max_tokens" else error.param
        error.message = error.message.replace("max_tokens", "max_output_tokens")
        raise
    view: ResponseView = {
        "kind": "response",
        **turn.view,
        "items": conversation.items,
        "shown": _shown(asked, spec, factory.model.name.truncation),
        "model": factory.model.name.id,
        "choice": 0,
    }
    if asked.is_prewarming:
        view["only_prompt"] = True
    if conversation.link:
        del view["items"]
    jobs = [
        replace(job, link=conversation.link) for job in factory.jobs(spec, view, 1, turn.images)
    ]
    return factory.model.queue, jobs


def _shown(asked: ResponseRequest, spec: JobSpec, truncation: str | None) -> dict[str, Any]:
    """Return the fields of the response that repeat its request."""
    choice, text_format = asked.tool_choice or "auto", as_sent(asked.text_format)
    is_schema = asked.text_format.type == "json_schema"
    usual = {"name": "response", "description": None, "strict": False} if is_schema else {}
    return {
        "background": bool(asked.background),
        "store": asked.store is not False,
        "instructions": asked.instructions,
        "previous_response_id": asked.previous_response_id,
        "max_output_tokens": asked.max_output_tokens,
        "temperature": spec.temperature,
        "top_p": spec.top_p,
        "presence_penalty": spec.presence_penalty,
        "frequency_penalty": spec.frequency_penalty,
        "top_logprobs": spec.logprobs or 0,
        "text": {"format": usual | text_format},
        "tools": shown_tools(asked.tools or ()),
        "tool_choice": choice if isinstance(choice, str) else as_sent(choice),
        "parallel_tool_calls": asked.parallel_tool_calls is not False,
        "reasoning": {
            "effort": asked.reasoning.effort if asked.reasoning else None,
            "summary": None,
        },
        "truncation": asked.truncation or truncation or "disabled",
        "metadata": asked.metadata or {},
        "service_tier": {"low": "flex", "high": "priority"}.get(
            asked.asked_priority or "", "default"
        ),
        **asked.model_dump(include={"max_tool_calls", "safety_identifier", "prompt_cache_key"}),
    }
