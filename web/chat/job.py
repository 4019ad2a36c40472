"""The job of a planned turn, for the dialects that make one job of a request."""

from collections.abc import Container
from typing import Any

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec, Priority
from tokenspool.web.chat.turn.plan import Turn
from tokenspool.web.http.request.fields import JobOptions
from tokenspool.web.submit.specs import NOT_ECHOED, resolved_fields


def job_of(
    turn: Turn,
    spec: JobSpec,
    asked: JobOptions,
    body: dict[str, Any],
    retention: float,
    priority: Priority | None,
    unechoed: Container[str] = (),
) -> NewJob:
    """Make it. Its request shows the body's known fields, and what the defaults came to."""
    known = type(asked).model_fields.keys() - NOT_ECHOED
    echo = {k: v for k, v in body.items() if v is not None and k in known and k not in unechoed}
    return NewJob(
        spec,
        retention,
        request=turn.images.without_data(echo) | resolved_fields(spec),
        images=turn.images.files,
        metadata=asked.metadata or {},
        priority=priority or "normal",
        timeout=asked.timeout,
        view=turn.view,
    )
