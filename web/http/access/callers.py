"""Who is asking, and which jobs are theirs to see."""

from dataclasses import dataclass

from flask import g

from tokenspool.tasks.jobs.job import JOB_ID, Job
from tokenspool.tasks.jobs.spec import Priority
from tokenspool.tasks.keys.store import ApiKey
from tokenspool.web.http.request.errors import ApiError, quoted
from tokenspool.web.http.services import services


@dataclass(frozen=True)
class Caller:
    owner: str = ""
    sees_all: bool = True
    max_open: int | None = None
    highest_priority: Priority = "high"
    by_token: bool = False  # which opens only one job's stream, or only its cancel

    @classmethod
    def of(cls, key: ApiKey) -> "Caller":
        return Caller(key.id, key.admin, key.max_jobs, key.highest_priority)

    def sees(self, owner: str) -> bool:
        return self.sees_all or owner == self.owner


def caller() -> Caller:
    found: Caller = g.get("caller", Caller())
    return found


def require_admin(action: str = "change the models") -> None:
    if not caller().sees_all:
        raise ApiError(403, "admin_required", f"Only an admin key may {action}.")


def no_such_job(job_id: str) -> ApiError:
    message = f"There is no job {quoted(job_id)}. It may have expired or been deleted."
    return ApiError(404, "job_not_found", message)


def find_job(job_id: str) -> Job:
    """Return the caller's job, or raise a 404. Another's job is as absent as one that never was."""
    job = services().store.get(job_id) if JOB_ID.fullmatch(job_id) else None
    if not job or not caller().sees(job.owner):
        raise no_such_job(job_id)
    return job
