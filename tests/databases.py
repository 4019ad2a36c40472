"""Real databases for the archive: a file of SQLite's, and a PostgreSQL server that tests share."""

import secrets

import pytest

from benchmarks.rig import Rig
from tests.programs import needed


@pytest.fixture(scope="session")
def postgres():
    from benchmarks.postgres import Postgres

    needed("postgres")
    with Rig() as rig:
        yield Postgres(rig, "-c", "fsync=off")


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/archive.db"
    return request.getfixturevalue("postgres").new_schema(f"test_{secrets.token_hex(6)}")


@pytest.fixture
def database(database_url):
    from tokenspool.tasks.archive.database import Database

    opened = Database(database_url)
    yield opened
    opened.close()
