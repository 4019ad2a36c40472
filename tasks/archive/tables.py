"""The archive's tables as they are today. Each change to them needs a migration."""

from sqlalchemy import BigInteger, Column, MetaData, Table, Text

SCHEMA = MetaData()

# One row. Redis has the same id, so that no other database is taken for this one.
ARCHIVE = Table(
    "archive",
    SCHEMA,
    Column("id", Text, primary_key=True),
    Column("erasures", BigInteger, nullable=False),  # of which SQLite's files still have traces
)
