"""Reading a job once it has ended, for a client that would rather wait than poll."""

from contextlib import closing
from typing import Annotated

from pydantic import BeforeValidator, Field

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.job import OPEN, Job
from tokenspool.web.http.access.callers import find_job
from tokenspool.web.http.request.fields import as_seconds
from tokenspool.web.http.services import services
from tokenspool.web.submit.streams import admit_reader

MAX_WAIT_SECONDS = 3600
Wait = Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS), BeforeValidator(as_seconds)]


def await_job(job_id: str, seconds: float) -> Job:
    """Return the caller's job at its end, or as it is after so many seconds."""
    if seconds and find_job(job_id).is_open:
        relay, hangup = services().relay, admit_reader()
        with closing(
            relay.await_ends([job_id], hangup=hangup, resumable=True, seconds=seconds)
        ) as ends:
            any(heard and not _is_open(job_id) for heard in ends)
    return find_job(job_id)


def _is_open(job_id: str) -> bool:
    try:
        [progress] = services().store.progress([job_id])
    except RedisAwayError:
        return True  # The relay looks again after the outage.
    return progress is not None and progress.status in OPEN
