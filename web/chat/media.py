"""What becomes of a chat's images and other media: a place in the prompt, a note, or a refusal.

A client sends its whole chat again with each turn, so refusing an old part would end the chat for
good. Media in a tool's result or in an earlier message therefore becomes a note if the model cannot
take it, and only the user's newest message is refused.
"""

from contextlib import suppress
from typing import Any, TypeVar, cast

from tokenspool.tasks.images import limits
from tokenspool.tasks.images.store import ImageFile
from tokenspool.tasks.models.vision import ImageShapeError
from tokenspool.tasks.pacing import pace, paced
from tokenspool.web.chat.message import Attachment, Image, Part
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.services.image_marks import mark_of
from tokenspool.web.http.services.images import STORED, ImageError
from tokenspool.web.http.services.models import ServedModel

T = TypeVar("T")

PLACEHOLDER = "[Left out, since this model takes no {kind}.]"
UNUSABLE = "[An image is left out, since {reason}.]"
# What a stored request has in place of the data of an image that the model was not shown.
NOT_KEPT = "left out"
MIN_DATA_CHARACTERS = 16


class SentImages:
    """A request's images, each found by the data, URL or file id that the request gave."""

    def __init__(self) -> None:
        self.read: dict[Image, ImageFile] = {}
        self.left_out: set[Image] = set()

    @property
    def files(self) -> list[ImageFile]:
        """List the image files that the request's jobs need, each once."""
        return list({each.digest: each for each in self.read.values()}.values())

    def reference(self, part: Part) -> Part:
        """Name an image by its digest, so that it outlasts its upload and its URL."""
        found = self.read.get(part) if isinstance(part, Image) else None
        return Image.at(f"sha256:{found.digest}") if found else part

    def without_data(self, value: T) -> T:
        """Copy a part of the request, with each inline image's digest in place of its bytes."""
        names = dict.fromkeys(self.left_out, NOT_KEPT)
        names |= {image: f"sha256:{file.digest}" for image, file in self.read.items()}
        inline = {
            image.value: name
            for image, name in names.items()
            if image.source == "data" and len(image.value) >= MIN_DATA_CHARACTERS
        }

        def copied(value: Any) -> Any:
            pace()
            if isinstance(value, dict):
                return {name: copied(each) for name, each in value.items()}
            if isinstance(value, list):
                return [copied(each) for each in value]
            return inline.get(Image.at(value).value, value) if isinstance(value, str) else value

        return cast(T, copied(value)) if inline else value


class Media:
    """Decides what becomes of one request's media. `param` names the chat's field in errors."""

    def __init__(self, model: ServedModel, owner: str, param: str):
        self._model, self._owner, self._param = model, owner, param
        self._count = self._bytes = self._pixels = self._fetched = 0
        self.images = SentImages()

    def settle(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the chat with each message's content as one text, with a mark for each image."""
        newest = _unanswered(messages)
        if self._model.name.vision:
            parts = (each["content"] for each in messages if not isinstance(each["content"], str))
            count = sum(isinstance(part, Image) for each in paced(parts) for part in each)
            self._check("images", count, limits.MAX_IMAGES)
        return [
            each
            if isinstance(each["content"], str)
            else each | {"content": self._text(each["content"], each["role"], index == newest)}
            for index, each in enumerate(paced(messages))
        ]

    def _text(self, parts: list[Part], role: str, is_newest: bool) -> str:
        """Join parts. A line break comes between two texts, and none beside an image."""
        pieces, follows_text = [], False
        for part in paced(parts):
            if isinstance(part, Image) and self._model.name.vision:
                text, is_text = self._mark(part, role)
            else:
                text, is_text = self._as_text(part, is_newest), True
            pieces.append("\n" * (follows_text and is_text) + text)
            follows_text = is_text
        return "".join(pieces)

    def _as_text(self, part: Part, is_newest: bool) -> str:
        if not isinstance(part, Image | Attachment):
            return part
        if is_newest:
            message = f"{self._param}: this model takes no {part.kind}. Send the message as text."
            raise invalid(self._param, message, "unsupported_content")
        if isinstance(part, Image) and STORED.fullmatch(part.value):
            # The conversation keeps it, for a later turn with a model that takes it.
            with suppress(ImageError):
                self.images.read[part] = self._read(part)
        elif isinstance(part, Image):
            self.images.left_out.add(part)
        return PLACEHOLDER.format(kind=part.kind)

    def _mark(self, image: Image, role: str) -> tuple[str, bool]:
        """Return an image's mark, or the text that a tool's result has for an unusable one."""
        assert self._model.name.vision
        self._count += 1
        try:
            file = self.images.read.get(image) or self._read(image)
            self._model.name.vision.grid(file.width, file.height)
        except (ImageError, ImageShapeError) as error:
            reason = str(error).rstrip(".")
            if role == "tool":
                self.images.left_out.add(image)
                return UNUSABLE.format(reason=reason.partition(". ")[0]), True
            message = f"{self._param}, image {self._count}: {reason}."
            raise invalid(self._param, message, getattr(error, "code", "invalid_image")) from None
        self.images.read[image] = file
        return mark_of(file), False

    def _read(self, image: Image) -> ImageFile:
        reader = self._model.images
        assert reader
        if stored := STORED.fullmatch(image.value):
            file = reader.stored(self._owner, stored[1])
        elif image.source == "url":
            file = reader.fetched(self._owner, image.value)
            self._fetched += file.size
        else:
            read = reader.inline if image.source == "data" else reader.uploaded
            file = read(self._owner, image.value)
        self._bytes += file.size
        self._pixels += file.width * file.height
        self._check("bytes of images", self._bytes, limits.MAX_REQUEST_BYTES)
        self._check("bytes of images at URLs", self._fetched, limits.MAX_FETCHED_BYTES)
        self._check("pixels", self._pixels, limits.MAX_REQUEST_PIXELS)
        return file

    def _check(self, what: str, amount: int, limit: int) -> None:
        if amount > limit:
            message = f"{self._param}: the request has over {limit:,} {what}. Leave some out."
            raise invalid(self._param, message, "too_many_images")


def _unanswered(messages: list[dict[str, Any]]) -> int | None:
    """Find the user's newest message, unless the model has already called tools for it."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] in ("user", "tool"):
            return index if messages[index]["role"] == "user" else None
    return None
