"""A process's connections to the archive's database, with one error for every outage."""

import secrets
import shutil
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from gevent.monkey import is_module_patched
from sqlalchemy import Connection, QueuePool, Table, create_engine, exc, select
from sqlalchemy.dialects import postgresql as postgresql_dialect
from sqlalchemy.dialects import sqlite as sqlite_dialect

from tokenspool.errors import first_line
from tokenspool.tasks.archive import schema, sqlite
from tokenspool.tasks.archive.address import SQLITE
from tokenspool.tasks.archive.tables import ARCHIVE, JOBS
from tokenspool.tasks.errors import DatabaseAwayError, WrongDatabaseError
from tokenspool.tasks.pacing import pace

MAX_CONNECTIONS = 8
POOL_WAIT_SECONDS = 10
WRITE_SECONDS = 120
# Of SQLite's disk, moves leave this much for erasing, and for a Redis that shares it.
SPARE_DISK_BYTES = 128_000_000
# After a failure that took this long, calls fail at once for as long again.
SLOW_FAILURE_SECONDS = 2
# A writer that is frozen, or cut off, loses the lock after a minute.
POSTGRESQL_LOCK = (
    f"SET LOCAL lock_timeout = '{sqlite.LOCK_WAIT_SECONDS}s';"
    " SET LOCAL idle_in_transaction_session_timeout = '60s';"
    " SELECT pg_advisory_xact_lock(hashtext('tokenspool ' || current_schema()))"
)


class Database:
    def __init__(self, url: str, archive_id: str = ""):
        """Use the archive that has this id, and no other. With none, use or make any."""
        self.id = archive_id
        self.file = Path(url.removeprefix(SQLITE)) if url.startswith(SQLITE) else None
        self._failure, self._fails_until = "", 0.0
        connect: Any
        if self.file:
            is_green = is_module_patched("socket")
            connect = partial(sqlite.ConnectionOnThread if is_green else sqlite.connect, self.file)
            self.shown = url
        else:
            from tokenspool.tasks.archive import postgresql

            parameters = postgresql.parameters_of(url)
            connect, self.shown = (
                partial(postgresql.connect, parameters),
                postgresql.show(parameters),
            )
        self._engine = create_engine(
            "sqlite://" if self.file else "postgresql+psycopg://",
            creator=connect,
            poolclass=QueuePool,
            pool_size=MAX_CONNECTIONS,
            max_overflow=0,
            pool_timeout=POOL_WAIT_SECONDS,
            pool_use_lifo=True,
            pool_pre_ping=not self.file,
            hide_parameters=True,  # They are users' text.
        )

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Give a connection on which each query sees what was committed before it."""
        pace()
        if (began := time.monotonic()) < self._fails_until:
            raise DatabaseAwayError(self._failure)
        is_reached = False
        try:
            self._make_file()
            with self._engine.connect() as connection:
                if not connection.info.get("is_checked"):
                    self._check(connection)
                    connection.info["is_checked"] = True
                is_reached = True
                yield connection
        except (exc.DBAPIError, exc.TimeoutError, sqlite3.OperationalError) as error:
            if is_reached and isinstance(error, exc.IntegrityError | exc.DataError):
                raise
            cause = first_line(getattr(error, "orig", None) or error)
            self._failure = f"cannot use the database at {self.shown}: {cause}"
            if not is_reached and time.monotonic() - began > SLOW_FAILURE_SECONDS:
                self._fails_until = time.monotonic() + SLOW_FAILURE_SECONDS
            raise DatabaseAwayError(self._failure) from error

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Give a transaction, which is on disk after the block. Writers take turns."""
        with self.reading() as connection, self._transaction(connection, WRITE_SECONDS):
            yield connection

    def insert(self, table: Table) -> postgresql_dialect.Insert | sqlite_dialect.Insert:
        """Begin an INSERT that can say what to do `on_conflict`."""
        return sqlite_dialect.insert(table) if self.file else postgresql_dialect.insert(table)

    def check(self) -> None:
        """Connect, and so migrate. Afterwards `id` is known."""
        with self.reading():
            pass

    def room(self) -> int:
        """Return the size of the largest thing that may move here. SQLite writes it twice."""
        if not self.file:
            return sys.maxsize
        try:
            spare = shutil.disk_usage(self.file.parent).free - SPARE_DISK_BYTES
        except OSError as error:
            raise self._wrong("is missing") from error
        if spare <= 0:
            raise DatabaseAwayError(f"the disk of {self.file} is nearly full")
        return spare // 2

    def has_jobs(self) -> bool:
        with self.reading() as connection:
            return connection.scalar(select(JOBS.c.id).limit(1)) is not None

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, connection: Connection, patience: float | None) -> Iterator[None]:
        """Take the writers' lock. Each statement may then take PostgreSQL `patience` seconds."""
        connection.exec_driver_sql("BEGIN IMMEDIATE" if self.file else POSTGRESQL_LOCK)
        driver: Any = connection.connection.driver_connection
        with nullcontext() if self.file else driver.waiting_for(patience):
            yield
            connection.commit()

    def _make_file(self) -> None:
        if not self.file or self.file.exists():
            return
        if self.id:
            raise self._wrong("is missing")
        try:
            self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.file.touch(0o600)
        except OSError as error:
            raise DatabaseAwayError(f"cannot make {self.file}: {error.strerror}") from error

    def _check(self, connection: Connection) -> None:
        """See that a new connection leads to our archive, and bring its schema up to date."""
        revision, known = schema.revision_of(connection), schema.known_revisions()
        if revision and revision not in known:
            raise WrongDatabaseError(
                f"the database at {self.shown} has schema {revision}, of a later release, and this"
                f" one knows up to {known[-1]}; run that release, or restore a backup"
            )
        found = connection.scalar(select(ARCHIVE.c.id)) if revision else None
        if self.id and found != self.id:
            raise self._wrong("holds another archive" if found else "is empty")
        if revision != known[-1]:
            found = self._migrate(connection)
        connection.rollback()
        self.id = str(found)

    def _migrate(self, connection: Connection) -> str:
        with self._transaction(connection, patience=None):
            schema.migrate(connection)
            if not (found := connection.scalar(select(ARCHIVE.c.id))):
                found = secrets.token_hex(8)
                row = {"id": found, "erasures": 0, "merged": 0, "merge_at": 0}
                connection.execute(ARCHIVE.insert(), row)
        return str(found)

    def _wrong(self, fault: str) -> WrongDatabaseError:
        return WrongDatabaseError(
            f"the database at {self.shown} {fault}, and this store has moved jobs to archive"
            f" {self.id}; give that one's --database-url, restore it, or give it up with"
            f" --forget-archive {self.id}"
        )
