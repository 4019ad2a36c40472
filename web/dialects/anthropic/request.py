"""A /v1/messages body, and the job that it asks for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import MessageView
from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.plan import ConversationRequest, plan_chat, usual_room
from tokenspool.web.chat.turn.plan import Turn
from tokenspool.web.chat.turn.tools import MAX_TOOLS, Function, Mode, Name, ToolSet
from tokenspool.web.dialects.anthropic.blocks import SEVERAL, InputMessage, TextBlock
from tokenspool.web.dialects.openai.fields import REFUSED, OpenAiRequest
from tokenspool.web.dialects.openai.jobs import JobFactory
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.request.fields import MAX_MESSAGES, MAX_STOPS, Stop, Strict
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import make_spec
from tokenspool.web.submit.structured import JsonSchema, StrictSchema

# Claude Code's first system block. It differs in each request, so no prefix could be reused.
BILLING_BLOCK = "x-anthropic-billing-header"
MODES: dict[str, Mode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class CustomTool(Strict):
    # It is checked first, so a built-in tool is refused for its type, not for lacking a schema.
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: JsonSchema
    strict: bool | None = None

    def as_function(self) -> Function:
        shared = self.model_dump(include={"name", "description", "strict"})
        return Function.model_construct(**shared, parameters=self.input_schema)


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Strict):
    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = Field(None, description="The template's reasoning_effort.")
    format: OutputFormat | None = None


class ContextEdit(Strict):
    """Only clearing earlier thinking is taken, and the model's template decides on that."""

    type: Annotated[str, Field(pattern="^clear_thinking_")]


class ContextManagement(Strict):
    edits: Annotated[list[ContextEdit], SEVERAL] | None = None


class MessagesRequest(OpenAiRequest, ConversationRequest):
    """Unknown fields, such as cache_control, are ignored."""

    refused: ClassVar[dict[str, str]] = {
        **{name: advice for name, advice in REFUSED.items() if name != "context_management"},
        **dict.fromkeys(("container", "mcp_servers"), "Run the tools in your client."),
        "compaction": 'Send "truncation": "auto".',
        "response_format": "Use output_config.format.",
        "stop": "Use stop_sequences.",
    }

    messages: Annotated[list[InputMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Annotated[list[TextBlock], SEVERAL] | None = None
    stop_sequences: Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    tools: Annotated[list[CustomTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="As output_config.format.")
    context_management: ContextManagement | None = None

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        """Read a body. No thread is kept, and a client that hears so sends the whole chat."""
        thread = body.get("thread")
        if isinstance(thread, dict) and thread.get("type") != "create":
            message = "This server keeps no threads. Send the whole conversation."
            raise ApiError(404, "thread_not_found", message, "thread")
        return super().read(body)

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def tool_set(self) -> ToolSet:
        offered = [tool.as_function() for tool in self.tools or ()]
        choice = self.tool_choice or ToolChoice(type="auto")
        if choice.type == "tool" and not choice.name:
            raise invalid("tool_choice.name", "tool_choice.name is needed with the type tool.")
        only = [choice.name] if choice.type == "tool" and choice.name else None
        is_single = only or choice.disable_parallel_tool_use or self.parallel_tool_calls is False
        return ToolSet.of(offered, MODES[choice.type], only, not is_single)

    def plan(self, model: ServedModel) -> Turn:
        config = self.output_config or OutputConfig.model_validate({})
        variables = self.template_variables(config.effort) | {"enable_thinking": self.thinks}
        variables |= self.chat_template_kwargs or {}
        chat = self._chat()
        # A last message of the assistant's is the start of its answer.
        if chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]:
            if chat[-1]["content"]:
                variables |= {"continue_final_message": True, "add_generation_prompt": False}
            elif len(chat) > 1:
                chat.pop()
        form = config.format or self.output_format
        params = "messages", "output_format" if self.output_format else "output_config.format"
        room = min(self.asked_tokens or model.context_length, usual_room(model))
        # Anthropic's format has no `strict`, and promises a valid answer.
        schema = StrictSchema(form.definition) if form else None
        return plan_chat(self, model, caller().owner, chat, schema, variables, room, params)

    def _chat(self) -> list[dict[str, Any]]:
        system = self.system or ""
        if isinstance(system, list):
            system = "\n".join(b.text for b in system if not b.text.startswith(BILLING_BLOCK))
        first = [{"role": "system", "content": system}] if system else []
        return first + [each for message in paced(self.messages) for each in message.for_template()]


def make_job(asked: MessagesRequest, factory: JobFactory) -> NewJob:
    model = factory.model
    turn = asked.plan(model)
    sampling = asked.model_copy(update={"stop": asked.stop_sequences})
    # Clients must send max_tokens, and send Claude's. So the context's end is a way to stop.
    if len(turn.prompt) + (asked.asked_tokens or 0) > model.context_length:
        sampling.max_tokens = sampling.max_completion_tokens = None
    spec = make_spec(model, turn.prompt, sampling, "messages", **turn.spec_fields)
    view: MessageView = {
        "kind": "message",
        **turn.view,
        "shows_thinking": asked.thinks,
        "model": model.name.id,
        "choice": 0,
    }
    return next(factory.jobs(spec, view))
