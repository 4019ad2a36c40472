"""The archive's tables as they are today. Each change to them needs a migration."""

from sqlalchemy import BigInteger, Column, Date, Index, MetaData, Table, Text

SCHEMA = MetaData()

# One row. Redis has the same id, so that no other database is taken for this one.
ARCHIVE = Table(
    "archive",
    SCHEMA,
    Column("id", Text, primary_key=True),
    Column("erasures", BigInteger, nullable=False),  # of which SQLite's files still have traces
)

USAGE = Table(
    "usage",
    SCHEMA,
    Column("day", Date, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    # When Redis began counting the day. After it loses its data, the day gets further rows.
    Column("since", BigInteger, primary_key=True),
    Column("jobs", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Index("usage_by_owner", "owner", "day"),
)
