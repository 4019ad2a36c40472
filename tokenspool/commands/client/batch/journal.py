"""What has been done so far, kept beside the results, so that a run may stop at any instant."""

import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tokenspool.errors import StartError
from tokenspool.tables.batch.answers import EXTRAS, answer_of

FORMAT = 3
TABLES = (
    # `ending` is a finish reason, or "failed".
    """CREATE TABLE answers (
        key TEXT, token_limit INTEGER, ending TEXT, tokens INTEGER, extras TEXT, answer TEXT,
        PRIMARY KEY (key, token_limit))""",
    "CREATE TABLE batches (token TEXT PRIMARY KEY, body TEXT)",
    """CREATE TABLE sent (
        batch TEXT, line INTEGER, key TEXT, token_limit INTEGER,
        PRIMARY KEY (batch, line)) WITHOUT ROWID""",
    "CREATE TABLE written (digest TEXT)",
)
# A line with one of these errors was never tried, so it is still to do.
NOT_RUN = ("batch_cancelled", "batch_expired")
CACHE_KIB = 32 * 1024

# What a result is kept under: a request's digest, numbered among equal ones, and its token limit.
Key = tuple[str, int]


class BatchRecord(NamedTuple):
    """A batch, noted before it is created. Creating it again under its token gives the same one."""

    token: str
    body: dict[str, Any]
    size: int


class Journal:
    def __init__(self, results: Path):
        self.path = results.with_name(f"{results.name}.progress")
        try:
            self.db = sqlite3.connect(self.path, timeout=0)
            # The lock is held until the process ends, so two runs cannot send the same rows.
            self.db.executescript(
                f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = -{CACHE_KIB};"
                " PRAGMA temp_store = FILE"
            )
            with self.db:
                self.db.execute("BEGIN EXCLUSIVE")
                if self.format > FORMAT:
                    raise StartError(f"{self.path} is from a later release; upgrade tokenspool")
                if not self.db.execute("SELECT 1 FROM sqlite_master").fetchall():
                    self.create_tables()
                    self.db.execute(f"PRAGMA user_version = {FORMAT}")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise StartError(f"another `tokenspool batch` is writing {results}") from error
            raise StartError(f"cannot keep the progress in {self.path}: {error}") from error

    @property
    def format(self) -> int:
        return int(self.db.execute("PRAGMA user_version").fetchall()[0][0])

    def add_results(self, record: BatchRecord, lines: Iterable[bytes]) -> None:
        query = "SELECT key, token_limit FROM sent WHERE batch = ? ORDER BY line"
        keys = self.db.execute(query, [record.token]).fetchall()
        with self.db:
            self.insert_results((keys[each["line"] - 1], each) for each in map(json.loads, lines))

    def batches(self) -> list[BatchRecord]:
        query = """SELECT token, body, (SELECT count(*) FROM sent WHERE batch = token)
            FROM batches ORDER BY rowid"""
        return [BatchRecord(t, json.loads(body), n) for t, body, n in self.db.execute(query)]

    def add_batch(self, token: str, body: dict[str, Any], keys: list[Key]) -> BatchRecord:
        with self.db:
            self.insert_batch(token, body, keys)
        return BatchRecord(token, body, len(keys))

    def forget_batch(self, record: BatchRecord) -> None:
        with self.db:
            self.db.execute("DELETE FROM batches WHERE token = ?", [record.token])
            self.db.execute("DELETE FROM sent WHERE batch = ?", [record.token])

    def last_written(self) -> str | None:
        """Return the digest of the results file, as it was when it was last written."""
        return next((digest for (digest,) in self.db.execute("SELECT digest FROM written")), None)

    def note_written(self, digest: str) -> None:
        with self.db:
            self.db.execute("DELETE FROM written")
            self.db.execute("INSERT INTO written VALUES (?)", [digest])

    def close(self) -> None:
        self.db.close()

    # These three are for use within a caller's transaction.

    def create_tables(self) -> None:
        for statement in TABLES:
            self.db.execute(statement)

    def insert_results(self, results: Iterable[tuple[Key, dict[str, Any]]]) -> None:
        rows = (
            (*key, *_columns(answer_of(result)))
            for key, result in results
            if not result["error"] or result["error"]["code"] not in NOT_RUN
        )
        self.db.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?)", rows)

    def insert_batch(self, token: str, body: dict[str, Any], keys: list[Key]) -> None:
        self.db.execute("INSERT INTO batches VALUES (?, ?)", [token, json.dumps(body)])
        rows = ((token, line, *key) for line, key in enumerate(keys, 1))
        self.db.executemany("INSERT INTO sent VALUES (?, ?, ?, ?)", rows)


def _columns(answer: dict[str, Any]) -> tuple[str, int, str, str]:
    ending, tokens = answer.get("finish_reason", "failed"), answer.get("completion_tokens", 0)
    return ending, tokens, " ".join(filter(EXTRAS.fullmatch, answer)), json.dumps(answer)
