"""The images that jobs refer to. Each is kept once for its key, under its SHA-256.

An image is a hash of its measures and its file, in pieces so that no command holds Redis for long.
It is staged under a name that expires, and submit.lua stores it with the first job that holds it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenspool.tasks.archive.store import Archive, reader_of
from tokenspool.tasks.errors import ImageGoneError
from tokenspool.tasks.redis.client import RedisClient, key

PIECE_BYTES = 2**20 - 64
# What is written ahead of its submit expires if that never comes.
STAGED_SECONDS = 600


@dataclass(frozen=True)
class ImageFile:
    digest: str
    width: int  # when it is upright
    height: int
    size: int  # in bytes
    # Gives the file, or raises ImageGoneError.
    read: Callable[[], bytes] | None = field(default=None, repr=False, compare=False)


class Images:
    def __init__(self, redis: RedisClient, archive: Archive | None = None):
        self._redis, self._archive = redis, archive

    def find(self, owner: str, digest: str) -> ImageFile | None:
        """Find an image in Redis."""
        found = self._redis.call("HMGET", key("image", owner, digest), "width", "height", "size")
        return self._image(owner, digest, found) if found[0] else None

    def find_anywhere(self, owner: str, digest: str) -> ImageFile | None:
        """Find it in the archive too. A job that holds it brings it back to Redis."""
        if (image := self.find(owner, digest)) or not (reader := reader_of(self._archive)):
            return image
        found = reader.image(f"image:{owner}:{digest}")
        return found and self._image(owner, digest, found)

    def read(self, owner: str, digest: str) -> bytes:
        """Return an image's file as it was sent."""
        if not (image := self.find_anywhere(owner, digest)):
            raise ImageGoneError
        return b"".join(self.pieces(owner, image))

    def pieces(self, owner: str, image: ImageFile) -> Iterator[bytes]:
        name = key("image", owner, image.digest)
        for number, start in enumerate(_starts(image)):
            with self._redis.commands() as client:
                piece = client.execute_command("HGET", name, start, NEVER_DECODE=True)
            if piece is None and (reader := reader_of(self._archive)):
                piece = b"".join(reader.pieces(f"image:{owner}:{image.digest}", [number]) or ())
            if not piece:
                raise ImageGoneError
            yield piece

    def _image(self, owner: str, digest: str, measures: Sequence[Any]) -> ImageFile:
        width, height, size = map(int, measures)
        return ImageFile(digest, width, height, size, partial(self.read, owner, digest))

    def stage(self, job_id: str, image: ImageFile) -> None:
        """Write an image for the submit whose first job this is."""
        if not image.read:
            raise ImageGoneError
        name, data = key("unsubmitted", job_id, image.digest), image.read()
        expire = ("EXPIRE", name, STAGED_SECONDS)
        measures = ("width", image.width, "height", image.height, "size", image.size)
        # The key has its expiry before it has any of the file.
        first = [("HSET", name, *measures, "pieces", len(_starts(image))), expire]
        for start in _starts(image):
            piece = ("HSET", name, start, data[start : start + PIECE_BYTES])
            self._redis.call_all([*first, piece, expire])
            first = []

    def unstage(self, job_id: str, digests: Iterable[str]) -> None:
        self._redis.call("UNLINK", *(key("unsubmitted", job_id, each) for each in digests))


def _starts(image: ImageFile) -> range:
    return range(0, image.size, PIECE_BYTES)
