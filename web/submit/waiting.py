"""Reading a job once it has ended, for a client that would rather wait than poll."""

from tokenspool.tasks.jobs.job import Job
from tokenspool.web.access.callers import find_job
from tokenspool.web.request import query
from tokenspool.web.services import services
from tokenspool.web.submit.streams import admit_reader

MAX_WAIT_SECONDS = 3600


def await_job(job_id: str) -> Job:
    """Return the caller's job at its end, or as it is after the query's `wait` seconds."""
    seconds = query.seconds("wait", MAX_WAIT_SECONDS)
    if seconds and find_job(job_id).is_open:
        relay, hangup = services().relay, admit_reader()
        for _ in relay.follow([job_id], hangup=hangup, seconds=seconds, ends_only=True):
            pass
    return find_job(job_id)
