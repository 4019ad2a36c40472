from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text

from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.schema import VERSION_TABLE
from tokenspool.tasks.archive.tables import ARCHIVE, SCHEMA
from tokenspool.tasks.errors import WrongDatabaseError


def test_the_migrations_make_the_tables_that_the_code_uses(database):
    def is_declared(name, kind, _):
        return name in SCHEMA.tables if kind == "table" else name != "job_terms"

    with database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": is_declared})
        assert compare_metadata(context, SCHEMA) == []


def test_processes_that_start_together_make_one_archive(database_url):
    databases = [Database(database_url) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Database.check, databases))
    assert len({each.id for each in databases}) == 1
    for each in databases:
        each.close()


def test_a_database_of_a_later_release_is_refused(database, database_url):
    with database.writing() as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(WrongDatabaseError, match="9999, of a later release"):
        Database(database_url).check()


def test_a_transaction_that_fails_leaves_nothing(database):
    def fail():
        with database.writing() as connection:
            connection.execute(ARCHIVE.update().values(erasures=7))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    with database.reading() as connection:
        assert connection.scalar(select(ARCHIVE.c.erasures)) == 0
