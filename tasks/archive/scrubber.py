"""Dropping the traces of erased rows from SQLite's files.

SQLite overwrites a deleted row at once, but its write-ahead log has the old pages until that is
truncated, and FTS5 has the row's terms until all of the index is merged anew.
"""

import sqlite3
import time

from sqlalchemy import Connection, select, text

from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.tables import ARCHIVE

MERGE_EVERY = 300.0
# A large index is merged less often, so that merging takes at most this share of the time.
MERGING_SHARE = 0.01
PAGES_PER_STEP = 500
# Before 3.42, each full merge adds two levels to the index, which is unreadable at 2,000.
LEVELS_PILE_UP = sqlite3.sqlite_version_info < (3, 42)
KEPT_LEVELS = 16


class Scrubber:
    def __init__(self, database: Database):
        self._database = database
        self._truncated: object = None  # the counts as they were when the log was last truncated
        self._covered, self._spent = 0, 0.0  # the erasures, and the seconds, of a merge under way

    def look(self, at_once: bool = False) -> bool:
        """Do what is due, a step at a time. Return whether there may be more."""
        if not self._database.file:
            return False
        with self._database.reading() as connection:
            state = connection.execute(select(ARCHIVE)).one()
            if state != self._truncated:
                is_busy = connection.scalar(text("PRAGMA wal_checkpoint(TRUNCATE)"))
                self._truncated = None if is_busy else state
        is_due = state.erasures > state.merged and (at_once or _in(0) >= state.merge_at)
        if not (is_due or self._covered):
            return False
        covered = self._covered or state.erasures
        with self._database.writing() as connection:
            began = time.monotonic()
            has_more = _merge(connection, is_first=not self._covered)
            spent = self._spent + time.monotonic() - began
            # Other processes see this too, and so begin no merge of their own.
            changes = {"merge_at": _in(max(MERGE_EVERY, spent / MERGING_SHARE))}
            if not has_more:
                changes["merged"] = max(covered, state.merged)
            connection.execute(ARCHIVE.update().values(changes))
        self._covered, self._spent = (covered, spent) if has_more else (0, 0.0)
        return True


def _in(seconds: float) -> int:
    return int(1000 * (time.time() + seconds))


def _merge(connection: Connection, is_first: bool) -> bool:
    """Merge some pages, and return whether there was any. A negative number begins a full merge."""
    changes = text("SELECT total_changes()")
    before: int = connection.execute(changes).scalar_one()
    pages = -PAGES_PER_STEP if is_first else PAGES_PER_STEP
    connection.execute(text(f"INSERT INTO job_terms (job_terms, rank) VALUES ('merge', {pages})"))
    has_merged: bool = connection.execute(changes).scalar_one() - before > 1
    if is_first and LEVELS_PILE_UP:
        structure = connection.scalar(text("SELECT block FROM job_terms_data WHERE id = 10"))
        update = text("UPDATE job_terms_data SET block = :block WHERE id = 10")
        connection.execute(update, {"block": _without_empty_levels(structure)})
    return has_merged


def _without_empty_levels(structure: bytes) -> bytes:
    """Shorten FTS5's structure record, whose form its documentation gives.

    It is a cookie of four bytes and then varints: the levels, the segments and a counter; and for
    each level, how many segments it is merging, how many it has, and three numbers for each.
    """
    at = 4

    def varint() -> int:
        nonlocal at
        value, at = structure[at] & 127, at + 1
        while structure[at - 1] & 128:
            value, at = value << 7 | structure[at] & 127, at + 1
        return value

    count, start = varint(), at
    varint(), varint()
    head, levels = structure[start:at], []
    for place in range(count):
        start, _, segments = at, varint(), varint()
        for _ in range(3 * segments):
            varint()
        if segments or place < KEPT_LEVELS:
            levels.append(structure[start:at])
    if len(levels) > 127:  # Its count would not fit one byte.
        return structure
    return b"".join([structure[:4], bytes([len(levels)]), head, *levels, structure[at:]])
