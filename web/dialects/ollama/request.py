"""The body of /api/chat or /api/generate, and the job that it asks for."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.job import job_of
from tokenspool.web.chat.message import Image, joined
from tokenspool.web.chat.plan import ConversationRequest, plan_chat, usual_room, with_begun_answer
from tokenspool.web.chat.request import ToolCall
from tokenspool.web.chat.turn.capabilities import capabilities_of
from tokenspool.web.chat.turn.plan import Turn
from tokenspool.web.chat.turn.tools import MAX_TOOLS, Function, ToolSet, past_call
from tokenspool.web.dialects.ollama.fields import OllamaRequest, unknown_fields
from tokenspool.web.dialects.ollama.infill import infill_prompt
from tokenspool.web.dialects.ollama.options import Options
from tokenspool.web.dialects.openai.fields import unsupported
from tokenspool.web.http.request.errors import beyond_context, invalid
from tokenspool.web.http.request.fields import MAX_MESSAGES, Strict, TopLogprobs
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import check_vocabulary, make_spec
from tokenspool.web.submit.structured import ANY_OBJECT, JsonSchema, checked_grammar, json_rule

Chat = list[dict[str, Any]]
Images = Annotated[list[str], Field(max_length=MAX_MESSAGES, description="In base64.")]
LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
# The only Go template that is accepted, with its spaces removed. Clients send it to ask for no
# template.
PROMPT_ALONE = "{{.Prompt}}"
# The fields of /api/generate that have an effect only through the chat template.
FOR_TEMPLATES = ("system", "images", "think", "chat_template_kwargs")


class OllamaMessage(Strict):
    role: Annotated[Literal["system", "user", "assistant", "tool"], LOWER_CASE]
    content: str | None = None
    thinking: str | None = None
    images: Images | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        images = [Image("data", each) for each in self.images or ()]
        calls = [
            past_call(c.id or "", c.function.name, c.function.arguments)
            for c in self.tool_calls or ()
        ]
        more = {
            "reasoning_content": self.thinking,
            "tool_calls": calls,
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }
        own = {"role": self.role, "content": joined([*images, self.content or ""])}
        return own | {name: value for name, value in more.items() if value}


class OllamaTool(Strict):
    type: Literal["function", ""] | None = None
    function: Function


class AnswerRequest(OllamaRequest, ConversationRequest):
    """What a request for a chat's answer and one for a prompt's share."""

    stream: bool = True
    options: Options = Options.model_validate({})
    format: Literal["", "json"] | JsonSchema = Field("", description="json, or a JSON Schema.")
    think: bool | Annotated[str, Field(pattern="^[a-z]{1,20}$")] | None = Field(
        None, description="Whether to think, or the template's reasoning_effort."
    )
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    debug: Literal[False] = Field(False, alias="_debug_render_only")

    @property
    def is_empty(self) -> bool:
        """Tell whether it asks for no answer, but only to load or unload its model."""
        raise NotImplementedError

    @property
    def has_context(self) -> bool:
        """Tell whether its answer ends with the tokens that a next request may go on from."""
        return False

    def plan(self, model: ServedModel, owner: str) -> Turn:
        raise NotImplementedError

    def tool_set(self) -> ToolSet:
        return ToolSet()

    def ignored(self, body: dict[str, Any]) -> list[str]:
        names = unknown_fields(body, {*type(self).model_fields, "_debug_render_only"})
        names += unknown_fields(body.get("options"), Options.model_fields, "options.")
        return names + ["options.repeat_last_n"] * self.options.widens_penalty

    def may_truncate(self, model: ServedModel) -> bool:
        """Tell whether turns may be dropped.

        They may not if `num_ctx` is beyond the model's context, since the client would lose turns
        that it expects to fit.
        """
        is_wanted = self.truncation == "auto" if self.truncation else self.truncates(model)
        return is_wanted and (self.options.window or 0) <= model.context_length

    def room(self, model: ServedModel) -> int:
        """Return the tokens of the context that truncation keeps free of the prompt."""
        context = model.context_length
        answer = min(self.options.answer_tokens or context, usual_room(model))
        return max(answer, context - (self.options.window or context))

    def plan_chat(self, model: ServedModel, owner: str, chat: Chat, param: str) -> Turn:
        can_think = thinks(model)
        if self.think and not can_think:
            message = f"{model.name.id} does not support thinking. Leave think out."
            raise invalid("think", message, "unsupported_parameter")
        variables = {"enable_thinking": self.think is not False} if can_think else {}
        variables |= self.template_variables(self.think if isinstance(self.think, str) else None)
        chat, variables = with_begun_answer(chat, variables)
        truncation = "auto" if self.may_truncate(model) else "disabled"
        asked, params = self.model_copy(update={"truncation": truncation}), (param, "format")
        room = self.room(model)
        return plan_chat(asked, model, owner, chat, self._schema(), variables, room, params)

    def plan_tokens(self, prompt: list[int], owner: str) -> Turn:
        if (schema := self._schema()) is None:
            return Turn(prompt, lambda: None, {})
        grammar = partial(checked_grammar, f"start: {json_rule(schema)}", "format", owner)
        return Turn(prompt, grammar, {})

    def _schema(self) -> dict[str, Any] | None:
        if isinstance(self.format, str):
            return ANY_OBJECT if self.format else None
        return self.format


class OllamaChatRequest(AnswerRequest):
    messages: list[OllamaMessage] = Field([], max_length=MAX_MESSAGES)
    tools: list[OllamaTool] = Field([], max_length=MAX_TOOLS)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def tool_set(self) -> ToolSet:
        offered = [tool.function for tool in self.tools]
        return ToolSet.of(offered, "auto", None, self.parallel_tool_calls is not False)

    def plan(self, model: ServedModel, owner: str) -> Turn:
        chat = [message.for_template() for message in paced(self.messages)]
        return self.plan_chat(model, owner, chat, "messages")


class OllamaGenerateRequest(AnswerRequest):
    prompt: str = ""
    suffix: str = Field("", description="The text after the answer, for a code model.")
    system: str = ""
    template: str = Field("", description="Only {{ .Prompt }}, which is the prompt as it is.")
    context: list[int] = Field([], description="That of an earlier answer, to go on from.")
    raw: bool = Field(False, description="Take the prompt as it is, without the chat template.")
    images: Images | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def has_context(self) -> bool:
        return not self.raw

    def plan(self, model: ServedModel, owner: str) -> Turn:
        if self.template and self.template.replace(" ", "") != PROMPT_ALONE:
            advice = "The model's own is used. Write the whole prompt, and send raw."
            raise unsupported("template", advice)
        mode = next((name for name in ("raw", "suffix", "template") if getattr(self, name)), "")
        clashes = (*FOR_TEMPLATES, *(("suffix", "context") * self.raw))
        given = [name for name in clashes if getattr(self, name)]
        given += ["thinking_token_budget"] * (self.thinking_token_budget is not None)
        if mode and given:
            raise invalid(given[0], f"{mode} does not go with {given[0]}. Send only one of them.")
        if self.suffix:
            turn = self.plan_tokens(infill_prompt(model, self.prompt, self.suffix), owner)
        elif mode or not (model.name.chat_template or given):
            turn = self.plan_tokens(model.encode(self.prompt), owner)
        else:
            chat = [{"role": "system", "content": self.system}] if self.system else []
            question = OllamaMessage(role="user", content=self.prompt, images=self.images)
            turn = self.plan_chat(model, owner, [*chat, question.for_template()], "prompt")
        return self._after_context(model, turn) if self.context else turn

    def _after_context(self, model: ServedModel, turn: Turn) -> Turn:
        """Put `context` before the turn, with one BOS before both. A long one loses its start."""
        check_vocabulary(model, self.context, "context")
        opening, vision = model.encode(""), model.name.vision
        # A context has no images, so what stood for them must not be taken for this turn's.
        context = [each for each in self.context if not (vision and each == vision.placeholder_id)]
        past, new = (
            each[len(opening) :] if each[: len(opening)] == opening else each
            for each in (context, turn.prompt)
        )
        excess = len(opening) + len(past) + len(new) + self.room(model) - model.context_length
        if excess <= 0 or not self.may_truncate(model):
            return turn._replace(prompt=opening + past + new)
        return turn._replace(prompt=opening + past[excess:] + new, dropped_turns=1)


def thinks(model: ServedModel) -> bool:
    found = capabilities_of(model)
    return bool(found.reasoning or (found.response_template and found.response_template.thinking))


def make_job(
    asked: AnswerRequest, body: dict[str, Any], model: ServedModel, retention: float, owner: str
) -> NewJob:
    turn = asked.plan(model, owner)
    param = "messages" if isinstance(asked, OllamaChatRequest) else "prompt"
    if (window := asked.options.window) and window < len(turn.prompt) and asked.truncate is False:
        cause = f"That is options.num_ctx, and the prompt has {len(turn.prompt)}."
        raise beyond_context(param, window, cause)
    sampling = asked.options.sampling()
    logprobs = asked.top_logprobs if asked.logprobs or asked.top_logprobs else None
    spec = make_spec(model, turn.prompt, sampling, param, logprobs=logprobs, **turn.spec_fields)
    return job_of(turn, spec, asked, body, retention, asked.priority, unechoed=["context"])
