"""The account of what each key with a quota has in the database. Redis is told its totals."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from sqlalchemy import Connection, select

from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.tables import STORAGE


def charge(database: Database, connection: Connection, amounts: Iterable[tuple[str, int]]) -> None:
    """Count so many bytes more, or fewer, for each owner."""
    sums: Counter[str] = Counter()
    for owner, amount in amounts:
        sums[owner] += amount
    if rows := [{"owner": owner, "bytes": amount} for owner, amount in sums.items() if amount]:
        new = database.insert(STORAGE)
        added = {"bytes": STORAGE.c.bytes + new.excluded.bytes}
        connection.execute(new.on_conflict_do_update(index_elements=["owner"], set_=added), rows)


def totals(connection: Connection) -> list[str | int]:
    """Return each owner and then its bytes, as the arguments of a function in Redis."""
    return list(chain.from_iterable(connection.execute(select(STORAGE)).all()))
