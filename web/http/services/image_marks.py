"""Carrying images through a chat template as marks in the text, which then become their tokens.

While a chat is reshaped and rendered, its contents stay text. A mark names an image and its size,
and no client can write one.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenspool.tasks.images.store import ImageFile
from tokenspool.tasks.models.vision import Vision

Chat = list[dict[str, Any]]
Render = Callable[[Chat], str]

START = f"y{secrets.token_hex(6)}y"
MARKS = re.compile(rf"({START}[0-9a-f]{{64}}-\d+x\d+;)")
BEFORE, AFTER = "probe_before", "probe_after"


def mark_of(image: ImageFile) -> str:
    return f"{START}{image.digest}-{image.width}x{image.height};"


def images_in(text: str) -> list[tuple[str, int, int]]:
    """List the digest, width and height of each image that a text marks."""
    found = (re.split("[-x;]", mark.removeprefix(START)) for mark in MARKS.findall(text))
    return [(digest, int(width), int(height)) for digest, width, height, _ in found]


def expanded(text: str, vision: Vision) -> str:
    return MARKS.sub(lambda mark: vision.expand(*images_in(mark[0])[0][1:]), text)


class ImageTemplate:
    """How a model's template takes images, found by trying it.

    A user's images go to it as parts, which it places as the model was trained. It has no place
    for those of other roles, so there the text has what it would write.
    """

    def __init__(self, vision: Vision, render: Render):
        def shown(content: object) -> str:
            with suppress(Exception):
                return render([{"role": "user", "content": content}])
            return ""

        self._marker = marker = vision.marker
        probed = shown([_text(BEFORE), {"type": "image"}, _text(AFTER)])
        self._takes_parts = bool(marker) and probed.count(marker) == 1
        self._needs_parts = BEFORE not in shown(BEFORE) and BEFORE in shown([_text(BEFORE)])
        written = probed.partition(BEFORE)[2].partition(AFTER)[0] if self._takes_parts else ""
        before, has_marker, after = written.partition(marker or START)
        self._around = (before, after) if has_marker else ("", "")

    def render(self, render: Render, chat: Chat) -> str:
        """Render a chat to a text that has each of its marks where the image belongs."""
        as_parts: list[str] = []
        text = render([each | {"content": self._content(each, as_parts)} for each in chat])
        if as_parts:
            first, *others = text.split(self._marker)
            if len(others) != len(as_parts):
                found = f"{len(others)} of {self._marker} for {len(as_parts)} images"
                raise ValueError(f"The prompt has {found}.")
            text = first + "".join(map(str.__add__, as_parts, others))
        if text.count(START) != sum(each["content"].count(START) for each in chat):
            raise ValueError("It has no place for one of the images.")
        return text

    def _content(self, message: dict[str, Any], as_parts: list[str]) -> object:
        content: str = message["content"]
        if START in content and self._takes_parts and message["role"] == "user":
            pieces = MARKS.split(content)
            as_parts += pieces[1::2]
            return [{"type": "image"} if n % 2 else _text(p) for n, p in enumerate(pieces) if p]
        if START in content:
            content = MARKS.sub(lambda mark: mark[0].join(self._around), content)
        return [_text(content)] if self._needs_parts else content


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
