"""The archive as the stores of jobs, images and files use it, for what Redis no longer has."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tokenspool.tasks.errors import DatabaseAwayError, WrongDatabaseError
from tokenspool.tasks.redis.client import RedisClient

# SQLAlchemy is slow to import, and a process with no database does without it.
if TYPE_CHECKING:
    from tokenspool.tasks.archive.database import Database
    from tokenspool.tasks.archive.reader import Reader


class Archive:
    def __init__(self, redis: RedisClient, database: "Database | None"):
        self._redis, self._database = redis, database

    def reader(self, job_ids: Sequence[str] = ()) -> "Reader | None":
        """Return a reader for now, and for these jobs. Return None if the store has no archive."""
        used, now, buried = self._redis.run("archive/look", *job_ids)
        if used and used != (self._database and self._database.id):
            raise WrongDatabaseError(f"the store uses archive {used}, and this process does not")
        if not self._database:
            return None
        from tokenspool.tasks.archive.reader import Reader

        return Reader(self._database, now, buried)

    def erase_now(self) -> None:
        """Act on the latest deletes, so that their bytes are free. If that fails, a mover does."""
        if self._database:
            from tokenspool.tasks.archive.erasure import erase

            with suppress(DatabaseAwayError):
                erase(self._redis, self._database)


def reader_of(archive: Archive | None, *job_ids: str) -> "Reader | None":
    """A worker has no archive, since all that an open job needs is in Redis."""
    return archive.reader(job_ids) if archive else None
