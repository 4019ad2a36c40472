"""Continuing a final message of the assistant's that ends inside its reasoning.

Templates close a past turn's reasoning, or put an empty one before it. So such a message does not
go through the template: its reasoning follows the prompt for a new turn.
"""

from typing import Any

from tokenspool.web.chat.turn.formats import ReasoningFormat
from tokenspool.web.http.services.chat_template import REASONING_FIELDS


def open_thought(message: dict[str, Any], reasoning: ReasoningFormat) -> str | None:
    """Return the reasoning that a message has begun and not closed, or None."""
    content, opening = message["content"].lstrip(), reasoning.open.strip()
    if message["role"] != "assistant" or "tool_calls" in message:
        return None
    if content.startswith(opening):
        return None if reasoning.close in content else str(content.removeprefix(opening))
    given = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
    return given if isinstance(given, str) and not content else None


def with_thought(prompt: str, thought: str, reasoning: ReasoningFormat) -> str:
    """Open the reasoning once, whether the prompt has opened it, closed it or neither."""
    opening = reasoning.open.strip()
    before, found, after = prompt.rpartition(opening)
    if not found or after.strip() not in ("", reasoning.close):
        before, found, after = (
            prompt,
            reasoning.open.rstrip(),
            reasoning.open.rpartition(opening)[2],
        )
    space = "" if thought.startswith("\n") else "\n" * after.startswith("\n")
    return before + found + space + thought
