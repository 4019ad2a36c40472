"""What the store keeps for tracing: where a job came from, and an account of it once it has ended.

Workers know nothing of traces. The account has every attempt, even one whose worker was killed.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from pydantic_core import from_json

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import is_turn
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import compact

SAMPLING = ("max_tokens", "temperature", "top_p")


class Origin(NamedTuple):
    """The request that made a job or a batch."""

    request_id: str
    context: dict[str, str]  # its span as W3C's headers, or none if it is not traced

    def mark(self, jobs: Iterable[NewJob], batch_id: str = "") -> None:
        for job in jobs:
            job.request_id = self.request_id
            if self.context:
                names = SAMPLING if job.spec.kind == "generate" else ()
                sampling = {name: getattr(job.spec, name) for name in names}
                job.trace = compact([*self, batch_id, is_turn(job.view), sampling])


UNKNOWN = Origin("", {})


class TracedAttempt(NamedTuple):
    """Its times are in milliseconds."""

    number: int
    worker: str
    started: int
    first_token: int  # 0 if it made none
    ended: int
    tokens: int
    outcome: str


class TracedJob(NamedTuple):
    """An ended job, without any of its text."""

    id: str
    kind: str
    model: str
    status: str
    finish_reason: str
    error_code: str
    created: int
    ended: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    attempts: list[TracedAttempt]
    origin: Origin
    batch_id: str
    is_chat: bool
    sampling: dict[str, Any]

    @classmethod
    def load(cls, account: str) -> Self:
        """Parse what `account_for` in transitions.lua has written."""
        summary, trace, history, model = account.split("\t", 3)
        job_id, kind, status, reason, code, *numbers = summary.split(" ")
        created, ended, prompt, tokens, cached, count = map(int, numbers)
        lines = history.splitlines()
        attempts = [_attempt(*each) for each in enumerate(lines, count - len(lines) + 1)]
        request_id, context, *more = from_json(trace)
        what = (job_id, kind, model, status, reason, code, created, ended, prompt, tokens, cached)
        return cls(*what, attempts, Origin(request_id, context), *more)


def take_traced_jobs(redis: RedisClient, most: int) -> list[TracedJob]:
    """Take the accounts of some ended jobs. No other process gets them."""
    return list(map(TracedJob.load, redis.call("LPOP", key("traces"), most) or ()))


def _attempt(number: int, line: str) -> TracedAttempt:
    worker, started, before, ended, after, outcome, first_token = line.split(" ")
    times = int(started), int(first_token or 0), int(ended)
    return TracedAttempt(number, worker, *times, int(after) - int(before), outcome)
