"""Images for an outside engine, which makes their tokens itself from a marker and a file."""

import base64
import io
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from PIL import Image
from tokenizers import Tokenizer

from tokenspool.tasks.images.pixels import open_image, turn_of, upright_rgb
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.tasks.models.vision import Vision

# One step may encode all of a prompt's images, so it gets so many times --step-timeout.
IMAGE_PATIENCE = 5
# The sizes at which an engine is asked for an image's tokens.
SMALLEST, MIDDLE, LARGEST = (32, 32), (768, 768), ((4096, 4096), (4096, 3072))


class EngineImage(NamedTuple):
    url: str  # a data: URL, which the engine need not turn or convert
    width: int
    height: int

    @classmethod
    def of(cls, data: bytes) -> "EngineImage":
        image = open_image(data)
        kind = "JPEG" if image.format in ("JPEG", "MPO") else "PNG"
        is_plain = image.format in ("JPEG", "PNG") and image.mode == "RGB"
        if not is_plain or image.has_transparency_data or turn_of(image) is not None:
            image, file = upright_rgb(data), io.BytesIO()
            image.save(file, kind, quality=95, subsampling=0, compress_level=1)
            data = file.getvalue()
        return cls(
            f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}", *image.size
        )

    @classmethod
    def blank(cls, size: tuple[int, int]) -> "EngineImage":
        Image.new("RGB", size).save(file := io.BytesIO(), "PNG", compress_level=1)
        return cls.of(file.getvalue())


async def estimate_vision(
    model: Model, tokenizer: Tokenizer, marker: str, count: Callable[[EngineImage], Awaitable[int]]
) -> Vision | None:
    """Describe a model of any family by the tokens that its engine counts for a few sizes.

    The estimate leans to the high side, so that a job which is accepted fits its context.
    """
    if (spare := _spare_token(model, tokenizer)) is None:
        return None
    least, middle, *large = [
        await count(EngineImage.blank(s)) for s in (SMALLEST, MIDDLE, *LARGEST)
    ]
    vision, most = Vision("fixed", marker, *spare), max(least, middle, *large)
    if least == most:
        return replace(vision, tokens=most)
    edge = max(1, math.isqrt(math.prod(MIDDLE) // middle))
    # Rounding leaves each shape somewhat below the engine's own bound.
    smallest, largest = least * edge**2, most * edge**2 * 17 // 16
    return replace(vision, layout="grid", edge=edge, min_pixels=smallest, max_pixels=largest)


def _spare_token(model: Model, tokenizer: Tokenizer) -> tuple[str, int] | None:
    """Find a special token that no prompt has, to hold the place of an image's tokens."""
    used = str(model.name.chat_template) + model.name.special_tokens.get("bos_token", "")
    size, ends = model.identity.vocabulary_size, model.identity.eos_ids
    added = sorted(tokenizer.get_added_tokens_decoder().items(), reverse=True)
    spare = (
        (token.content, number)
        for number, token in added
        if token.special and number < size and number not in ends and token.content not in used
    )
    return next(spare, None)


class ImagePrompts:
    """Undoes the API's work on a prompt: each image's tokens become the template's marker again."""

    def __init__(self, vision: Vision, tokenizer: Tokenizer, token_bytes: TokenBytes):
        self._vision, self._tokenizer, self._token_bytes = vision, tokenizer, token_bytes
        # Without a marker, the engine's client finds an image by one placeholder.
        self._marker = self._encode(vision.marker) or [vision.placeholder_id]

    def prepare(
        self, spec: JobSpec, read_image: Callable[[str], bytes]
    ) -> tuple[JobSpec, list[EngineImage]]:
        images = list(map(cache(lambda digest: EngineImage.of(read_image(digest))), spec.images))
        vision, rest, prompt = self._vision, spec.prompt, []
        counts = [vision.placeholders(image.width, image.height) for image in images]
        places = [at for at, token in enumerate(rest) if token == vision.placeholder_id]
        if len(places) != sum(counts):
            raise ValueError("the engine now makes other tokens of an image. Send the job again")
        passed, done, tail = 0, 0, b""
        for image, count in zip(images, counts, strict=True):
            first, last = places[passed], places[passed + count - 1]
            lead, *_, next_tail = vision.expand(image.width, image.height).split(vision.placeholder)
            prompt += self._trimmed(rest[done:first], tail, lead.encode()) + self._marker
            passed, done, tail = passed + count, last + 1, next_tail.encode()
        return replace(spec, prompt=prompt + self._trimmed(rest[done:], tail, b"")), images

    def _trimmed(self, tokens: list[int], start: bytes, end: bytes) -> list[int]:
        """Take a text off each end. A token there may hold more than that, such as line breaks."""
        first, last, head, foot = 0, len(tokens), b"", b""
        while first < last and len(head) < len(start):
            head, first = head + self._token_bytes(tokens[first]), first + 1
        head = head.removeprefix(start)
        while first < last and len(foot) < len(end):
            foot, last = self._token_bytes(tokens[last - 1]) + foot, last - 1
        if len(foot) < len(end):  # One token covers both the start and the end.
            head, foot = b"", head + foot
        foot = foot.removesuffix(end)
        ends = [self._encode(each.decode(errors="replace")) for each in (head, foot)]
        return ends[0] + tokens[first:last] + ends[1]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
