import pytest
from sqlalchemy import func, select

from tests.store_bench import Bench
from tokenspool.tasks.archive.binding import bind
from tokenspool.tasks.archive.mover import Mover
from tokenspool.tasks.archive.store import Archive
from tokenspool.tasks.archive.tables import FILES, HOLDS, IMAGES, JOBS, LINKS, PIECES
from tokenspool.tasks.batches.files import Files
from tokenspool.tasks.jobs.store import Store


class ArchiveBench(Bench):
    def __init__(self, redis, database):
        super().__init__(redis)
        self.database, self.mover = database, Mover(redis, database, 0)
        self.store = Store(redis, archive=Archive(redis, database))
        self.files = Files(redis, Archive(redis, database))
        bind(redis, database)

    def ended(self, admission=None, tokens=(), **fields):
        job_id = self.submit(admission, **fields)
        if tokens:
            self.append(self.claim(), 0, tokens)
        self.store.cancel(job_id)
        return job_id

    def move(self):
        while self.mover.round():
            pass

    def in_redis(self, *kinds):
        return {name for name in self.key_names() if name.split(":")[1] in kinds}

    def rows(self):
        """The tables that are not empty, with their sizes."""
        with self.database.reading() as connection:
            counts = {
                each.name: connection.scalar(select(func.count()).select_from(each))
                for each in (JOBS, PIECES, LINKS, IMAGES, HOLDS, FILES)
            }
        return {name: count for name, count in counts.items() if count}


@pytest.fixture
def bench(real_bench, database):
    return ArchiveBench(real_bench.redis, database)
