"""Why jobs cannot run: what Redis lacks, and what workers that take none say of themselves."""

import json
import os
import socket
import time
from typing import NamedTuple

from tokenspool.tasks.errors import DiskLowError, RedisFullError
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.tasks.redis.records import compact

TROUBLE_SECONDS = 30
REPEAT_EVERY = 5


class Trouble(NamedTuple):
    """Why a worker takes no jobs. Anyone may see `cause`; `detail` may quote an engine."""

    cause: str
    detail: str


class TroubledWorker(NamedTuple):
    model: str
    host: str
    pid: int
    cause: str
    detail: str


class Readiness(NamedTuple):
    no_room: RedisFullError | None
    troubled: list[TroubledWorker]


def read_readiness(redis: RedisClient) -> Readiness:
    """Raise `RedisAwayError` unless Redis takes our writes."""
    if not redis.is_joined:
        redis.check_acl()
    no_room, troubles = redis.run("monitoring/readiness")
    troubled = [TroubledWorker(*json.loads(each)) for each in troubles]
    lack = DiskLowError() if no_room == "disk_low" else RedisFullError()
    return Readiness(lack if no_room else None, troubled)


class TroubleReporter:
    """Keeps this process's trouble in Redis, for `/ready` and `tokenspool health`."""

    def __init__(self, redis: RedisClient, model: str):
        self._redis = redis
        self._who = (model, socket.gethostname(), os.getpid())
        self._said, self._repeat_at = "", 0.0

    def report(self, trouble: Trouble | None) -> None:
        """Store the trouble, or that there is none. It calls Redis only when that is due."""
        text = compact([*self._who, *trouble]) if trouble else ""
        if text != self._said or (text and time.monotonic() > self._repeat_at):
            self._redis.run("monitoring/trouble", self._said, text, TROUBLE_SECONDS * 1000)
            self._said, self._repeat_at = text, time.monotonic() + REPEAT_EVERY
