"""This run's rows and what each still needs, in temporary tables, so that none is in memory."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenspool.commands.client.batch.journal import BatchRecord, Journal, Key
from tokenspool.tables.batch.outcomes import Entry
from tokenspool.tables.batch.requests import NO_LIMIT, RowRequest
from tokenspool.tables.rows import Row

# About one page of the engine's prefix cache. A shorter shared opening saves nothing.
MIN_SHARED_CHARACTERS = 64
NO_REQUEST = (None,) * len(RowRequest._fields)
# A row's answer: the one for its token limit, or else one that ended by itself within that limit.
ANSWER = f"""coalesce(
    (SELECT answer FROM answers WHERE key = wanted.key AND token_limit = wanted.token_limit),
    (SELECT answer FROM answers WHERE key = wanted.key AND ending NOT IN ('length', 'failed')
        AND (wanted.token_limit = {NO_LIMIT} OR tokens <= wanted.token_limit)))"""


class Unsent(NamedTuple):
    key: Key
    url: str
    body: str


class Ledger:
    def __init__(self, journal: Journal, pairs: Iterable[tuple[Row, RowRequest | None]]):
        self._db = journal.db
        values = (
            (n, row.number, row.place, *(request or NO_REQUEST))
            for n, (row, request) in enumerate(pairs)
        )
        self._db.execute(f"""CREATE TEMP TABLE input (
            n INTEGER PRIMARY KEY, number, place, {", ".join(RowRequest._fields)})""")
        with self._db:
            self._db.executemany("INSERT INTO input VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
        # Equal rows are numbered, so each has an answer of its own wherever the others move.
        self._db.executescript("""
            CREATE TEMP TABLE wanted (n INTEGER PRIMARY KEY, key TEXT, token_limit INTEGER);
            INSERT INTO wanted
                SELECT n, digest || '-' || row_number() OVER (PARTITION BY digest ORDER BY n),
                    token_limit FROM input WHERE digest IS NOT NULL ORDER BY n;
            CREATE TEMP TABLE chosen (n INTEGER PRIMARY KEY);
        """)
        self.prompts: int = self._value("SELECT count(*) FROM wanted")
        # What this run is to do: every row, or a sample.
        self.size, self._scope = self.prompts, "1"

    def entries(self, in_scope: bool = False) -> Iterator[Entry]:
        """Yield the rows in the input's order, with their answers."""
        query = f"""SELECT n, number, place, key IS NOT NULL, wants_json, {ANSWER}
            FROM input LEFT JOIN wanted USING (n)
            WHERE {self._scope if in_scope else 1} ORDER BY n"""
        for n, number, place, has_prompt, wants_json, answer in self._db.execute(query):
            yield Entry(n, number, place, has_prompt, wants_json, answer and json.loads(answer))

    def extras(self) -> set[str]:
        """Return the columns that only some of the answers have."""
        query = """SELECT DISTINCT extras FROM answers
            WHERE extras != '' AND key IN (SELECT key FROM wanted)"""
        return {name for (names,) in self._db.execute(query) for name in names.split()}

    def has_rows(self, numbers: range) -> bool:
        query = "SELECT EXISTS (SELECT 1 FROM input WHERE number BETWEEN ? AND ? AND url NOTNULL)"
        return bool(self._value(query, numbers[0], numbers[-1]))

    def limit_to_sample(self, size: int) -> None:
        """Leave only so many rows to do, from all over the input, and the same ones each time."""
        self.size, self._scope = min(size, self.prompts), "n IN sample"
        self._db.execute("CREATE TEMP TABLE sample (n INTEGER PRIMARY KEY)")
        rows = enumerate(self._db.execute("SELECT n FROM wanted ORDER BY n"))
        with self._db:
            picked = (row for i, row in rows if i * self.size % self.prompts < self.size)
            self._db.executemany("INSERT INTO sample VALUES (?)", picked)

    def unfitting(self, in_scope: bool = False) -> set[str]:
        """Return the batches, by their tokens, that have a request which this run does not make."""
        query = f"""SELECT DISTINCT batch FROM sent WHERE key || ' ' || token_limit NOT IN (
            SELECT key || ' ' || token_limit FROM wanted WHERE {self._scope if in_scope else 1})"""
        return {token for (token,) in self._db.execute(query)}

    def choose(self, rows: Iterable[int]) -> int:
        """Choose rows to do again, by their `n`, and return how many they are."""
        with self._db:
            return self._db.executemany("INSERT INTO chosen VALUES (?)", zip(rows)).rowcount

    def has_chosen(self, record: BatchRecord) -> bool:
        query = """SELECT EXISTS (SELECT 1 FROM sent WHERE batch = ?
            AND key IN (SELECT key FROM chosen JOIN wanted USING (n)))"""
        return bool(self._value(query, record.token))

    def forget_chosen(self) -> None:
        with self._db:
            keys = "SELECT key FROM chosen JOIN wanted USING (n)"
            self._db.execute(f"DELETE FROM answers WHERE key IN ({keys})")

    def unsent(self) -> tuple[int, Iterator[Unsent]]:
        """Count and yield the requests that have no answer and are in no batch, by route.

        Those with one opening come together, at the place of the first, so that a worker's
        prefix cache still has it for the last. The opening that all share does not count.
        """
        self._db.executescript(f"""
            CREATE TEMP TABLE todo (n INTEGER PRIMARY KEY);
            INSERT INTO todo SELECT n FROM wanted
                WHERE {self._scope} AND {ANSWER} IS NULL AND key NOT IN (SELECT key FROM sent);
            CREATE TEMP TABLE queue (n INTEGER);
        """)
        query = "SELECT count(*), min(body), max(body) FROM todo JOIN input USING (n)"
        [(count, *ends)] = self._db.execute(query)
        if count:
            opening = len(os.path.commonprefix(ends)) + MIN_SHARED_CHARACTERS  # noqa: RUF071
            self._db.executescript(f"""
                INSERT INTO queue SELECT n FROM todo JOIN input USING (n)
                ORDER BY url, min(n) OVER (PARTITION BY substr(body, 1, {opening})), body, n""")
        query = """SELECT key, wanted.token_limit, url, body
            FROM queue CROSS JOIN wanted USING (n) CROSS JOIN input USING (n)
            ORDER BY queue.rowid"""
        rows = self._db.execute(query)
        return count, (Unsent((key, limit), url, body) for key, limit, url, body in rows)

    def _value(self, query: str, *parameters: Any) -> Any:
        return self._db.execute(query, parameters).fetchone()[0]
