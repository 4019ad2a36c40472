"""Finding jobs by an id, or by words of their request, text or metadata."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from tokenspool.tasks.jobs.job import JOB_ID
from tokenspool.tasks.jobs.store import Store
from tokenspool.web.http.request.errors import invalid

MAX_SEARCH_CHARACTERS = 200
# What one request reads. The client goes on from there with `after`.
MAX_JOBS_READ = 5000
MAX_CHARACTERS_READ = 64 * 2**20
JOBS_PER_READ = 100
# A response, a message and a completion are a job under another prefix.
OTHER_PREFIX = re.compile(r"^(resp_|msg_|chatcmpl-|cmpl-)(?=[0-9a-f]+$)")


class Search:
    def __init__(self, store: Store, wanted: str):
        if len(wanted) > MAX_SEARCH_CHARACTERS:
            raise invalid("search", f"search may have {MAX_SEARCH_CHARACTERS} characters.")
        self._store = store
        self._wanted = OTHER_PREFIX.sub("job_", wanted.strip())
        self._words = self._wanted.casefold().split()
        self.stopped_at: str | None = None  # the last job read, if it gave up before the oldest

    def among(self, job_ids: Iterator[str]) -> Iterator[str]:
        """Return the jobs that have every word. A whole id is returned unchecked, however old."""
        if JOB_ID.fullmatch(self._wanted):
            return iter([self._wanted])
        return self._having_words(job_ids) if self._words else job_ids

    def _having_words(self, job_ids: Iterator[str]) -> Iterator[str]:
        some: list[str] = []
        jobs = characters = 0
        while some := some + list(islice(job_ids, JOBS_PER_READ - len(some))):
            found = self._store.searchable(some)
            for job_id, (request, metadata, text) in zip(some, found, strict=False):
                jobs, characters = jobs + 1, characters + len(request) + len(text)
                if self._matches([job_id, text], request, metadata):
                    yield job_id
                if jobs >= MAX_JOBS_READ or characters >= MAX_CHARACTERS_READ:
                    self.stopped_at = job_id
                    return
            some = some[len(found) :]

    def _matches(self, texts: list[str], request: str, metadata: str) -> bool:
        # The request's values only, or "seed" would find every job.
        texts += [*_strings(request), metadata, *_strings(metadata)]
        whole = "\n".join(texts).casefold()
        return all(word in whole for word in self._words)


def _strings(stored: str) -> list[str]:
    """Return the strings of compact JSON that are values and not names."""
    literals = re.findall(r'("(?:[^"\\]++|\\.)*+")(:?)', stored)
    return list(json.loads(f"[{','.join(text for text, is_name in literals if not is_name)}]"))
