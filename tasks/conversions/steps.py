"""What a conversion is made of: steps that change the store a slice at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from tokenspool.tasks.jobs.job import OPEN
from tokenspool.tasks.redis.client import Command, RedisClient, key

JOBS_PER_SLICE = 500
LARGE_JOBS_PER_READ = 25

# A slice's changes, and where its step goes on if it is interrupted after them.
Slice = tuple[list[Command], str]
Step = Callable[[RedisClient, str], Iterator[Slice]]


def job_ids(redis: RedisClient, status: str, after: str) -> Iterator[list[str]]:
    """Yield the ids of the jobs of one status, in order, a slice at a time."""
    # An open job's prompt is parsed, and a slice must end long before the lock does.
    size = min(JOBS_PER_SLICE, LARGE_JOBS_PER_READ) if status in OPEN else JOBS_PER_SLICE
    page = ("+", "LIMIT", 0, size)
    while ids := redis.call("ZRANGEBYLEX", key("index", "*", status), f"({after}", *page):
        yield ids
        after = ids[-1]


def read_hashes(redis: RedisClient, kind: str, ids: list[str], *fields: str) -> list[list[Any]]:
    return redis.call_all([("HMGET", key(kind, each), *fields) for each in ids]) if ids else []


def read_large(redis: RedisClient, ids: list[str], *fields: str) -> Iterator[tuple[str, list[Any]]]:
    """Yield jobs' ids with fields that may be megabytes each, reading a few at a time."""
    for start in range(0, len(ids), LARGE_JOBS_PER_READ):
        some = ids[start : start + LARGE_JOBS_PER_READ]
        yield from zip(some, read_hashes(redis, "job", some, *fields), strict=True)


def scores(redis: RedisClient, name: str) -> dict[str, float]:
    found = redis.call("ZRANGE", name, 0, -1, "WITHSCORES")
    return dict(zip(found[::2], map(float, found[1::2]), strict=True))
