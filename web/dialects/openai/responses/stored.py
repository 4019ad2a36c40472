"""Finding a response, and showing it as it stands."""

from typing import cast

from tokenspool.tasks.jobs.events import End
from tokenspool.tasks.jobs.job import JOB_ID, Job
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import is_response
from tokenspool.web.dialects.openai.responses.wire import Replay, ResponseJson
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.errors import ApiError, quoted


def no_such_response(response_id: str, param: str | None = None) -> ApiError:
    message = f"There is no response {quoted(response_id)}. It may have expired or been deleted."
    return ApiError(404, f"{'previous_' if param else ''}response_not_found", message, param)


def find_response(response_id: str, store: Store, caller: Caller, param: str | None = None) -> Job:
    job_id = response_id.replace("resp_", "job_", 1) if response_id.startswith("resp_") else ""
    job = store.get(job_id) if JOB_ID.fullmatch(job_id) else None
    is_stored = job and is_response(job.view) and job.view["shown"]["store"]
    if not job or not is_stored or not caller.sees(job.owner):
        raise no_such_response(response_id, param)
    return job


def show_stored(job: Job, store: Store) -> ResponseJson:
    replay = Replay(job.id, job.view)
    for event in store.answer_events(job):
        if isinstance(event, End):
            last = replay.end(event, job.finished_at or store.finished_at(job.id))[-1]
            return cast(ResponseJson, last["response"])
        replay.token(event)
    if not job.is_open:
        raise no_such_response(replay.id)
    return replay.response("in_progress" if job.started_at else "queued")
