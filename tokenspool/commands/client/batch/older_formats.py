"""Converting a progress file of format 1 or 2. Nothing else knows those formats.

Format 1 has other tables, and its keys are digests of requests that were made otherwise: cells
stripped and unformatted, and no --system in JSON. Format 2 has today's tables, and may still hold
such keys. Only a row can tell which of today's keys an old one is, so a file stays in format 2
while it has results that no run has asked for.

Each step is one transaction, so a run that is killed leaves the format before it or after it.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from tokenspool.commands.client.batch.input import Input
from tokenspool.commands.client.batch.journal import Journal
from tokenspool.tables.batch.requests import TOKEN_LIMIT_FIELDS, prompt_fields
from tokenspool.tables.rows import Places, Row, as_text

# It marks an old key, in place of the token limit that the key includes.
OLD = -1
OLD_KEYS = f"""SELECT key FROM answers WHERE token_limit = {OLD}
    UNION ALL SELECT key FROM sent WHERE token_limit = {OLD}"""


def convert(journal: Journal, given: Input) -> None:
    """Convert the file if it is old. A `Ledger` must have read the input."""
    if journal.format < 2:
        with journal.db as db:
            db.execute("BEGIN")
            _move_tables(journal)
            db.execute("PRAGMA user_version = 2")
    if journal.format < 3:
        with journal.db as db:
            db.execute("BEGIN")
            # No request of format 1 had a --schema, or images.
            if _has_old_keys(db) and not (given.options.schema or given.images):
                _replace_keys(db, given)
            if not _has_old_keys(db):
                db.execute("PRAGMA user_version = 3")


def _move_tables(journal: Journal) -> None:
    db = journal.db
    # Format 1 made its tables one at a time, so a run may have been stopped before this one.
    db.execute("CREATE TABLE IF NOT EXISTS batches (token, body, keys)")
    db.execute("ALTER TABLE batches RENAME TO old_batches")
    journal.create_tables()
    results = db.execute("SELECT key, line FROM results")
    journal.insert_results(((key, OLD), json.loads(line)) for key, line in results)
    for token, body, keys in db.execute("SELECT * FROM old_batches ORDER BY rowid"):
        journal.insert_batch(token, json.loads(body), [(key, OLD) for key in keys.split()])
    db.execute("DROP TABLE results")
    db.execute("DROP TABLE old_batches")


def _has_old_keys(db: sqlite3.Connection) -> bool:
    return bool(db.execute(f"{OLD_KEYS} LIMIT 1").fetchall())


def _replace_keys(db: sqlite3.Connection, given: Input) -> None:
    """Make each row's old key, and give what is kept under it the key that the ledger has."""
    digests = (
        (n, _old_digest(row.url, body), body != json.loads(request.body))
        for n, (row, request) in enumerate(given.pairs())
        if request
        for body in _old_bodies(row, given)
    )
    db.execute("CREATE TEMP TABLE digests (n INTEGER, digest TEXT, differs INTEGER)")
    db.executemany("INSERT INTO digests VALUES (?, ?, ?)", digests)
    db.execute("CREATE TEMP TABLE found (old TEXT PRIMARY KEY, n INTEGER, differs INTEGER)")
    db.execute(f"""INSERT INTO found SELECT * FROM (
        SELECT digest || '-' || row_number() OVER (PARTITION BY digest ORDER BY n) AS old,
            n, differs FROM digests) WHERE old IN ({OLD_KEYS})""")
    for table in ("answers", "sent"):
        db.execute(f"""UPDATE OR REPLACE {table} SET (key, token_limit) = (
                SELECT wanted.key, wanted.token_limit FROM found JOIN wanted USING (n)
                WHERE old = {table}.key)
            WHERE token_limit = {OLD} AND key IN (SELECT old FROM found)""")
    changed, query = Places(), "SELECT place FROM found JOIN input USING (n) WHERE differs"
    for (place,) in db.execute(f"{query} ORDER BY n"):
        changed.add(place)
    if changed:
        given.note(
            "These rows keep the results of an earlier release, which read them differently:"
            f" {changed}. --redo runs them again."
        )


def _old_digest(url: str, body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([url, body], sort_keys=True).encode()).hexdigest()[:24]


def _old_bodies(row: Row, given: Input) -> Iterator[dict[str, Any]]:
    """Yield the bodies that the row may have had in format 1."""
    options = given.options
    if row.body is not None:
        yield _with_defaults(row.body, row.url, options.fields)
        return
    chosen = given.template.choose(row.columns, row.place)
    values = {name: row.columns.get(column) for name, column in chosen.items()}
    # JSON's NaN, which is now as good as null, was that word.
    for missing in ("", "nan") if None in values.values() else ("",):
        cells = {k: missing if v is None else as_text(v).strip() for k, v in values.items()}
        if any(cells.values()):
            own = prompt_fields(given.template.render(cells), options.system, options.raw)
            yield _with_defaults(own, row.url, options.fields)


def _with_defaults(own: dict[str, Any], url: str, fields: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(fields)
    own = own | {"model": defaults.get("model", own.get("model"))}
    own = {name: value for name, value in own.items() if value is not None}
    if (most := defaults.pop("max_tokens", None)) and not own.keys() & TOKEN_LIMIT_FIELDS:
        defaults["max_output_tokens" if url == "/v1/responses" else "max_tokens"] = most
    return defaults | own
