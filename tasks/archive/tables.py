"""The archive's tables as they are today. Each change to them needs a migration.

Times are milliseconds by Redis's clock. Text that users wrote is kept as UTF-8 bytes, since
PostgreSQL's text cannot hold U+0000. `charged` is what a row counts for its owner's quota.

When SQLite moves a row between the pages of a tree, it can leave a stray copy that no delete
overwrites. A page of 1,024 bytes holds at most a row's first 989, and the rest is in pages of the
row's own. So there, `padding` is that many zeros, and all that users wrote comes after it.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Date,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)
from sqlalchemy.types import UserDefinedType

SCHEMA = MetaData()


class IntegerArray(UserDefinedType[str]):
    """PostgreSQL's, given as its text: `{1,2}`."""

    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "INTEGER[]"


# One row. Redis has the same id, so that no other database is taken for this one.
ARCHIVE = Table(
    "archive",
    SCHEMA,
    Column("id", Text, primary_key=True),
    # For SQLite: how often rows were erased, how many of those times the index was merged since,
    # and when it may be merged next.
    Column("erasures", BigInteger, nullable=False),
    Column("merged", BigInteger, nullable=False),
    Column("merge_at", BigInteger, nullable=False),
)

# index.py has the numbers, the terms, and each database's index of them.
JOBS = Table(
    "jobs",
    SCHEMA,
    Column(
        "number",
        BigInteger().with_variant(Integer, "sqlite"),
        primary_key=True,
        autoincrement=False,
    ),
    Column("id", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("expires", BigInteger, nullable=False),
    Column("idempotency", Text),
    Column("charged", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),  # of the last three together
    Column("padding", LargeBinary),
    Column("record", LargeBinary, nullable=False),  # the small fields of Redis's hash, as JSON
    Column("terms", Text().with_variant(IntegerArray(), "postgresql"), nullable=False),
    Column("request", LargeBinary, nullable=False),
    Column("view", LargeBinary, nullable=False),
    Column("text", LargeBinary, nullable=False),
    Index("jobs_by_id", "id", unique=True),
    Index("jobs_by_expiry", "expires"),
    Index(
        "jobs_by_idempotency",
        "idempotency",
        sqlite_where=text("idempotency IS NOT NULL"),
        postgresql_where=text("idempotency IS NOT NULL"),
    ),
)

# What is read a piece at a time: `log:JOB` by the last event of each page of entries, `scores:JOB`,
# `vectors:JOB` by place, `image:OWNER:SHA256`, and `chunks:FILE` by their places in Redis's list.
PIECES = Table(
    "pieces",
    SCHEMA,
    Column("name", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("padding", LargeBinary),
    Column("data", LargeBinary, nullable=False),
)

# A link is kept while its job is, a link here follows it, or Redis has a key of it.
LINKS = Table(
    "links",
    SCHEMA,
    Column("id", Text, primary_key=True),
    Column("follows", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("charged", BigInteger, nullable=False),
    Column("check_at", BigInteger),  # when to see whether it is still needed
    Column("padding", LargeBinary),
    Column("items", LargeBinary, nullable=False),
    Index("links_by_follows", "follows"),
    Index("links_by_check", "check_at"),
)

# An image is kept while a job holds it, and a job's holds last as long as the job or its link.
IMAGES = Table(
    "images",
    SCHEMA,
    Column("name", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("charged", BigInteger, nullable=False),
    Column("width", Integer, nullable=False),
    Column("height", Integer, nullable=False),
    Column("size", BigInteger, nullable=False),
)
HOLDS = Table(
    "holds",
    SCHEMA,
    Column("id", Text, primary_key=True),
    Column("image", Text, primary_key=True),
    Index("holds_by_image", "image"),
)

# A file's content is kept while Redis has its record.
FILES = Table(
    "files",
    SCHEMA,
    Column("id", Text, primary_key=True),
    Column("check_at", BigInteger, nullable=False),
    Index("files_by_check", "check_at"),
)

# The sum of `charged` for each key that has a quota.
STORAGE = Table(
    "storage",
    SCHEMA,
    Column("owner", Text, primary_key=True),
    Column("bytes", BigInteger, nullable=False),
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
