"""Bringing a database to this release's schema."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

MIGRATIONS = Path(__file__).with_name("migrations")
# Another program's Alembic may use the same database.
VERSION_TABLE = "archive_version"


def known_revisions() -> list[str]:
    """Read them from the files' names, since Alembic is slow to import."""
    return sorted(each.name[1:5] for each in MIGRATIONS.glob("versions/v*.py"))


def revision_of(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))  # type: ignore[no-any-return]


def migrate(connection: Connection) -> None:
    """Run the migrations that are due, within the caller's transaction and lock."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")
