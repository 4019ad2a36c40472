"""Dropping erased text from Redis's append-only file, which holds it until it is rewritten."""

import contextlib
import logging
import time
from pathlib import Path

from redis import ResponseError

from tokenspool.commands.server.up.aof import snapshot_name
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.redis.client import RedisClient, key

log = logging.getLogger(__name__)

# With a minute for a job that is not stored, and some for the rewrite, text is gone within ten.
REWRITE_EVERY = 300.0
LOOK_EVERY = 1.0


class Eraser:
    """Has the file rewritten when the store has counted erasures, and then takes those off."""

    def __init__(self, redis: RedisClient, folder: Path):
        self._redis, self._folder = redis, folder
        self._look_at = self._rewrite_at = 0.0
        # The erasures that a rewrite under way covers, and the snapshot that it will replace.
        self._covered, self._snapshot = 0, ""

    def look(self) -> None:
        """Begin a rewrite if one is due, without waiting."""
        if (now := time.monotonic()) < self._look_at:
            return
        self._look_at = now + LOOK_EVERY
        with contextlib.suppress(RedisAwayError, ResponseError):
            self._note_end()
            if now >= self._rewrite_at and self._begin():
                self._rewrite_at = now + REWRITE_EVERY

    def finish(self) -> None:
        """Leave no erased text behind, before Redis stops."""
        try:
            Store(self._redis).erase_unstored()
            self._wait()
            if self._begin():
                self._wait()
            if not self._erasures():
                return
        except (RedisAwayError, ResponseError):
            pass
        log.warning("Erased text may stay in %s until Redis next runs", self._folder)

    def _erasures(self) -> int:
        return int(self._redis.call("HGET", key("store"), "erasures") or 0)

    def _begin(self) -> bool:
        if erasures := self._erasures():
            snapshot = snapshot_name(self._folder)
            self._redis.call("BGREWRITEAOF")  # It is refused while another is under way.
            self._covered, self._snapshot = erasures, snapshot
        return bool(erasures)

    def _note_end(self) -> None:
        if self._covered and snapshot_name(self._folder) != self._snapshot:
            covered, self._covered = self._covered, 0
            self._redis.run("redis/rewritten", covered)

    def _wait(self) -> None:
        while (info := self._redis.info()).get("aof_rewrite_in_progress") or info.get(
            "aof_rewrite_scheduled"
        ):
            time.sleep(0.02)
        self._note_end()
