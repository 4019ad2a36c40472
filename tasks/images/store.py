"""The images that jobs refer to. Each is kept once for its key, under its SHA-256.

An image is a hash of its measures and its file, in pieces so that no command holds Redis for long.
It is staged under a name that expires, and submit.lua stores it with the first job that holds it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenspool.tasks.errors import ImageGoneError
from tokenspool.tasks.redis.client import RedisClient, key

PIECE_BYTES = 2**20 - 64
STAGED_SECONDS = 600


@dataclass(frozen=True)
class ImageFile:
    digest: str
    width: int  # when it is upright
    height: int
    size: int  # in bytes
    # Gives the file. An image that a request names only by its digest has none.
    read: Callable[[], bytes] | None = field(default=None, repr=False, compare=False)


class Images:
    def __init__(self, redis: RedisClient):
        self._redis = redis

    def find(self, owner: str, digest: str) -> ImageFile | None:
        found = self._redis.call("HMGET", key("image", owner, digest), "width", "height", "size")
        return ImageFile(digest, int(found[0]), int(found[1]), int(found[2])) if found[0] else None

    def read(self, owner: str, digest: str) -> bytes:
        """Return an image's file as it was sent."""
        if not (image := self.find(owner, digest)):
            raise ImageGoneError
        pieces: list[Any] = []
        for start in _starts(image):
            with self._redis.commands() as client:
                name = key("image", owner, digest)
                pieces.append(client.execute_command("HGET", name, start, NEVER_DECODE=True))
        if None in pieces:
            raise ImageGoneError
        return b"".join(pieces)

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
