"""The shapes of the answers on Anthropic's routes."""

from typing import Any, Literal

from tokenspool.web.http.openapi.job_answers import Answer, Refusal


class AnthropicRefusal(Refusal):
    type: Literal["error"]


class ContentBlock(Answer):
    type: Literal["text", "thinking", "tool_use"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None


class MessageUsage(Answer):
    """input_tokens leaves out those that were read from the cache."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class AnthropicMessage(Answer):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: Literal[
        "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Answer):
    input_tokens: int
