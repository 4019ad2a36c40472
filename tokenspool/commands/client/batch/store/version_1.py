"""All that knows of a progress file of version 1.

Its results are kept under digests of requests as that release made them: cells stripped and
unformatted, and no --system in JSON. So the file is taken over in two steps. Opening it moves its
contents to the present tables, under their old keys. Each run then makes its rows' old keys too,
and gives what it finds under them the rows' present keys.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenspool.tables.batch.requests import TOKEN_LIMIT_FIELDS, Options, RowRequest, prompt_fields
from tokenspool.tables.rows import Note, Places, Row, as_text
from tokenspool.tables.template import Template

# In place of the token limit, which an old key includes.
UNCLAIMED = -1

Results = Iterator[tuple[tuple[str, int], dict[str, Any]]]
Batches = Iterator[tuple[str, dict[str, Any], list[tuple[str, int]]]]


@contextmanager
def contents(db: sqlite3.Connection) -> Iterator[tuple[Results, Batches]]:
    """Yield the results and batches of a file that is new or of version 1, and then drop them."""
    db.execute("CREATE TABLE IF NOT EXISTS results (key, line)")
    db.execute("CREATE TABLE IF NOT EXISTS batches (token, body, keys)")
    db.execute("ALTER TABLE batches RENAME TO old_batches")

    def results() -> Results:
        for key, line in db.execute("SELECT key, line FROM results"):
            yield (key, UNCLAIMED), json.loads(line)

    def batches() -> Batches:
        for token, body, keys in db.execute("SELECT * FROM old_batches ORDER BY rowid"):
            yield token, json.loads(body), [(key, UNCLAIMED) for key in keys.split()]

    yield results(), batches()
    db.execute("DROP TABLE results")
    db.execute("DROP TABLE old_batches")


class Inheritance:
    """Finds what version 1 left for the rows of this run."""

    def __init__(self, db: sqlite3.Connection, template: Template, options: Options):
        self._db, self._template, self._options = db, template, options
        query = """SELECT EXISTS (SELECT 1 FROM answers WHERE token_limit = :old)
            OR EXISTS (SELECT 1 FROM sent WHERE token_limit = :old)"""
        [(has_any,)] = db.execute(query, {"old": UNCLAIMED})
        self._is_needed = has_any and not options.schema
        db.execute("CREATE TEMP TABLE former (n INTEGER, digest TEXT, differs INTEGER)")

    def add(self, n: int, row: Row, request: RowRequest) -> None:
        for body in self._bodies(row) if self._is_needed else ():
            digest = hashlib.sha256(json.dumps([row.url, body], sort_keys=True).encode())
            values = n, digest.hexdigest()[:24], body != json.loads(request.body)
            self._db.execute("INSERT INTO former VALUES (?, ?, ?)", values)

    def claim(self, note: Note) -> None:
        """Give the present keys, which the table `wanted` has, to what has the old ones."""
        if not self._is_needed:
            return
        self._db.executescript(f"""
            BEGIN;
            CREATE TEMP TABLE heirs (old TEXT PRIMARY KEY, n INTEGER, differs INTEGER);
            INSERT INTO heirs
                SELECT digest || '-' || row_number() OVER (PARTITION BY digest ORDER BY n),
                    n, differs FROM former;
            DELETE FROM heirs WHERE old NOT IN (
                SELECT key FROM answers WHERE token_limit = {UNCLAIMED}
                UNION ALL SELECT key FROM sent WHERE token_limit = {UNCLAIMED});
        """)
        for table in ("answers", "sent"):
            self._db.execute(f"""
                UPDATE OR REPLACE {table} SET (key, token_limit) = (
                    SELECT wanted.key, wanted.token_limit FROM heirs JOIN wanted USING (n)
                    WHERE old = {table}.key)
                WHERE token_limit = {UNCLAIMED} AND key IN (SELECT old FROM heirs)""")
        self._db.commit()
        changed = Places()
        for (place,) in self._db.execute(
            "SELECT place FROM heirs JOIN input USING (n) WHERE differs ORDER BY n"
        ):
            changed.add(place)
        if changed:
            note(
                "These rows keep the results of an earlier release, which read them differently:"
                f" {changed}. --redo runs them again."
            )

    def _bodies(self, row: Row) -> Iterator[dict[str, Any]]:
        """Yield the bodies that version 1 may have made of the row."""
        if row.body is not None:
            yield self._with_defaults(row.body, row.url)
            return
        chosen = self._template.choose(row.columns, row.place)
        values = {name: row.columns.get(column) for name, column in chosen.items()}
        # JSON's NaN, which is now as good as null, was that word.
        for missing in ("", "nan") if None in values.values() else ("",):
            cells = {k: missing if v is None else as_text(v).strip() for k, v in values.items()}
            if any(cells.values()):
                prompt = self._template.render(cells)
                own = prompt_fields(prompt, self._options.system, self._options.raw)
                yield self._with_defaults(own, row.url)

    def _with_defaults(self, own: dict[str, Any], url: str) -> dict[str, Any]:
        defaults = dict(self._options.fields)
        own = own | {"model": defaults.get("model", own.get("model"))}
        own = {name: value for name, value in own.items() if value is not None}
        if (most := defaults.pop("max_tokens", None)) and not own.keys() & TOKEN_LIMIT_FIELDS:
            defaults["max_output_tokens" if url == "/v1/responses" else "max_tokens"] = most
        return defaults | own
