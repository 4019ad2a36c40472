"""The index by which archived jobs are listed and searched: FTS5 in SQLite, and GIN in PostgreSQL.

A job's terms are hashes of its words, of each pair of neighbouring words, and of all that a list
filters by. A list is then the newest jobs that have all of some terms. Two things may share a
hash, so these are only candidates.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from operator import invert
from typing import Any
from zlib import crc32

from sqlalchemy import Connection, bindparam, select, text

from tokenspool.tasks.archive.tables import JOBS
from tokenspool.tasks.jobs.filters import JobFilter, as_text
from tokenspool.tasks.jobs.job import ENDED
from tokenspool.tasks.jobs.words import words_of
from tokenspool.tasks.pacing import pace

IDS_PER_PAGE = 40
TERMS_PER_PACE = 10_000
# A job's number is the microsecond of its id, and then so many bits that tell that one's apart.
SPARE_BITS = 11
LAST_MICROSECOND = 2 ** (63 - SPARE_BITS) - 1

_BEFORE = "number <= :top AND id < :before"
_NEWEST = text(f"SELECT id FROM jobs WHERE {_BEFORE} ORDER BY number DESC LIMIT {IDS_PER_PAGE}")
_BY_FTS = text(
    "SELECT id FROM job_terms CROSS JOIN jobs ON number = job_terms.rowid"
    " WHERE job_terms MATCH :terms AND job_terms.rowid <= :top AND id < :before"
    f" ORDER BY job_terms.rowid DESC LIMIT {IDS_PER_PAGE}"
)
# GIN gives its rows in no order, so it is quick only for rare terms, and PostgreSQL cannot tell
# which those are. Common ones are among the next thousand jobs.
_HAS_TERMS = "terms @> CAST(:terms AS integer[])"
_AMONG_NEXT = text(
    f"SELECT id FROM (SELECT number, id, terms FROM jobs WHERE {_BEFORE} ORDER BY number DESC"
    f" LIMIT 1000) AS next WHERE {_HAS_TERMS} ORDER BY number DESC LIMIT {IDS_PER_PAGE}"
)
_BY_GIN = text(
    f"SELECT id FROM (SELECT number, id FROM jobs WHERE {_HAS_TERMS} OFFSET 0) AS found"
    f" WHERE {_BEFORE} ORDER BY number DESC LIMIT {IDS_PER_PAGE}"
)
_OF_MICROSECOND = text(
    f"SELECT id FROM jobs WHERE number BETWEEN :top - {2**SPARE_BITS - 1} AND :top AND id < :before"
)


def terms_of(
    owner: str, status: str, model: str, priority: str, metadata: Mapping[str, Any], searched: str
) -> str:
    """Return a job's terms, as they are stored."""
    # What a job is not, so that a filter for two statuses is also one that needs all of its terms.
    others = [each for each in ENDED if each != status]
    named = {name: as_text(value) for name, value in metadata.items()}
    terms = _filter_terms(owner, others, model, priority, named)
    last: list[str] = []
    for words in words_of(searched):
        terms.update(*_word_terms(words := last + words))
        last = words[-1:]
    return f"{{{_joined(terms, ',')}}}"


def numbers_for(connection: Connection, job_ids: Sequence[str]) -> list[int]:
    """Give jobs numbers that sort as their ids do, but for those made in the same microsecond."""
    numbers = [
        _top_of(each) ^ (2**SPARE_BITS - 1 - (int(each[18:21], 16) >> 1)) for each in job_ids
    ]
    while True:
        taken = set(connection.scalars(select(JOBS.c.number).where(JOBS.c.number.in_(numbers))))
        wanted = numbers.copy()
        for place, number in enumerate(wanted):
            if number in taken:
                numbers[place] = number - number % 2**SPARE_BITS + (number + 1) % 2**SPARE_BITS
            taken.add(number)
        if numbers == wanted:
            return numbers


def add(connection: Connection, job_ids: Sequence[str]) -> None:
    """Index jobs that have been inserted."""
    _tell_fts(connection, "(rowid, terms) SELECT", job_ids)


def remove(connection: Connection, job_ids: Sequence[str]) -> None:
    """Take jobs out of the index, before they are deleted."""
    _tell_fts(connection, "(job_terms, rowid, terms) SELECT 'delete',", job_ids)


def newest(connection: Connection, wanted: JobFilter, before: str | None) -> tuple[list[str], str]:
    """Return some of the next candidates, and the id after which others follow, or ""."""
    others = [each for each in ENDED if each not in wanted.statuses]
    terms = _filter_terms(wanted.owner, others, wanted.model, wanted.priority, wanted.metadata)
    for phrase in wanted.search.phrases if wanted.search else ():
        words, pairs = _word_terms(phrase)
        terms.update(pairs or words)
    before = before or f"job_{'f' * 40}"
    given = {"top": _top_of(before), "before": before}
    may_have_more = False
    if not terms:
        found = list(connection.scalars(_NEWEST, given))
    elif connection.dialect.name == "sqlite":
        found = list(connection.scalars(_BY_FTS, given | {"terms": _joined(terms, " ")}))
    else:
        given["terms"] = f"{{{_joined(terms, ',')}}}"
        if not (may_have_more := bool(found := list(connection.scalars(_AMONG_NEXT, given)))):
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
            found = list(connection.scalars(_BY_GIN, given))
    if len(found) < IDS_PER_PAGE and not may_have_more:
        return found, ""
    found += connection.scalars(_OF_MICROSECOND, {"top": _top_of(found[-1]), "before": before})
    return found, min(found)


def _top_of(job_id: str) -> int:
    """Return the highest number of the microsecond in which a job was made."""
    return ((min(int(job_id[4:18], 16), LAST_MICROSECOND) + 1) << SPARE_BITS) - 1


def _tell_fts(connection: Connection, how: str, job_ids: Sequence[str]) -> None:
    """Use one statement, in order. With a trigger, FTS5 would write a segment for each row."""
    if connection.dialect.name == "sqlite":
        query = text(
            f"INSERT INTO job_terms {how} number, terms FROM jobs WHERE id IN :ids ORDER BY number"
        )
        connection.execute(query.bindparams(bindparam("ids", job_ids, expanding=True)))


def _filter_terms(
    owner: str | None,
    not_statuses: Iterable[str],
    model: str | None,
    priority: str | None,
    metadata: Mapping[str, str],
) -> set[int]:
    named = [("owner", owner), ("model", model), ("priority", priority)]
    named += [("not", each) for each in not_statuses]
    named += [(f"metadata.{name}", value) for name, value in metadata.items()]
    return {crc32(f"{k}={v}".encode(errors="replace")) for k, v in named if v is not None}


def _word_terms(words: list[str]) -> tuple[list[int], list[int]]:
    encoded = " ".join(words).encode(errors="replace").split(b" ")
    single = list(map(crc32, encoded))
    return single, list(map(crc32, encoded[1:], map(invert, single)))


def _joined(hashes: set[int], between: str) -> str:
    """Write 31 bits of each, which fit PostgreSQL's integer."""
    rest, pieces = iter(hashes), []
    while piece := between.join([str(each >> 1) for each in islice(rest, TERMS_PER_PACE)]):
        pieces.append(piece)
        pace()
    return between.join(pieces)
