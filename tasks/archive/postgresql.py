"""Connections to PostgreSQL that give up on a server which has gone silent."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gevent
import psycopg
from psycopg.conninfo import conninfo_to_dict

from tokenspool.errors import StartError

SILENCE_SECONDS = 10
DEFAULTS = {"connect_timeout": "3", "application_name": "tokenspool", "client_encoding": "utf8"}


class Connection(psycopg.Connection[Any]):
    patience: float | None = SILENCE_SECONDS

    @contextmanager
    def waiting_for(self, seconds: float | None) -> Iterator[None]:
        self.patience = seconds
        try:
            yield
        finally:
            self.patience = SILENCE_SECONDS

    def wait(self, *arguments: Any, **options: Any) -> Any:
        """Wait for the server. The limit holds under gevent, and so in the API."""
        with suppress(TimeoutError), gevent.Timeout(self.patience, TimeoutError):
            return super().wait(*arguments, **options)
        self.close()
        raise psycopg.OperationalError(f"it has not answered for {self.patience} s")


def parameters_of(url: str) -> dict[str, Any]:
    try:
        return DEFAULTS | conninfo_to_dict(url)
    except psycopg.Error:
        # Its message may have the password.
        raise StartError("--database-url is not a URL that PostgreSQL's client can read") from None


def show(parameters: dict[str, Any]) -> str:
    host, port, name = (parameters.get(each, "") for each in ("host", "port", "dbname"))
    return f"postgresql://{host}{port and f':{port}'}/{name}"


def connect(parameters: dict[str, Any]) -> Connection:
    # With no prepared statements, a pooler such as PgBouncer may stand in between.
    return Connection.connect(**parameters, prepare_threshold=None)
