"""A response's input items: as they are sent, as they are kept, and as a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, TypeAdapter

from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.media import SentImages
from tokenspool.web.chat.message import Attachment, Content, Part, joined
from tokenspool.web.chat.parts import SentContent, SentPart, read_content
from tokenspool.web.chat.turn.custom_tools import INPUT
from tokenspool.web.chat.turn.tools import past_call
from tokenspool.web.dialects.openai.responses.tools import Tool, Tools, full_name
from tokenspool.web.http.request.fields import Strict

ID_PREFIXES = {
    "message": "msg",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "reasoning": "rs",
    "additional_tools": "at",
}
KINDS = (*ID_PREFIXES, "item_reference")
SENT_PART: TypeAdapter[SentPart] = TypeAdapter(SentPart)


class MessageItem(Strict):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: SentContent

    def kept(self) -> dict[str, Any]:
        sent = self.content
        parts: list[Part] = [sent] if isinstance(sent, str) else [each.as_part() for each in sent]
        content = [_kept_part(part, self.role) for part in parts]
        return {"type": "message", "role": self.role, "content": content}


class CallItem(Strict):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None

    def kept(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"arguments": self.arguments or "{}"}


class CustomCallItem(Strict):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def kept(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class ResultItem(Strict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: SentContent

    def kept(self) -> dict[str, Any]:
        content = read_content(self.output)
        output = content if isinstance(content, str) else [_kept_part(each) for each in content]
        return {"type": self.type, "call_id": self.call_id, "output": output}


class ReasoningText(Strict):
    text: str


class ReasoningItem(Strict):
    type: Literal["reasoning"]
    content: list[ReasoningText] | None = None

    def kept(self) -> dict[str, Any]:
        content = [reasoning_text(part.text) for part in self.content or ()]
        return {"type": "reasoning", "summary": [], "content": content}


class ToolsItem(Strict):
    """Tools that are offered from here on. For some models, Codex sends all its tools this way."""

    type: Literal["additional_tools"]
    tools: Tools

    def kept(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"role": "developer"}


class ItemReference(Strict):
    """An item of one of the caller's stored responses."""

    type: Literal["item_reference"] | None = None
    id: str = ""


def _kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    return kind if kind in KINDS else None


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[ResultItem, Tag("custom_tool_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(
        _kind,
        custom_error_type="unsupported_item",
        custom_error_message=f"An item's type must be one of {', '.join(KINDS)}",
    ),
]


def as_messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn items into a chat. An assistant's reasoning, text and calls become one message."""
    messages: list[dict[str, Any]] = []
    for item in items:
        text = _content(item.get("content") or item.get("output") or "")
        last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        if item["type"].endswith("_call_output"):
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": text})
        elif item["type"] == "reasoning":
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
        elif item["type"].endswith("_call"):
            if not last:
                messages.append(last := {"role": "assistant", "content": ""})
            arguments = {INPUT: item["input"]} if "input" in item else item["arguments"]
            name = full_name(item.get("namespace"), item["name"])
            call = past_call(item["call_id"], name, arguments)
            last.setdefault("tool_calls", []).append(call)
        elif item["type"] == "additional_tools":
            continue
        elif item["role"] == "assistant" and last and not last["content"]:
            last["content"] = text
        else:
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append({"role": role, "content": text})
    return messages


def added_tools(items: list[dict[str, Any]]) -> Iterator[Tool]:
    for item in items:
        if item["type"] == "additional_tools":
            yield from ToolsItem.model_validate(item).tools


def refer_to_images(items: list[dict[str, Any]], images: SentImages) -> None:
    """Change the items that are to be stored, so that they name each image by its digest."""
    for item in paced(items) if images.read else ():
        parts = item.get("content") or item.get("output") or []
        for index, part in enumerate([] if isinstance(parts, str) else parts):
            if part["type"] == "input_image":
                parts[index] = _kept_part(images.reference(_part(part)))


def item_id(kind: str, job_id: str, place: str) -> str:
    return f"{ID_PREFIXES[kind]}_{job_id.removeprefix('job_')}{place}"


def output_text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def reasoning_text(text: str) -> dict[str, Any]:
    return {"type": "reasoning_text", "text": text}


def _kept_part(part: Part, role: str = "user") -> dict[str, Any]:
    if isinstance(part, str):
        return output_text(part) if role == "assistant" else {"type": "input_text", "text": part}
    if isinstance(part, Attachment):
        return {"type": "input_audio" if part.kind == "audio" else "input_file"}
    head = f"data:{part.media_type};base64," if part.source == "data" else ""
    name = "file_id" if part.source == "file" else "image_url"
    return {"type": "input_image", "detail": "auto", name: head + part.value}


def _content(kept: str | list[dict[str, Any]]) -> Content:
    return kept if isinstance(kept, str) else joined(map(_part, kept))


def _part(kept: dict[str, Any]) -> Part:
    return str(kept["text"]) if "text" in kept else SENT_PART.validate_python(kept).as_part()
