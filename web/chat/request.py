"""A chat in the form of OpenAI's chat completions, which /v1/jobs and /tokenize take too."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.parts import SentContent, read_content
from tokenspool.web.chat.plan import CONTINUING, ConversationRequest, plan_chat
from tokenspool.web.chat.turn.custom_tools import INPUT
from tokenspool.web.chat.turn.plan import Turn
from tokenspool.web.chat.turn.tools import (
    MAX_TOOLS,
    FreeTextTool,
    Function,
    Mode,
    ToolSet,
    past_call,
)
from tokenspool.web.http.request.fields import Strict
from tokenspool.web.http.services.models import ServedModel


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Strict):
    id: str | None = None
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        return past_call(self.id or "", self.function.name, self.function.arguments)


class CalledCustomTool(Strict):
    name: str
    input: str


class CustomCall(Strict):
    id: str | None = None
    type: Literal["custom"] = "custom"
    custom: CalledCustomTool

    def for_template(self) -> dict[str, Any]:
        return past_call(self.id or "", self.custom.name, {INPUT: self.custom.input})


class ChatMessage(Strict):
    """Fields beyond these, such as `name`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: SentContent | None = None
    tool_calls: list[ToolCall | CustomCall] | None = None
    function_call: CalledFunction | None = Field(None, description="The older form of one call.")

    def for_template(self) -> dict[str, Any]:
        calls = [each.for_template() for each in self.tool_calls or ()]
        if self.function_call and not calls:
            calls = [past_call("", self.function_call.name, self.function_call.arguments)]
        extra = {k: v for k, v in (self.model_extra or {}).items() if v is not None}
        refusal = extra.get("refusal")
        content = read_content(self.content or (refusal if isinstance(refusal, str) else ""))
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        return extra | {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


class ChatTool(Strict):
    type: Literal["function"]
    function: Function

    def as_function(self) -> Function:
        return self.function


class ChatCustomTool(Strict):
    type: Literal["custom"]
    custom: FreeTextTool

    def as_function(self) -> Function:
        return self.custom.as_function()


AnyChatTool = Annotated[ChatTool | ChatCustomTool, Field(discriminator="type")]


class AllowedChatTools(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[AnyChatTool], Field(max_length=MAX_TOOLS)]


class ChatToolSubset(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedChatTools


class ChatFields(ConversationRequest):
    """What goes with a request's messages."""

    tools: Annotated[list[AnyChatTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Mode | AnyChatTool | ChatToolSubset | None = None
    reasoning_effort: str | None = Field(None, description="For the template. none: no thinking.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def tool_set(self) -> ToolSet:
        offered = [tool.as_function() for tool in self.tools or ()]
        choice, several = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, ChatTool | ChatCustomTool):
            return ToolSet.of(offered, "required", [choice.as_function().name], several=False)
        if isinstance(choice, ChatToolSubset):
            names = [tool.as_function().name for tool in choice.allowed_tools.tools]
            return ToolSet.of(offered, choice.allowed_tools.mode, names, several)
        return ToolSet.of(offered, choice, None, several)

    def plan(
        self,
        model: ServedModel,
        owner: str,
        messages: Sequence[ChatMessage],
        schema: dict[str, Any] | None = None,
        max_tokens: int | None = None,
    ) -> Turn:
        variables = self.template_variables(self.reasoning_effort)
        if self.continue_final_message:
            variables |= CONTINUING
        elif self.add_generation_prompt is False:
            variables["add_generation_prompt"] = False
        chat = [message.for_template() for message in paced(messages)]
        return plan_chat(self, model, owner, chat, schema, variables, max_tokens)
