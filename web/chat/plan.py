"""Planning the next turn of any dialect's chat, without its oldest turns if the request says so."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from pydantic import Field

from tokenspool.web.chat.media import Media
from tokenspool.web.chat.turn.plan import SANITIZE, Turn, plan_turn
from tokenspool.web.chat.turn.tools import ToolSet
from tokenspool.web.http.request.errors import ApiError, invalid, quoted
from tokenspool.web.http.request.fields import Strict, TokenCount
from tokenspool.web.http.services.models import ServedModel

MAX_USUAL_ROOM = 4096
CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}
# Names that a client may not use as template variables. They are arguments of the renderer, here or
# in transformers, so the client would expect an effect that they do not have.
RESERVED = {
    *("self", "param", "kwargs", "messages", "conversation", "conversations", "tools"),
    *("chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


class ConversationRequest(Strict):
    """The fields that every dialect's chat request has."""

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Variables for the chat template, such as enable_thinking."
    )
    truncation: Literal["disabled", "auto"] | None = Field(
        None, description="auto drops the oldest turns of a chat that is too long for the context."
    )
    thinking_token_budget: TokenCount | None = Field(
        None, description="After so many tokens the reasoning is closed, and the answer follows."
    )

    @property
    def reasoning_budget(self) -> int | None:
        return self.thinking_token_budget

    def tool_set(self) -> ToolSet:
        raise NotImplementedError

    def template_variables(self, effort: str | None) -> dict[str, Any]:
        given = self.chat_template_kwargs or {}
        if name := next((name for name in given if name in RESERVED), None):
            message = f"chat_template_kwargs: {quoted(name)} is not a template's variable."
            raise invalid("chat_template_kwargs", message)
        if not isinstance(given.get(SANITIZE, True), bool):
            raise invalid("chat_template_kwargs", f"chat_template_kwargs: {SANITIZE} is a boolean.")
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return (thinking if effort else {}) | given


def plan_chat(
    asked: ConversationRequest,
    model: ServedModel,
    owner: str,
    messages: list[dict[str, Any]],
    schema: dict[str, Any] | None,
    variables: dict[str, Any],
    max_tokens: int | None,
    params: tuple[str, str] = ("messages", "response_format"),
) -> Turn:
    """Plan the next turn. With truncation, drop as few turns as leave room for `max_tokens`.

    If the chat is still too long with every droppable turn gone, that shortest chat is returned,
    and the check of the job's spec refuses it or shortens its answer.
    """
    media = Media(model, owner, params[0])
    tools, messages = asked.tool_set(), media.settle(messages)
    budget = asked.reasoning_budget
    if (asked.truncation or model.name.truncation) != "auto":
        turn = plan_turn(model, messages, tools, schema, variables, params, owner, budget)
        return turn._replace(images=media.images)
    turns = droppable_turns(messages)
    limit = model.context_length - (max_tokens or usual_room(model))

    @cache
    def without(count: int) -> Turn:
        dropped = {index for turn in turns[:count] for index in turn}
        kept = [message for index, message in enumerate(messages) if index not in dropped]
        return plan_turn(model, kept, tools, schema, variables, params, owner, budget)

    def fits(count: int) -> bool:
        try:
            return len(without(count).prompt) <= limit
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    count = _fewest(len(turns), fits)
    return without(count)._replace(dropped_turns=count, images=media.images)


def with_begun_answer(
    chat: list[dict[str, Any]], variables: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Treat a last assistant's message as the start of the answer, or drop it if it is empty."""
    last = chat[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        return chat, variables
    if last["content"] or "reasoning_content" in last:
        return chat, variables | CONTINUING
    return chat[:-1] or chat, variables


def usual_room(model: ServedModel) -> int:
    """Return the tokens that truncation leaves for an answer whose length is open."""
    return min(model.context_length // 4, MAX_USUAL_ROOM)


def droppable_turns(messages: list[dict[str, Any]]) -> list[list[int]]:
    """List the turns that a chat can do without, oldest first, as indexes of their messages.

    A turn is a user's message with all that answers it. An agent has one message and many steps,
    so after the last user's message each step is a turn: an assistant's message with its tools'
    results. System messages stay, as do the last user's message and the last step.
    """
    roles = [message["role"] for message in messages]
    asked_at = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    earlier: list[list[int]] = []
    steps: list[list[int]] = []
    for index, role in enumerate(roles):
        if role == "system" or index == asked_at:
            continue
        turns, opener = (earlier, "user") if index < asked_at else (steps, "assistant")
        if role == opener or not turns:
            turns.append([])
        turns[-1].append(index)
    return earlier + steps[:-1]


def _fewest(most: int, fits: Callable[[int], bool]) -> int:
    """Find the least count that fits, or return `most`.

    It searches from the short end, so that a chat far beyond the context is rendered only once.
    """
    if not most or fits(0):
        return 0
    enough, step = most, 1
    while enough - step > 0 and fits(enough - step):
        enough, step = enough - step, 2 * step
    return bisect_left(range(most), True, max(1, enough - step + 1), enough, key=fits)
