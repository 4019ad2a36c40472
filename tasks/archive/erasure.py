"""Erasing from the database what was deleted, has expired, or is no longer needed.

A delete leaves a tombstone in Redis, which hides the job until it is erased here. A move looks
under the writers' lock whether Redis still has its jobs, so no move commits after their erasure.
"""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, Table, func, select, tuple_

from tokenspool.tasks.archive import index, storage
from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.tables import ARCHIVE, FILES, HOLDS, IMAGES, JOBS, LINKS, PIECES
from tokenspool.tasks.redis.client import RedisClient

AT_A_TIME = 200
LINKS_OF_A_CHAIN = 50
# SQLite needs as much free disk as one transaction erases.
BYTES_AT_A_TIME = 16 * 2**20
PIECES_AT_A_TIME = 5000
# What Redis still needs is looked at again after this long, in case Redis loses its data.
CHECK_AGAIN_MS = 3600_000


def erase(redis: RedisClient, database: Database) -> bool:
    """Erase some of what is due, and return whether more is."""
    now, found = redis.run("archive/tombstones", AT_A_TIME)
    buried = [each.split(" ") for each in found[::2]]
    jobs, links, files = ([i for k, i in buried if k == kind] for kind in ("job", "link", "file"))
    with database.reading() as connection:
        expired = _due(connection, JOBS.c.expires, now)
        checks = (_due(connection, each.c.check_at, now) for each in (LINKS, FILES))
        is_due, totals = bool(buried or expired) or any(checks), storage.totals(connection)
    is_behind = AT_A_TIME in (len(buried), len(expired))
    if is_due:
        with database.writing() as connection:
            eraser = Eraser(redis, database, connection)
            if eraser.erase_slice(_pieces_of(jobs + expired)):
                return True
            eraser.erase_jobs(jobs + expired)
            eraser.check_soon(LINKS, links)
            eraser.check_soon(FILES, files)
            is_behind |= eraser.check_links(now) | eraser.check_files(now)
            totals = storage.totals(connection)
    if found or totals:
        redis.run("archive/erased", len(buried), *found, *totals)
    return is_behind


class Eraser:
    """Works within one transaction."""

    def __init__(self, redis: RedisClient, database: Database, connection: Connection):
        self._redis, self._database, self._connection = redis, database, connection

    def erase_jobs(self, job_ids: Sequence[str]) -> None:
        if not (ids := self._present(JOBS.c.id, job_ids)):
            return
        index.remove(self._connection, ids)
        self._delete(JOBS, JOBS.c.id.in_(ids))
        self.erase_pieces(_pieces_of(ids))
        self.check_soon(LINKS, linked := self._present(LINKS.c.id, ids))
        self._release_images(list(set(ids) - set(linked)))

    def erase_pieces(self, names: Sequence[str]) -> None:
        self._delete(PIECES, PIECES.c.name.in_(names))

    def erase_slice(self, names: Sequence[str]) -> bool:
        """If these pieces are too much for one transaction, erase some of them and return True."""
        is_named, order = PIECES.c.name.in_(names), (PIECES.c.name, PIECES.c.number)
        sizes = select(*order, func.length(PIECES.c.data)).where(is_named).order_by(*order)
        rows, total = self._connection.execute(sizes.limit(PIECES_AT_A_TIME)).all(), 0
        for count, (name, number, size) in enumerate(rows, 1):
            if (total := total + size) >= BYTES_AT_A_TIME or count == PIECES_AT_A_TIME:
                self._delete(PIECES, is_named & (tuple_(*order) <= (name, number)))
                return True
        return False

    def check_soon(self, table: Table, ids: Sequence[str], at: int | None = 0) -> None:
        if ids:
            self._connection.execute(table.update().where(table.c.id.in_(ids)).values(check_at=at))

    def check_links(self, now: int) -> bool:
        """Erase the links that nothing needs, and then those that only they did."""
        for _ in range(LINKS_OF_A_CHAIN):
            if not (due := _due(self._connection, LINKS.c.check_at, now)):
                return False
            held = {*self._present(JOBS.c.id, due), *self._present(LINKS.c.follows, due)}
            self.check_soon(LINKS, list(held), None)
            ids = self._gone_from_redis(LINKS, "link", [i for i in due if i not in held], now)
            follows = self._connection.scalars(select(LINKS.c.follows).where(LINKS.c.id.in_(ids)))
            self.check_soon(LINKS, follows.all())
            self._delete(LINKS, LINKS.c.id.in_(ids))
            self._release_images(ids)
        return True

    def check_files(self, now: int) -> bool:
        due = _due(self._connection, FILES.c.check_at, now)
        if ids := self._gone_from_redis(FILES, "file", due, now):
            if self.erase_slice(names := [f"chunks:{each}" for each in ids]):
                return True
            self._delete(FILES, FILES.c.id.in_(ids))
            self.erase_pieces(names)
        return len(due) == AT_A_TIME

    def _gone_from_redis(self, table: Table, kind: str, ids: list[str], now: int) -> list[str]:
        kept = self._redis.run("archive/present", kind, 0, *ids) if ids else []
        self.check_soon(table, kept, now + CHECK_AGAIN_MS)
        return [each for each in ids if each not in kept]

    def _release_images(self, holders: Sequence[str]) -> None:
        is_theirs = HOLDS.c.id.in_(holders)
        if not (names := self._connection.scalars(select(HOLDS.c.image).where(is_theirs)).all()):
            return
        self._delete(HOLDS, is_theirs)
        for start in range(0, len(names), AT_A_TIME):
            some = names[start : start + AT_A_TIME]
            loose = list(set(some) - set(self._present(HOLDS.c.image, some)))
            self._delete(IMAGES, IMAGES.c.name.in_(loose))
            self.erase_pieces(loose)

    def _present(self, column: ColumnElement[str], values: Sequence[str]) -> Sequence[str]:
        query = select(column).where(column.in_(values)).distinct()
        return self._connection.scalars(query).all() if values else []

    def _delete(self, table: Table, which: ColumnElement[bool]) -> None:
        if "charged" in table.c:
            freed = select(table.c.owner, -table.c.charged).where(which, table.c.charged != 0)
            storage.charge(self._database, self._connection, self._connection.execute(freed).all())
        if self._connection.execute(table.delete().where(which)).rowcount and self._database.file:
            self._connection.execute(ARCHIVE.update().values(erasures=ARCHIVE.c.erasures + 1))


def _pieces_of(job_ids: Sequence[str]) -> list[str]:
    return [f"{kind}:{each}" for each in job_ids for kind in ("log", "scores", "vectors")]


def _due(connection: Connection, time: ColumnElement[int], now: int) -> list[str]:
    earliest = select(time.table.c.id).where(time <= now).order_by(time).limit(AT_A_TIME)
    return list(connection.scalars(earliest))
