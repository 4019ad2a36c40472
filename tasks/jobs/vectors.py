"""An embedding job's vectors, which are stored as raw float32 in the order of its spec's inputs.

A reranking job's scores are vectors of one number.
They are not events. Such a job's log has only its end, so no reader of logs need know of them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from redis.client import NEVER_DECODE

from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import compact

BYTES_PER_NUMBER = 4

Outcome = Literal["stored", "over", "no_room"]


class NewVectors(NamedTuple):
    job_id: str
    lease: str
    after: int  # how many come before these
    vectors: Sequence[bytes]
    finish_reason: str | None = None
    error: dict[str, str] | None = None


class VectorStore:
    def __init__(self, redis: RedisClient):
        self._redis = redis

    def add(self, writes: Sequence[NewVectors]) -> list[Outcome]:
        """Store vectors under their jobs' leases. A job's first wait for room in Redis."""
        arguments: list[str | int | bytes] = []
        for each in writes:
            arguments += (each.job_id, each.lease, each.after, len(each.vectors))
            arguments += (each.finish_reason or "", compact(each.error) if each.error else "")
            arguments += each.vectors
        return list(self._redis.run("jobs/add_vectors", *arguments))

    def count(self, job_id: str) -> int:
        with self._redis.commands() as client:
            stored: Any = client.hget(key("job", job_id), "vectors")
        return int(stored or 0)

    def read(self, job_id: str, places: Sequence[int]) -> list[bytes] | None:
        """Read the vectors at these places, from 0. Return None if the job is gone."""
        names = [f"vector:{place + 1}" for place in places]
        with self._redis.commands() as client:
            found = client.execute_command(
                "HMGET", key("job", job_id), *names, **{NEVER_DECODE: True}
            )
        return None if None in found else list(found)
