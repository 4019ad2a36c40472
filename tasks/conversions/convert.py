"""Bringing a store up to this release's format: once, under a lock, and resumably."""

import logging
import secrets
import time

from tokenspool.errors import StartError
from tokenspool.tasks.conversions import format1, format2
from tokenspool.tasks.redis.client import Command, RedisClient, key
from tokenspool.tasks.redis.library import FORMAT

log = logging.getLogger(__name__)

CONVERSIONS = (format1, format2)
STEPS = [step for conversion in CONVERSIONS for step in conversion.STEPS]
# A process that has been silent for longer is gone, and one that lives speaks within the watch.
SILENT_SECONDS, WATCH_SECONDS = 15, 2.5
RETRY_EVERY = 0.2
STORE = key("store")


def convert_store(redis: RedisClient) -> None:
    """Return once the store has this release's format, whichever process has converted it."""
    stored, progress = _read_state(redis)
    if stored > FORMAT:
        raise StartError(
            f"Redis at {redis.shown} holds store format {stored}, and this release reads {FORMAT};"
            " upgrade tokenspool"
        )
    if stored < FORMAT:
        _refuse_older_processes(redis)
    elif not progress:
        return
    log.info("Converting the store to format %d, which earlier releases cannot open", FORMAT)
    began, holder = time.monotonic(), secrets.token_hex(8)
    while not _go_on(redis, holder):
        time.sleep(RETRY_EVERY)
    log.info("The store is converted, after %.1f s", time.monotonic() - began)


def _read_state(redis: RedisClient) -> tuple[int, str | None]:
    """Return the store's format, and while it is converted the step and the place in that."""
    stored, progress = redis.call("HMGET", STORE, "format", "conversion")
    return int(stored or FORMAT), progress


def _refuse_older_processes(redis: RedisClient) -> None:
    def read() -> dict[str, float]:
        if _read_state(redis)[0] == FORMAT:
            return {}  # Another process has begun.
        return {name: at for each in CONVERSIONS for name, at in each.heartbeats(redis).items()}

    before, now = read(), int(redis.call("TIME")[0])
    if max(before.values(), default=0) / 1000 > now - SILENT_SECONDS:
        time.sleep(WATCH_SECONDS)
    if alive := sorted(name for name, at in read().items() if at > before.get(name, 0)):
        raise StartError(
            f"an earlier release still uses Redis at {redis.shown}; stop {', '.join(alive)}, and"
            " start this again. It then converts the store, with all its jobs."
        )


def _go_on(redis: RedisClient, holder: str) -> bool:
    """Do the steps that are left. Return False if another process has the lock."""

    def apply(*changes: Command) -> bool:
        words = (word for change in changes for word in (len(change), *change))
        return bool(redis.run("conversions/apply", holder, *words))

    if not apply():
        return _read_state(redis) == (FORMAT, None)
    stored, progress = _read_state(redis)
    # From here on, an earlier release refuses to start.
    if stored < FORMAT and not apply(
        ("HSET", STORE, "format", FORMAT, "conversion", progress := "0")
    ):
        return False
    first, _, after = (progress or str(len(STEPS))).partition(" ")
    for number in range(int(first), len(STEPS)):
        for changes, reached in STEPS[number](redis, after):
            if not apply(*changes, ("HSET", STORE, "conversion", f"{number} {reached}")):
                return False
        if not apply(("HSET", STORE, "conversion", number + 1)):
            return False
        after = ""
    return apply(("HDEL", STORE, "conversion"), ("DEL", key("conversion_lock")))
