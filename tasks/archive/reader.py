"""Reading what has moved to the database."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json
from sqlalchemy import Executable, bindparam, case, select

from tokenspool.tasks.archive import index
from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.tables import IMAGES, JOBS, LINKS, PIECES
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.job import Job
from tokenspool.tasks.redis.records import load_large

# A larger job is read by itself, when its turn comes.
MAX_SHARED_BYTES = 2**16
LINKS_PER_READ = 16

_CONTENT = (JOBS.c.request, JOBS.c.view, JOBS.c.text)
_IS_WANTED = JOBS.c.id.in_(bindparam("ids")) & (JOBS.c.expires > bindparam("now"))
_RECORDS = select(JOBS.c.id, JOBS.c.record).where(_IS_WANTED)
_WHOLE = _RECORDS.add_columns(*_CONTENT)
_SMALL = _RECORDS.add_columns(*(case((JOBS.c.size <= MAX_SHARED_BYTES, each)) for each in _CONTENT))
_OF_NAME = select(PIECES.c.number, PIECES.c.data).where(PIECES.c.name == bindparam("name"))
_AT = _OF_NAME.where(PIECES.c.number.in_(bindparam("numbers")))
_LOG_FROM = _OF_NAME.where(PIECES.c.number >= bindparam("first")).order_by(PIECES.c.number).limit(2)


class Reader:
    def __init__(self, database: Database, now: int, deleted: Collection[str]):
        """Jobs that are `deleted`, or have expired by `now`, are passed over."""
        self._database, self._now, self._deleted = database, now, deleted

    def jobs(self, job_ids: Sequence[str]) -> Iterator[Job | None]:
        rows = self._jobs(_SMALL if len(job_ids) > 1 else _WHOLE, job_ids)
        for job_id in job_ids:
            if (row := rows.get(job_id)) and row[2] is None:
                row = self._jobs(_WHOLE, [job_id]).get(job_id)
            if not row:
                yield None
                continue
            _, record, request, view, text = row
            stored = _fields(record) | {"request": request, "view": view}
            yield Job.from_stored(job_id, 0, text.decode(), stored)

    def records(self, job_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Read the small fields of those jobs that are there."""
        return {each: _fields(row[1]) for each, row in self._jobs(_RECORDS, job_ids).items()}

    def entries(self, job_id: str, first: int, last: int) -> list[tuple[int, Any]]:
        """Read a log's entries that hold events from `first` on: at least two, and up to `last`."""
        entries: list[tuple[int, Any]] = []
        for _, page in self._all(_LOG_FROM, name=f"log:{job_id}", first=first):
            for number, stored in load_large(page):
                if number >= first:
                    entries.append((number, stored))
                if number >= last:
                    return entries
        return entries

    def pieces(self, name: str, numbers: Sequence[int]) -> list[bytes] | None:
        """Read these pieces, or return None if they are gone."""
        found = dict(self._all(_AT, name=name, numbers=list(numbers)))
        return [found[each] for each in numbers] if found.keys() >= set(numbers) else None

    def links(self, job_id: str) -> Iterator[tuple[str, str]]:
        """Yield a conversation's links from this one back, as what each follows and its JSON."""
        start = select(LINKS.c.id, LINKS.c.follows).where(LINKS.c.id == job_id).cte(recursive=True)
        earlier = select(LINKS.c.id, LINKS.c.follows).join(start, LINKS.c.id == start.c.follows)
        follows = dict(self._all(select(start.union(earlier))))
        while job_id in follows:
            some: list[str] = []
            while job_id in follows and len(some) < LINKS_PER_READ:
                some.append(job_id)
                job_id = follows[job_id]
            rows = self._all(select(LINKS.c.id, LINKS.c["items"]).where(LINKS.c.id.in_(some)))
            items = dict(rows)
            if len(items) < len(some):
                return
            yield from ((follows[each], items[each].decode()) for each in some)

    def image(self, name: str) -> tuple[int, int, int] | None:
        """Read an image's width, height and size."""
        measures = select(IMAGES.c.width, IMAGES.c.height, IMAGES.c.size)
        found = self._all(measures.where(IMAGES.c.name == name))
        return (found[0].width, found[0].height, found[0].size) if found else None

    def first_job_under(self, idempotency: str) -> str | None:
        latest = select(JOBS.c.id).where(JOBS.c.idempotency == idempotency)
        return max((row.id for row in self._all(latest)), default=None)

    def newest(self, wanted: JobFilter, before: str | None) -> tuple[list[str], str]:
        """Return the next jobs that may pass a filter, and the id after which others follow."""
        with self._database.reading() as connection:
            return index.newest(connection, wanted, before)

    def _jobs(self, query: Executable, job_ids: Sequence[str]) -> Mapping[str, Any]:
        wanted = [each for each in job_ids if each not in self._deleted]
        return (
            {row[0]: row for row in self._all(query, ids=wanted, now=self._now)} if wanted else {}
        )

    def _all(self, query: Executable, **given: Any) -> Sequence[Any]:
        with self._database.reading() as connection:
            return connection.execute(query, given).all()


def _fields(record: bytes) -> defaultdict[str, Any]:
    """Read them as HMGET would: one that is not there is None."""
    return defaultdict(lambda: None, from_json(record))
