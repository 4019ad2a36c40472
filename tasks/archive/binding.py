"""Which database a store uses. Redis notes it, so that no process goes on with none or another."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from tokenspool.errors import StartError
from tokenspool.tasks.archive.address import NO_DATABASE, SQLITE
from tokenspool.tasks.errors import DatabaseAwayError, RedisAwayError, WrongDatabaseError
from tokenspool.tasks.redis.client import RedisClient, key

if TYPE_CHECKING:
    from tokenspool.tasks.archive.database import Database

log = logging.getLogger(__name__)


def database_of(redis: RedisClient, url: str = "") -> "Database | None":
    """Return the store's database, not yet connected, or None if it keeps everything in Redis.

    With no URL, it is the store's SQLite file, if this host has that.
    """
    archive_id, known_url = redis.call("HMGET", key("archive"), "id", "url")
    if archive_id and not url and _is_here(known_url):
        url = known_url
    if url and url != NO_DATABASE:
        # SQLAlchemy is slow to import.
        from tokenspool.tasks.archive.database import Database

        return Database(url, archive_id or "")
    if archive_id:
        raise WrongDatabaseError(
            f"this store has moved jobs to the database at {known_url}; give its --database-url,"
            f" or give it up with --forget-archive {archive_id}"
        )
    return None


def bind(redis: RedisClient, database: "Database") -> None:
    """Note that the store uses this database. Raise if it uses another."""
    database.check()
    if (used := redis.run("archive/bind", database.id, database.shown)) != database.id:
        raise WrongDatabaseError(
            f"the store now uses archive {used}, and not the one at {database.shown}; restart this"
            " process with its --database-url"
        )


def prepare_archive(redis: RedisClient, url: str, forget: str = "") -> tuple[str, str]:
    """Settle the store's database as an API starts. Return its URL and id, or two empty strings.

    One that is away is no reason not to start, unless it has never been reached.
    """
    try:
        if forget and redis.call("HGET", key("archive"), "id") == forget:
            redis.run("archive/forget")
            log.warning("Archive %s is given up, with the jobs and files that are in it", forget)
        if not (database := database_of(redis, url)):
            return "", ""
        was_bound = bool(database.id)
        try:
            bind(redis, database)
            log.info("The archive is at %s", database.shown)
            if not was_bound and database.has_jobs():
                log.warning(
                    "This Redis did not know that archive. Its jobs are served from now on."
                )
        except DatabaseAwayError as error:
            if isinstance(error, WrongDatabaseError) or not was_bound:
                raise
        finally:
            database.close()
    except RedisAwayError as error:
        raise StartError(str(error)) from error
    return url or database.shown, database.id


def _is_here(url: str) -> bool:
    return url.startswith(SQLITE) and Path(url.removeprefix(SQLITE)).exists()
