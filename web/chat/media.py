"""What becomes of the parts of a chat that its model cannot take: a placeholder, or a refusal.

A client sends its whole chat again with each turn. So a refusal of what a tool returned, or of an
earlier message, would end that chat for good. Only what the user has just sent is refused.
"""

from typing import Any

from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.message import Attachment, Image, Part
from tokenspool.web.http.request.errors import invalid

PLACEHOLDER = "[Left out, since this model takes no {kind}.]"


def with_media_settled(messages: list[dict[str, Any]], param: str) -> list[dict[str, Any]]:
    """Return the chat with text as every message's content. `param` is the chat's field."""
    newest = _unanswered(messages)

    def as_text(part: Part, index: int) -> str:
        if not isinstance(part, Image | Attachment):
            return part
        if index == newest:
            message = f"{param}: this model takes no {part.kind}. Send the message as text."
            raise invalid(param, message, "unsupported_content")
        return PLACEHOLDER.format(kind=part.kind)

    return [
        each
        if isinstance(each["content"], str)
        else each | {"content": "\n".join(as_text(part, index) for part in each["content"])}
        for index, each in enumerate(paced(messages))
    ]


def _unanswered(messages: list[dict[str, Any]]) -> int | None:
    """Find the user's newest message, unless the model has already called tools for it."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] in ("user", "tool"):
            return index if messages[index]["role"] == "user" else None
    return None
