"""Putting images into a chat."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# A file's path or its bytes, a URL, or the id of an uploaded file.
ImageSource = str | bytes | os.PathLike[str]

# In base64, it then fits the server's limit for a body.
MAX_INLINE_BYTES = 23 * 2**20
URL = re.compile(r"https?://|data:|sha256:[0-9a-f]{64}$", re.IGNORECASE)
FILE_ID = re.compile(r"file-[0-9a-f]{40}")
KINDS = {b"\xff\xd8": "jpeg", b"\x89P": "png", b"RI": "webp", b"GI": "gif"}


def image_part(image: ImageSource) -> dict[str, Any]:
    """Make the part of a message's content that stands for an image. A file is sent inline."""
    if isinstance(image, str) and FILE_ID.fullmatch(image):
        return {"type": "file", "file": {"file_id": image}}
    url = image if isinstance(image, str) and URL.match(image) else data_url(read_image(image))
    return {"type": "image_url", "image_url": {"url": url}}


def is_on_server(image: str) -> bool:
    """Tell whether it is for the server to get this image, and no file of ours."""
    return bool(URL.match(image) or FILE_ID.fullmatch(image))


def read_image(image: ImageSource) -> bytes:
    """Read a file that is to go inline. Raises OSError, or ValueError if it is too large."""
    if not isinstance(image, bytes):
        with Path(image).expanduser().open("rb") as file:
            image = file.read(MAX_INLINE_BYTES + 1)
    if len(image) > MAX_INLINE_BYTES:
        raise ValueError(
            f"An inline image may have {MAX_INLINE_BYTES:,} bytes. Scale it down, or upload it to"
            " /v1/files and give its id."
        )
    return image


def data_url(data: bytes) -> str:
    return f"data:image/{KINDS.get(data[:2], 'unknown')};base64,{base64.b64encode(data).decode()}"


def with_images(
    messages: Sequence[Mapping[str, Any]], images: Sequence[ImageSource]
) -> list[Mapping[str, Any]]:
    """Put images before the text of a chat's last message, or after it if it is no user's."""
    if isinstance(images, str | bytes):
        raise TypeError("images must be a list, even of one image.")
    is_asking = messages and messages[-1].get("role") == "user"
    *earlier, last = messages if is_asking else [*messages, {"role": "user"}]
    content = last.get("content") or []
    texts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*earlier, {**last, "content": [*map(image_part, images), *texts]}]
