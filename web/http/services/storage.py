"""Watching Redis for the log, and its disk for the room that accepted jobs need."""

import logging
import shutil

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.errors import DiskLowError, RedisAwayError
from tokenspool.tasks.monitoring.readiness import read_readiness
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.units import show_bytes

log = logging.getLogger(__name__)

LOOK_EVERY = 1.0
# The mark lapses, so that it cannot outlive the process that sees the disk.
DISK_LOW_MS = 30_000
MEMORY_CURE = (
    "Redis is above 80% of its maxmemory; delete jobs and files, lower --retention, or raise the"
    " limit (--redis-memory, for `up`)"
)


class StorageWatch:
    def __init__(self, redis: RedisClient, settings: ApiSettings):
        self._redis = redis
        self._folder, self._reserve = settings.redis_disk, settings.disk_reserve
        self._shortage: str | None = ""  # None while the disk is known to have room
        self._logged_reason = ""

    def look(self) -> None:
        """Mark a disk that is nearly full, and log each change in whether jobs are accepted."""
        try:
            if self._folder:
                self._check_disk()
            no_room = read_readiness(self._redis).no_room
        except RedisAwayError as error:
            self._note(error.reason, str(error))
            return
        if isinstance(no_room, DiskLowError):
            self._note(no_room.reason, no_room.reason + (self._shortage or ""))
        else:
            self._note(no_room.reason if no_room else "", MEMORY_CURE)

    def _check_disk(self) -> None:
        free = shutil.disk_usage(self._folder).free
        # To rewrite its AOF, Redis first writes a second copy of its data.
        needed = self._reserve and self._reserve + self._redis.info().get("used_memory", 0)
        if free < needed:
            self._redis.run("monitoring/disk_low", DISK_LOW_MS)
            self._shortage = (
                f": {self._folder} has {show_bytes(free)} free, and needs {show_bytes(needed)}"
                " (--disk-reserve, and Redis's size)"
            )
        elif self._shortage is not None:
            self._redis.run("monitoring/disk_low", 0)
            self._shortage = None

    def _note(self, reason: str, detail: str) -> None:
        if reason and reason != self._logged_reason:
            log.warning("New jobs are refused: %s", detail)
        elif self._logged_reason and not reason:
            log.info("New jobs are accepted again")
        self._logged_reason = reason
