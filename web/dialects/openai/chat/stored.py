"""Finding the jobs of a stored chat completion."""

import time
from typing import cast

from tokenspool.tasks.jobs.job import JOB_ID, Job
from tokenspool.tasks.jobs.view import ChatView
from tokenspool.web.dialects.openai.chat.wire import ChatChoice
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import ApiError, quoted
from tokenspool.web.http.services import services
from tokenspool.web.submit.foreground import without_request
from tokenspool.web.submit.waiting import await_job


def ended_choices(completion_id: str, seconds: float) -> list[Job]:
    """Return a job for each choice, or raise if they have not all ended within `seconds`."""
    job_id = "job_" + completion_id.removeprefix(ChatChoice.id_prefix)
    first = services().store.get(job_id) if JOB_ID.fullmatch(job_id) else None
    if not (first and caller().sees(first.owner) and _is_stored_chat(first)):
        message = (
            f"There is no chat completion {quoted(completion_id)}. It may have expired, been"
            " deleted or not been stored."
        )
        raise ApiError(404, "chat_completion_not_found", message)
    deadline, jobs = time.monotonic() + seconds, []
    for each in (job_id, *cast(ChatView, first.view).get("other_choices", ())):
        job = await_job(each, max(0, deadline - time.monotonic()))
        if job.is_open:
            message = f"The chat completion is {job.status}. Ask again later, or with wait=SECONDS."
            raise ApiError(409, "not_ended", message, headers={"X-Job-Id": job_id})
        jobs.append(without_request(job))
    return jobs


def _is_stored_chat(job: Job) -> bool:
    """Tell whether the job is the first choice of a chat completion, and knows the others."""
    if job.view.get("kind") != "chat" or job.request.get("store") is False:
        return False
    return bool(job.request.get("n", 1) == 1 or job.view.get("other_choices"))
