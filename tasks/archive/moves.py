"""The moves of jobs and of files: copy from Redis, commit, and then drop in Redis.

Neither changes once it is complete. So if Redis still has a thing after it was read, its copy is
whole. A kill before the drop leaves it in both places, and the next move replaces the copy.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from tokenspool.tasks.archive import index, storage
from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.erasure import CHECK_AGAIN_MS, Eraser
from tokenspool.tasks.archive.tables import FILES, HOLDS, IMAGES, JOBS, LINKS, PIECES
from tokenspool.tasks.batches.files import Files
from tokenspool.tasks.errors import FileGoneError, ImageGoneError
from tokenspool.tasks.images.store import Images
from tokenspool.tasks.jobs.job import STORED_FIELDS, UNSTORED_SECONDS
from tokenspool.tasks.jobs.spec import PRIORITIES
from tokenspool.tasks.jobs.vectors import VectorStore
from tokenspool.tasks.jobs.words import searched_text
from tokenspool.tasks.pacing import paced
from tokenspool.tasks.redis.client import Command, RedisClient, key
from tokenspool.tasks.redis.records import dump_large

ENTRIES_PER_PIECE = 128
VECTORS_PER_READ = 64
BYTES_PER_INSERT = 2**20
PIECES_PER_INSERT = 200
IMAGE_RECORD_BYTES = 1024  # as in Redis's account
FIELDS = ("status", *STORED_FIELDS, "vectors", "follows", "idempotency", "request", "view")

Piece = tuple[str, int, bytes]


class GoneError(Exception):
    """Something was deleted, or was moved by another process, while it was being copied."""


class Copy(NamedTuple):
    """What was read of a job before the writers' lock was taken."""

    row: dict[str, Any]
    log: list[Any]  # its first entries
    scores: str | None
    vectors: int
    has_link: bool
    holds: str | None


def move_jobs(redis: RedisClient, database: Database, after: float) -> bool:
    has_more, ids = _due(redis, database, "job", after)
    if not ids:
        return has_more
    copies = _read_jobs(redis, ids)
    try:
        with database.writing() as connection:
            writer = Writer(redis, database, connection)
            if ids := writer.present("job", list(copies)):
                writer.add_jobs([copies[each] for each in ids])
                writer.check_whole("job", ids)
            totals = storage.totals(connection)
    except (GoneError, ImageGoneError):
        return has_more
    redis.run("archive/moved_jobs", " ".join(ids), *totals)
    return has_more


def move_files(redis: RedisClient, database: Database, after: float) -> bool:
    has_more, ids = _due(redis, database, "file", after)
    if not ids:
        return has_more
    try:
        with database.writing() as connection:
            writer = Writer(redis, database, connection)
            for each in (ids := writer.present("file", ids)):
                writer.add_file(each)
            writer.check_whole("file", ids)
    except (GoneError, FileGoneError):
        return has_more
    redis.run("archive/moved_files", *ids)
    return has_more


def _job_row(job_id: str, stored: dict[str, str], text: str, charged: int) -> dict[str, Any]:
    """Make a job's row, all but its number, from the fields that it has in Redis."""
    record = {name: value for name, value in stored.items() if name not in ("request", "view")}
    content = {"request": stored["request"], "view": stored["view"], "text": text}
    encoded = {name: value.encode() for name, value in content.items()}
    terms = index.terms_of(
        stored["owner"],
        stored["status"],
        stored["model"],
        PRIORITIES[int(stored["priority"])],
        json.loads(stored["metadata"]),
        searched_text(stored["request"], stored["metadata"], text + json.loads(stored["held"])),
    )
    return {
        "id": job_id,
        "owner": stored["owner"],
        "expires": int(stored["expires"]),
        "idempotency": stored.get("idempotency"),
        "charged": charged,
        "size": sum(map(len, encoded.values())),
        "record": dump_large(record),
        "terms": terms,
        **encoded,
    }


class Writer:
    """Works within one transaction."""

    def __init__(self, redis: RedisClient, database: Database, connection: Connection):
        self._redis, self._database, self._connection = redis, database, connection
        self._eraser = Eraser(redis, database, connection)

    def present(self, kind: str, ids: Sequence[str]) -> list[str]:
        return list(self._redis.run("archive/present", kind, 1, *ids))

    def check_whole(self, kind: str, ids: list[str]) -> None:
        if self.present(kind, ids) != ids:
            raise GoneError

    def add_jobs(self, copies: Sequence[Copy]) -> None:
        ids = [each.row["id"] for each in copies]
        self._eraser.erase_jobs(ids)
        numbers = index.numbers_for(self._connection, ids)
        rows = [each.row | {"number": n} for each, n in zip(copies, numbers, strict=True)]
        self._connection.execute(JOBS.insert(), rows)
        index.add(self._connection, ids)
        self._charge((each.row["owner"], each.row["charged"]) for each in copies)
        self._add_pieces(chain.from_iterable(map(self._pieces_of, copies)))
        for each in paced(copies):
            has_quota = each.row["charged"] > 0
            if each.holds:
                self._add_holds(each.row["id"], each.holds, has_quota)
            if each.has_link:
                self._add_links(each.row["id"], has_quota)

    def add_file(self, file_id: str) -> None:
        files, name = Files(self._redis), f"chunks:{file_id}"
        if not (file := files.get(file_id)):
            raise GoneError
        self._eraser.erase_pieces([name])
        chunks = chain.from_iterable(files.chunks(file))
        self._add_pieces((name, number, data) for number, data in enumerate(chunks))
        row = {"id": file_id, "check_at": file.created_at * 1000 + CHECK_AGAIN_MS}
        self._connection.execute(self._database.insert(FILES).on_conflict_do_nothing(), row)

    def _pieces_of(self, copy: Copy) -> Iterator[Piece]:
        job_id, page = copy.row["id"], copy.log
        while page:
            joined = ",".join(f"[{entry_id[2:]},{fields[1]}]" for entry_id, fields in page)
            yield f"log:{job_id}", int(page[-1][0][2:]), f"[{joined}]".encode()
            is_full = len(page) == ENTRIES_PER_PIECE
            page = self._redis.call(*_entries(job_id, f"({page[-1][0]}")) if is_full else []
        if copy.scores:
            yield f"scores:{job_id}", 0, copy.scores.encode()
        for start in range(0, copy.vectors, VECTORS_PER_READ):
            places = range(start, min(start + VECTORS_PER_READ, copy.vectors))
            vectors = VectorStore(self._redis).read(job_id, places) or ()
            yield from ((f"vectors:{job_id}", *each) for each in zip(places, vectors, strict=False))

    def _add_links(self, link_id: str, has_quota: bool) -> None:
        """Copy a link and those before it, so that a chain never leads from here back to Redis."""
        while link_id and not self._has(LINKS.c.id, link_id):
            asked = ("HMGET", key("link", link_id), "follows", "items", "owner")
            (follows, items, owner), holds = self._redis.call_all(
                [asked, ("GET", key("holds", link_id))]
            )
            if items is None:
                return  # The chain was broken already.
            data, owner = items.encode(), owner or ""
            charged = len(data) if has_quota else 0
            row = {"id": link_id, "follows": follows, "owner": owner, "charged": charged}
            self._connection.execute(LINKS.insert(), row | {"items": data})
            self._charge([(owner, charged)])
            if holds:
                self._add_holds(link_id, holds, has_quota)
            link_id = follows

    def _add_holds(self, holder: str, holds: str, has_quota: bool) -> None:
        owner, images = holds.rpartition(" ")[0], Images(self._redis)
        for digest in re.findall(r"(\w+):\d+", holds):
            name = f"image:{owner}:{digest}"
            held = self._database.insert(HOLDS).on_conflict_do_nothing()
            self._connection.execute(held, {"id": holder, "image": name})
            if self._has(IMAGES.c.name, name) or not (image := images.find(owner, digest)):
                continue
            charged = image.size + IMAGE_RECORD_BYTES if has_quota else 0
            measures = {"width": image.width, "height": image.height, "size": image.size}
            row = {"name": name, "owner": owner, "charged": charged, **measures}
            self._connection.execute(IMAGES.insert(), row)
            self._charge([(owner, charged)])
            self._add_pieces((name, *each) for each in enumerate(images.pieces(owner, image)))

    def _add_pieces(self, pieces: Iterable[Piece]) -> None:
        rows, size = [], 0
        for name, number, data in paced(pieces):
            rows.append({"name": name, "number": number, "data": data})
            if (size := size + len(data)) >= BYTES_PER_INSERT or len(rows) == PIECES_PER_INSERT:
                self._connection.execute(PIECES.insert(), rows)
                rows, size = [], 0
        if rows:
            self._connection.execute(PIECES.insert(), rows)

    def _has(self, column: Any, value: str) -> bool:
        return self._connection.scalar(select(column).where(column == value)) is not None

    def _charge(self, amounts: Iterable[tuple[str, int]]) -> None:
        storage.charge(self._database, self._connection, amounts)


def _due(redis: RedisClient, database: Database, kind: str, after: float) -> tuple[bool, list[str]]:
    times = (round(after * 1000), UNSTORED_SECONDS * 1000)
    has_more, ids = redis.run("archive/due", kind, *times, database.room())
    return bool(has_more), ids


def _entries(job_id: str, start: str = "-") -> Command:
    return "XRANGE", key("log", job_id), start, "+", "COUNT", ENTRIES_PER_PIECE


def _read_jobs(redis: RedisClient, job_ids: Sequence[str]) -> dict[str, Copy]:
    hashes = redis.call_all([("HMGET", key("job", each), *FIELDS) for each in job_ids])
    jobs = {
        job_id: {
            name: value for name, value in zip(FIELDS, values, strict=True) if value is not None
        }
        for job_id, values in zip(job_ids, hashes, strict=True)
        if values[0]
    }
    commands: list[Command] = []
    for job_id, stored in jobs.items():
        commands += [
            ("MGET", key("text", job_id), key("scores", job_id), key("holds", job_id)),
            ("HGET", key("sizes", stored["owner"]), key("job", job_id)),
            ("HMGET", key("idempotency", stored.get("idempotency", "")), "fingerprint", "ids"),
            _entries(job_id),
        ]
    answers, copies = iter(redis.call_all(commands) if commands else ()), {}
    for job_id, stored in jobs.items():
        (text, scores, holds), charged, (fingerprint, ids), log = (next(answers) for _ in range(4))
        if ids:
            stored |= {"fingerprint": fingerprint, "ids": ids}
        row = _job_row(job_id, stored, text or "", int(charged or 0))
        vectors = int(stored.get("vectors", 0))
        copies[job_id] = Copy(row, log, scores, vectors, "follows" in stored, holds)
    return copies
