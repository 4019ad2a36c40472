"""Anthropic's messages and their content blocks, and the chat that they stand for."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenspool.tasks.pacing import paced
from tokenspool.web.chat.message import Attachment, Image, Part, joined
from tokenspool.web.chat.turn.tools import Function, Name, past_call
from tokenspool.web.http.request.fields import MAX_MESSAGES, Strict
from tokenspool.web.submit.structured import JsonSchema

BY_TYPE = Field(discriminator="type")
SEVERAL = Field(max_length=MAX_MESSAGES)


class CustomTool(Strict):
    # `type` comes first, so that a built-in tool is refused for its type and not for lacking a
    # schema.
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: JsonSchema
    strict: bool | None = None

    def as_function(self) -> Function:
        shared = self.model_dump(include={"name", "description", "strict"})
        return Function.model_construct(**shared, parameters=self.input_schema)


class TextBlock(Strict):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Part]:
        return [self.text]


class TextSource(Strict):
    type: Literal["text"]
    data: str


class Base64Source(Strict):
    type: Literal["base64"]
    data: str
    media_type: str = ""


class UrlSource(Strict):
    type: Literal["url"]
    url: str


class FileSource(Strict):
    type: Literal["file"]
    file_id: str


class ImageBlock(Strict):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource | FileSource, BY_TYPE]

    def parts(self) -> list[Part]:
        if isinstance(source := self.source, Base64Source):
            return [Image("data", source.data, source.media_type)]
        return [Image.at(source.url) if source.type == "url" else Image("file", source.file_id)]


class ContentSource(Strict):
    type: Literal["content"]
    content: str | Annotated[list[Annotated[TextBlock | ImageBlock, BY_TYPE]], SEVERAL]


class DocumentBlock(Strict):
    type: Literal["document"]
    source: Annotated[TextSource | Base64Source | UrlSource | FileSource | ContentSource, BY_TYPE]
    title: str | None = None
    context: str | None = None

    def parts(self) -> list[Part]:
        head: list[Part] = [each for each in (self.title, self.context) if each]
        if isinstance(source := self.source, ContentSource):
            return head + parts_of(source.content)
        return [*head, source.data if source.type == "text" else Attachment("files")]


class SearchResultBlock(Strict):
    type: Literal["search_result"]
    title: str
    source: str
    content: Annotated[list[TextBlock], SEVERAL]

    def parts(self) -> list[Part]:
        return [self.title, self.source, *parts_of(self.content)]


class ToolReferenceBlock(Strict):
    """A tool that a search found. The model is shown all tools anyway, deferred or not."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Part]:
        return [f"The tool {self.tool_name} is available."]


ShownBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ThinkingBlock(Strict):
    """Earlier reasoning. A redacted block is another server's, and has no text for this model."""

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
    content: str | Annotated[list[Annotated[ShownBlock, BY_TYPE]], SEVERAL] | None = None
    is_error: bool | None = None
    # `running` goes with Anthropic's own tool for waiting, and would read as a final result here.
    status: Literal["completed", "failed"] | None = None

    def for_template(self) -> dict[str, Any]:
        parts = parts_of(self.content or "")
        if self.is_error or self.status == "failed":
            # Templates have no place for `is_error`, so the text itself must say that the tool
            # failed.
            first = parts.pop(0) if isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {first}")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": joined(parts)}


class ToolName(Strict):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Strict):
    type: Literal["tool_definition"]
    definition: CustomTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(Strict):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolName | ToolDefinition, BY_TYPE]


Block = ShownBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock


class TurnConfig(Strict):
    effort: str | None = Field(None, description="The template's reasoning_effort.")


class InputMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[Annotated[Block, BY_TYPE]], SEVERAL] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "system" and (self.clear_at or self.output_config):
            raise ValueError("Only a system message may have clear_at or output_config")
        if "content" not in self.model_fields_set and not self.effort:
            raise ValueError("A message needs content, unless it only sets output_config")
        return self

    @property
    def effort(self) -> str | None:
        return self.output_config.effort if self.output_config else None

    @property
    def blocks(self) -> list[Block]:
        return [] if isinstance(self.content, str) else self.content

    def for_template(self) -> list[dict[str, Any]]:
        """Return the message as a chat's: one for each result of a tool, then its own."""
        blocks = self.blocks
        results = [
            each.for_template() for each in paced(blocks) if isinstance(each, ToolResultBlock)
        ]
        own: dict[str, Any] = {"role": self.role, "content": joined(parts_of(self.content))}
        if self.role != "assistant":
            is_needed = own["content"] or (self.role == "user" and not results)
            return [*results, own] if is_needed else results
        calls = [
            past_call(b.id, b.name, b.input) for b in paced(blocks) if isinstance(b, ToolUseBlock)
        ]
        thoughts = [b.thinking for b in blocks if isinstance(b, ThinkingBlock) and b.thinking]
        more = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts)}
        return [*results, own | {name: value for name, value in more.items() if value}]


def parts_of(content: str | Iterable[Block]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for each in content if isinstance(each, ShownBlock) for part in each.parts()]
