"""The images that jobs refer to. Each is kept once for its key, under its SHA-256."""

from tokenspool.tasks.errors import ImageGoneError
from tokenspool.tasks.redis.client import RedisClient, key


class Images:
    def __init__(self, redis: RedisClient):
        self._redis = redis

    def read(self, owner: str, digest: str) -> bytes:
        """Return an image's file as it was sent."""
        with self._redis.commands() as client:
            name = key("image", owner, digest)
            data: bytes | None = client.execute_command("HGET", name, "data", NEVER_DECODE=True)
        if data is None:
            raise ImageGoneError
        return data
