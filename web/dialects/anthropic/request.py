"""A /v1/messages body, and the job that it asks for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import MessageView
from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.plan import ConversationRequest, plan_chat, usual_room, with_begun_answer
from tokenspool.web.chat.turn.plan import Turn
from tokenspool.web.chat.turn.tools import MAX_TOOLS, HostedTool, Mode, ToolSet
from tokenspool.web.dialects.anthropic.blocks import (
    SEVERAL,
    CustomTool,
    InputMessage,
    TextBlock,
    ToolChangeBlock,
    ToolDefinition,
    TurnConfig,
)
from tokenspool.web.dialects.openai.fields import REFUSED, OpenAiRequest, unsupported
from tokenspool.web.dialects.openai.jobs import JobFactory
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import ApiError, invalid
from tokenspool.web.http.request.fields import (
    MAX_MESSAGES,
    MAX_STOPS,
    Stop,
    Strict,
    TokenCount,
)
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import make_spec
from tokenspool.web.submit.structured import JsonSchema, StrictSchema

# Claude Code's first system block. It differs in each request, so no prefix could be reused.
BILLING_BLOCK = "x-anthropic-billing-header"
SERVER_TOOLS = r"^(web_search|web_fetch|code_execution|tool_search_tool|advisor)_[a-z0-9_]{1,32}$"
MODES: dict[str, Mode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class ServerTool(HostedTool):
    """A tool that Anthropic runs, which is left out. Its tools that clients run are refused."""

    type: Annotated[str, Field(pattern=SERVER_TOOLS)]


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(TurnConfig):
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
    max_tokens: TokenCount | None = Field(
        None, description="0 only computes the prompt, for the cache."
    )
    system: str | Annotated[list[TextBlock], SEVERAL] | None = None
    stop_sequences: Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    tools: Annotated[list[CustomTool | ServerTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="As output_config.format.")
    context_management: ContextManagement | None = None

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        """Read a body. Continuing a thread is refused, so that the client sends the whole chat."""
        thread = body.get("thread")
        if isinstance(thread, dict) and thread.get("type") != "create":
            message = "This server keeps no threads. Send the whole conversation."
            raise ApiError(404, "thread_not_found", message, "thread")
        return super().read(body)

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    @property
    def reasoning_budget(self) -> int | None:
        own = self.thinking.budget_tokens if self.thinking else None
        return self.thinking_token_budget if own is None else own

    def tool_set(self) -> ToolSet:
        offered = [tool.as_function() for tool in self._own_tools()]
        hosted = [tool.type for tool in self.tools or () if isinstance(tool, ServerTool)]
        if hosted and not offered:
            # A request with only hosted tools is made for their results, which the model would
            # invent.
            what = f"tools[0].type: {hosted[0]}"
            raise unsupported("tools[0].type", "Run the tools in your client.", what)
        choice = self.tool_choice or ToolChoice(type="auto")
        if choice.type == "tool" and not choice.name:
            raise invalid("tool_choice.name", "tool_choice.name is needed with the type tool.")
        only = [choice.name] if choice.type == "tool" and choice.name else None
        is_single = only or choice.disable_parallel_tool_use or self.parallel_tool_calls is False
        return ToolSet.of(offered, MODES[choice.type], only, not is_single, hosted)

    def _own_tools(self) -> list[CustomTool]:
        """List the request's tools, with those that its messages add and without those removed."""
        tools = [tool for tool in self.tools or () if isinstance(tool, CustomTool)]
        defined: dict[str, CustomTool] = {}
        is_removed: dict[str, bool] = {}
        for block in paced(block for message in self.messages for block in message.blocks):
            if isinstance(block, ToolChangeBlock):
                is_removed[block.tool.name] = block.type == "tool_removal"
                if isinstance(block.tool, ToolDefinition):
                    defined[block.tool.name] = block.tool.definition
        tools = [*(tool for tool in tools if tool.name not in defined), *defined.values()]
        return [tool for tool in tools if not is_removed.get(tool.name)]

    def plan(self, model: ServedModel, owner: str) -> Turn:
        config = self.output_config or OutputConfig.model_validate({})
        effort = next((each.effort for each in self.messages[::-1] if each.effort), config.effort)
        variables = self.template_variables(effort) | {"enable_thinking": self.thinks}
        variables |= self.chat_template_kwargs or {}
        chat, variables = with_begun_answer(self._chat(), variables)
        form = config.format or self.output_format
        params = "messages", "output_format" if self.output_format else "output_config.format"
        room = min(self.asked_tokens or model.context_length, usual_room(model))
        # Anthropic's format has no `strict`, and promises a valid answer.
        schema = StrictSchema(form.definition) if form else None
        return plan_chat(self, model, owner, chat, schema, variables, room, params)

    def _chat(self) -> list[dict[str, Any]]:
        system = self.system or ""
        if isinstance(system, list):
            system = "\n".join(b.text for b in system if not b.text.startswith(BILLING_BLOCK))
        first = [{"role": "system", "content": system}] if system else []
        asked_at = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        chat = first + [
            each
            for index, message in enumerate(paced(self.messages))
            if index >= asked_at or message.clear_at != "next_user_message"
            for each in message.for_template()
        ]
        if not chat:
            raise invalid("messages", "messages: none of them has any content.")
        return chat


def make_job(asked: MessagesRequest, factory: JobFactory) -> NewJob:
    model = factory.model
    turn = asked.plan(model, caller().owner)
    tokens = 1 if asked.max_tokens == 0 else asked.max_tokens
    sampling = asked.model_copy(update={"stop": asked.stop_sequences, "max_tokens": tokens})
    spec = make_spec(model, turn.prompt, sampling, "messages", **turn.spec_fields)
    view: MessageView = {
        "kind": "message",
        **turn.view,
        "shows_thinking": asked.thinks or "is_continued" in turn.reading.get("thinking", {}),
        "model": model.name.id,
        "choice": 0,
    }
    if asked.max_tokens == 0:
        view["only_prompt"] = True
    return next(factory.jobs(spec, view, 1, turn.images))
