"""Reading the jobs of a list. Indexes only name candidates, and each job is then checked here."""

import re
from collections.abc import Iterator
from itertools import islice

from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.job import Job
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.words import searched_text
from tokenspool.tasks.redis.records import dump_large

# What one search reads. The client goes on from there with `after`.
MAX_JOBS_READ = 5000
MAX_CHARACTERS_READ = 64 * 2**20
MAX_JOBS_PER_READ = 100
# A response, a message and a completion are a job under another prefix.
ANY_ID = re.compile(r"(?:job_|resp_|msg_|chatcmpl-|cmpl-)([0-9a-f]{40})")


def named_job(text: str) -> str | None:
    """Return the id of the job that a search names, if it is a whole id."""
    found = ANY_ID.fullmatch(text.strip(' "'))
    return found and f"job_{found[1]}"


class Listing:
    def __init__(self, store: Store, wanted: JobFilter):
        self._store, self._wanted = store, wanted
        self.stopped_at: str | None = None  # the last job read, if it gave up before the oldest

    def jobs(self, before: str | None = None, expected: int = 21) -> Iterator[Job]:
        """Yield the jobs, newest first. `expected` is how many the caller will likely take."""
        search, jobs, characters = self._wanted.search, 0, 0
        for job in self._candidates(before, min(expected, MAX_JOBS_PER_READ)):
            if not search:
                yield job
                continue
            request = dump_large(job.request).decode()
            if search.finds(searched_text(request, dump_large(job.metadata).decode(), job.text)):
                yield job
            jobs, characters = jobs + 1, characters + len(request) + len(job.text)
            if jobs >= MAX_JOBS_READ or characters >= MAX_CHARACTERS_READ:
                self.stopped_at = job.id
                return

    def _candidates(self, before: str | None, at_a_time: int) -> Iterator[Job]:
        ids = self._store.newest(self._wanted, before)
        while some := list(islice(ids, at_a_time)):
            found = filter(None, self._store.get_all(some))
            yield from filter(self._wanted.allows_job, found)
            at_a_time = min(2 * at_a_time, MAX_JOBS_PER_READ)
