"""The parts of a message's content, as OpenAI's chat completions and responses send them."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from tokenspool.web.chat.message import Attachment, Content, Image, Part, joined
from tokenspool.web.http.request.fields import MAX_MESSAGES, Strict, Text


class TextPart(Strict):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    def as_part(self) -> Part:
        return self.text


class ImageUrl(Strict):
    url: Text


class ImagePart(Strict):
    type: Literal["image_url", "input_image"]
    image_url: Text | ImageUrl | None = None
    file_id: Text | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.image_url) == bool(self.file_id):
            raise ValueError("An image needs one of image_url and file_id")
        return self

    def as_part(self) -> Part:
        url = self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url
        return Image.at(url) if url else Image("file", self.file_id or "")


class SentFile(Strict):
    file_id: str | None = None
    file_data: str | None = None


class FilePart(Strict):
    """Chat completions have no other part that could name an uploaded image."""

    type: Literal["file"]
    file: SentFile

    def as_part(self) -> Part:
        if (self.file.file_data or "").startswith("data:image/"):
            return Image.at(self.file.file_data or "")
        return Image("file", self.file.file_id) if self.file.file_id else Attachment("files")


class OtherPart(Strict):
    type: Literal["input_file", "input_audio"]

    def as_part(self) -> Part:
        return Attachment("files" if self.type == "input_file" else "audio")


SentPart = Annotated[TextPart | ImagePart | FilePart | OtherPart, Field(discriminator="type")]
SentContent = str | Annotated[list[SentPart], Field(max_length=MAX_MESSAGES)]


def read_content(sent: SentContent) -> Content:
    return sent if isinstance(sent, str) else joined(part.as_part() for part in sent)
