"""Anthropic's messages and their content blocks, and the chat that they stand for."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.turn.tools import past_call
from tokenspool.web.http.request.fields import MAX_MESSAGES, Strict

BY_TYPE = Field(discriminator="type")
SEVERAL = Field(max_length=MAX_MESSAGES)


class TextBlock(Strict):
    type: Literal["text"]
    text: str


class TextSource(Strict):
    type: Literal["text"]
    data: str


class DocumentBlock(Strict):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class ThinkingBlock(Strict):
    """A redacted one was written by another server, and has nothing for this model."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str | Annotated[list[Annotated[TextBlock | DocumentBlock, BY_TYPE]], SEVERAL] | None
    ) = None
    is_error: bool | None = None
    # `running` goes with Anthropic's own tool for waiting, and would read as a final result here.
    status: Literal["completed", "failed"] | None = None

    def for_template(self) -> dict[str, Any]:
        # Templates have no place for the flag, and a failure must not read as a result.
        has_failed = self.is_error or self.status == "failed"
        text = ("Error: " if has_failed else "") + text_of(self.content or "")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


Block = TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class InputMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[Annotated[Block, BY_TYPE]], SEVERAL]

    def for_template(self) -> list[dict[str, Any]]:
        """Return the message as a chat's: one for each result of a tool, then its own."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [
            each.for_template() for each in paced(blocks) if isinstance(each, ToolResultBlock)
        ]
        own: dict[str, Any] = {"role": self.role, "content": text_of(self.content)}
        if self.role != "assistant":
            return [*results, own] if own["content"] or not results else results
        calls = [
            past_call(b.id, b.name, b.input) for b in paced(blocks) if isinstance(b, ToolUseBlock)
        ]
        thoughts = [b.thinking for b in blocks if isinstance(b, ThinkingBlock) and b.thinking]
        more = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts)}
        return [*results, own | {name: value for name, value in more.items() if value}]


def text_of(content: str | Iterable[Block]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(each.text for each in content if isinstance(each, TextBlock | DocumentBlock))
