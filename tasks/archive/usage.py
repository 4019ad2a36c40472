"""Usage in the archive. A row copies a count in Redis, so copying again doubles nothing."""

from itertools import groupby

from sqlalchemy import or_, select

from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.tables import USAGE
from tokenspool.tasks.keys.usage import COUNTS, EPOCH, Group, Selection, Tally, read_tallies
from tokenspool.tasks.redis.client import RedisClient, key

MAX_COPY_EVERY = 600


def move_usage(redis: RedisClient, database: Database, after: float) -> bool:
    """Copy the counts now and then, and delete those of past days in Redis."""
    every = round(1000 * min(after, MAX_COPY_EVERY))
    is_due = redis.call("EXISTS", key("usage_days")) and (
        not every or redis.call("SET", key("usage_copied"), 1, "NX", "PX", every)
    )
    tallies = read_tallies(redis, Selection()) if is_due else ()
    for (day, since), of_day in groupby(tallies, lambda each: (each.group.day, each.since)):
        copy_tallies(database, copied := list(of_day))
        total = sum(sum(each.counts) for each in copied)
        redis.run("keys/forget_day", (day - EPOCH).days, since, total)
    return False


def copy_tallies(database: Database, tallies: list[Tally]) -> None:
    insert = database.insert(USAGE)
    new = insert.excluded
    # Another process may have written a later reading.
    upsert = insert.on_conflict_do_update(
        index_elements=list(USAGE.primary_key),
        set_={name: new[name] for name in COUNTS},
        where=or_(*(new[name] > USAGE.c[name] for name in COUNTS)),
    )
    rows = [
        {**group._asdict(), "since": since, **dict(zip(COUNTS, counts, strict=True))}
        for group, since, counts in tallies
    ]
    with database.writing() as connection:
        connection.execute(upsert, rows)


def archived_tallies(database: Database, wanted: Selection, limit: int) -> list[Tally]:
    query = select(USAGE).where(USAGE.c.day.between(wanted.start, wanted.end)).limit(limit)
    if wanted.owners is not None:
        query = query.where(USAGE.c.owner.in_(wanted.owners))
    if wanted.model:
        query = query.where(USAGE.c.model.endswith(wanted.model, autoescape=True))
    with database.reading() as connection:
        rows = connection.execute(query).all()
    return [Tally(Group(*row[:3]), row.since, tuple(row[4:])) for row in rows]
