"""Files, kept in Redis as lists of chunks so that any API process can serve any of them.

The chunks of a complete file move to the archive. Its record stays here.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenspool.tasks.archive.store import Archive, reader_of
from tokenspool.tasks.errors import FileGoneError, StorageFullError, raise_refusal
from tokenspool.tasks.jobs.job import new_id
from tokenspool.tasks.redis.client import RedisClient, key

# An upload's chunks have this size, which with Redis's header just fits a class of its allocator.
# A chunk of a batch's results is one line, or a piece of a long one.
CHUNK_BYTES = 2**18 - 64
RESULTS_PER_READ = 32


class File(NamedTuple):
    id: str
    owner: str
    name: str
    purpose: str
    size: int
    chunks: int
    created_at: int
    expires_at: int | None  # None while a batch writes it


class Upload:
    """A file being written, a chunk at a time. Nobody sees it before `finish`."""

    def __init__(self, redis: RedisClient, owner: str):
        self._redis, self._owner = redis, owner
        self._buffer = bytearray()
        self._chunks = 0
        self.id = new_id("file-")
        self.size = 0

    def write(self, data: bytes) -> None:
        self._buffer += data
        self.size += len(data)
        while len(self._buffer) >= CHUNK_BYTES:
            self._store_chunk()

    def finish(self, name: str, purpose: str, seconds: float) -> None:
        if self._buffer:
            self._store_chunk()
        facts = (self._owner, name, purpose, self.size, self._chunks, math.ceil(seconds * 1000))
        raise_refusal(self._redis.run_durably("batches/add_file", self.id, *facts))

    def _store_chunk(self) -> None:
        chunk = bytes(self._buffer[:CHUNK_BYTES])
        answer = self._redis.run("batches/add_chunk", self.id, self._chunks, chunk, self._owner)
        if answer[0] == "storage_full":
            # Its chunks so far are part of what it needs, not of what the key has.
            so_far = self._chunks * CHUNK_BYTES
            raise StorageFullError(answer[1] - so_far, answer[2] + so_far, answer[3])
        raise_refusal(answer)
        del self._buffer[:CHUNK_BYTES]
        self._chunks += 1


class Files:
    def __init__(self, redis: RedisClient, archive: Archive | None = None):
        self._redis, self._archive = redis, archive

    def get(self, file_id: str) -> File | None:
        with self._redis.commands() as client:
            stored: Any = client.hgetall(key("file", file_id))
        if not stored:
            return None
        sizes = (int(stored["bytes"]), int(stored["chunks"]))
        created, expires = (int(stored.get(name, 0)) // 1000 for name in ("created", "expires"))
        names = (stored["owner"], stored["name"], stored["purpose"])
        return File(file_id, *names, *sizes, created, expires or None)

    def read(self, file: File, offset: int = 0) -> Iterator[bytes]:
        """Yield the content that the file had when looked up. Only an upload takes an offset."""
        first, skipped = divmod(offset, CHUNK_BYTES)
        for chunks in self.chunks(file, first):
            yield b"".join(chunks)[skipped:]
            skipped = 0

    def chunks(self, file: File, first: int = 0) -> Iterator[list[bytes]]:
        """Yield a few at a time. The file may move to the archive meanwhile."""
        usual = 4 * CHUNK_BYTES * file.chunks // max(1, file.size)
        step = max(1, min(usual, RESULTS_PER_READ)) if file.purpose == "batch_output" else 1
        for index in range(first, file.chunks, step):
            places = range(index, min(index + step, file.chunks))
            with self._redis.commands() as client:
                command = ("LRANGE", key("chunks", file.id), index, places[-1])
                chunks = client.execute_command(*command, NEVER_DECODE=True)
            if not any(chunks) and (reader := reader_of(self._archive)):
                chunks = reader.pieces(f"chunks:{file.id}", places)
            if not chunks or not any(chunks):
                raise FileGoneError
            yield chunks

    def delete(self, file_id: str, uploader: str = "") -> str | None:
        """Delete a file. If a batch is using it, keep it and return the batch's id.

        An unfinished upload has no owner yet, so its `uploader` must be named.
        """
        user: str | None = self._redis.run("batches/delete_file", file_id, uploader)
        return user
