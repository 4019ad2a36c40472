"""The archive's identity, and jobs with their links, images and files."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT, NUMBER, BYTES = sa.Text(), sa.BigInteger(), sa.LargeBinary()


def upgrade() -> None:
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    _table("archive", ["id"], id=TEXT, erasures=NUMBER, merged=NUMBER, merge_at=NUMBER)
    _table(
        "jobs",
        ["number"],
        number=sa.Integer() if is_sqlite else NUMBER,
        id=TEXT,
        owner=TEXT,
        expires=NUMBER,
        idempotency=TEXT,
        charged=NUMBER,
        size=NUMBER,
        padding=BYTES,
        record=BYTES,
        terms=TEXT if is_sqlite else sa.ARRAY(sa.Integer),
        request=BYTES,
        view=BYTES,
        text=BYTES,
    )
    op.create_index("jobs_by_id", "jobs", ["id"], unique=True)
    op.create_index("jobs_by_expiry", "jobs", ["expires"])
    op.execute(
        "CREATE INDEX jobs_by_idempotency ON jobs (idempotency) WHERE idempotency IS NOT NULL"
    )
    op.execute(
        "CREATE VIRTUAL TABLE job_terms USING"
        " fts5(terms, content='', columnsize=0, detail=none, tokenize=ascii)"
        if is_sqlite
        else "CREATE INDEX job_terms ON jobs USING gin (terms) WITH (gin_pending_list_limit = 1024)"
    )
    _table("pieces", ["name", "number"], name=TEXT, number=NUMBER, padding=BYTES, data=BYTES)
    _table(
        "links",
        ["id"],
        id=TEXT,
        follows=TEXT,
        owner=TEXT,
        charged=NUMBER,
        check_at=NUMBER,
        padding=BYTES,
        items=BYTES,
    )
    op.create_index("links_by_follows", "links", ["follows"])
    op.create_index("links_by_check", "links", ["check_at"])
    measures = {"width": sa.Integer(), "height": sa.Integer(), "size": NUMBER}
    _table("images", ["name"], name=TEXT, owner=TEXT, charged=NUMBER, **measures)
    _table("holds", ["id", "image"], id=TEXT, image=TEXT)
    op.create_index("holds_by_image", "holds", ["image"])
    _table("files", ["id"], id=TEXT, check_at=NUMBER)
    op.create_index("files_by_check", "files", ["check_at"])
    _table("storage", ["owner"], owner=TEXT, bytes=NUMBER)


def _table(table: str, primary_key: list[str], /, **kinds: Any) -> None:
    optional = {("jobs", "idempotency"), ("links", "check_at"), (table, "padding")}
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    defaults = {"padding": sa.text("(zeroblob(989))")} if is_sqlite else {}
    columns: list[sa.Column[Any]] = [
        sa.Column(
            name,
            kind,
            nullable=(table, name) in optional,
            server_default=defaults.get(name),
            autoincrement=False,
        )
        for name, kind in kinds.items()
    ]
    op.create_table(table, *columns, sa.PrimaryKeyConstraint(*primary_key))
