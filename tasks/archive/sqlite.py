"""Connections to SQLite whose calls wait on a thread, so that gevent serves others meanwhile."""

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gevent.threadpool import ThreadPool

LOCK_WAIT_SECONDS = 5
# tables.py says why pages are small. The file shrinks as rows are erased.
NEW_FILE = "PRAGMA page_size = 1024; PRAGMA auto_vacuum = FULL;"
PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 16000000;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -16000;
"""


def connect(file: Path) -> sqlite3.Connection:
    """Open a file that exists. Transactions are begun by hand."""
    connection = sqlite3.connect(
        f"{file.as_uri()}?mode=rw",
        LOCK_WAIT_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
    )
    try:
        connection.executescript(PRAGMAS if file.stat().st_size else NEW_FILE + PRAGMAS)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


class OnThread:
    """Stands for a connection or a cursor. Only SQLite's own work leaves the event loop."""

    BLOCKING = frozenset(("execute", "executemany", "fetchone", "fetchmany", "fetchall", "commit"))

    def __init__(self, real: Any, thread: ThreadPool):
        self._real, self._thread = real, thread

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return (
            (lambda *given: _call(self._thread, found, *given)) if name in self.BLOCKING else found
        )


class ConnectionOnThread(OnThread):
    def __init__(self, file: Path):
        # With one thread, a call whose greenlet was killed ends before the next begins.
        thread = ThreadPool(1)
        try:
            super().__init__(_call(thread, connect, file), thread)
        except sqlite3.Error:
            thread.kill()
            raise

    def cursor(self) -> OnThread:
        return OnThread(self._real.cursor(), self._thread)

    def rollback(self) -> None:
        if self._real.in_transaction or len(self._thread):
            _call(self._thread, self._real.rollback)

    def close(self) -> None:
        _call(self._thread, self._real.close)
        self._thread.kill()


def _call(thread: ThreadPool, function: Callable[..., Any], *arguments: Any) -> Any:
    def attempt() -> Any:
        try:
            return function(*arguments)
        except sqlite3.Error as error:
            return error  # The pool would print one that was raised.

    if isinstance(result := thread.apply(attempt), sqlite3.Error):
        raise result
    return result
