"""An embedding job's vectors, which are stored as raw float32 in the order of its spec's inputs.

A reranking job's scores are vectors of one number.
They are not events. Such a job's log has only its end, so no reader of logs need know of them.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from redis.client import NEVER_DECODE

from tokenspool.tasks.archive.store import Archive, reader_of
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
    def __init__(self, redis: RedisClient, archive: Archive | None = None):
        self._redis, self._archive = redis, archive

    def add(self, writes: Sequence[NewVectors]) -> list[Outcome]:
        """Store vectors under their jobs' leases. A full Redis puts off a job's first ones."""
        arguments: list[str | int | bytes] = []
        for each in writes:
            arguments += (each.job_id, each.lease, each.after, len(each.vectors))
            arguments += (each.finish_reason or "", compact(each.error) if each.error else "")
            arguments += each.vectors
        return list(self._redis.run("jobs/add_vectors", *arguments))

    def count(self, job_id: str) -> int:
        name = key("job", job_id)
        stored = self._redis.call("HGET", name, "vectors")
        is_gone = not stored and self._archive and not self._redis.call("EXISTS", name)
        if is_gone and (reader := reader_of(self._archive, job_id)):
            stored = reader.records([job_id]).get(job_id, {}).get("vectors")
        return int(stored or 0)

    def read(self, job_id: str, places: Sequence[int]) -> list[bytes] | None:
        """Read the vectors at these places, from 0. Return None if the job is gone."""
        names = [f"vector:{place + 1}" for place in places]
        with self._redis.commands() as client:
            found = client.execute_command(
                "HMGET", key("job", job_id), *names, **{NEVER_DECODE: True}
            )
        if None not in found:
            return list(found)
        reader = reader_of(self._archive)
        return reader.pieces(f"vectors:{job_id}", places) if reader else None
