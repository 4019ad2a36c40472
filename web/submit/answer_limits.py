"""The most that one request's answer may hold, which is checked before its jobs are stored."""

from collections.abc import Sequence
from dataclasses import replace

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.web.http.request.errors import ApiError, invalid

MAX_ANSWER_TOKENS = 20_000_000
MAX_ANSWER_LOGPROBS = 5_000_000
# The limit for one prompt's logprobs, which are stored and read as one value.
MAX_PROMPT_LOGPROBS = 1_000_000


def within_answer_limits(jobs: Sequence[NewJob], tokens_left: int | None = None) -> list[NewJob]:
    """Return one request's jobs, or raise a 400 if their answer could be too large.

    Jobs that name no `max_tokens` share what the limits allow, as they would a short context.
    One limit is what a budget has left, for their prompts too.
    """
    scored = [_width(job.spec) * len(job.spec.prompt) * job.spec.prompt_logprobs for job in jobs]
    if max(scored) > MAX_PROMPT_LOGPROBS:
        raise _too_large("logprobs", max(scored), MAX_PROMPT_LOGPROBS, "logprobs for one prompt")
    widths = sum(_width(job.spec) for job in jobs)
    share = MAX_ANSWER_TOKENS // len(jobs)
    if tokens_left is not None:
        share = min(share, (tokens_left - sum(len(job.spec.prompt) for job in jobs)) // len(jobs))
    if widths:
        share = min(share, (MAX_ANSWER_LOGPROBS - sum(scored)) // widths)
    jobs = [_shortened(job, share) if job.spec.is_open_ended else job for job in jobs]
    if (tokens := sum(job.spec.max_tokens for job in jobs)) > MAX_ANSWER_TOKENS:
        raise _too_large("max_tokens", tokens, MAX_ANSWER_TOKENS, "tokens")
    logprobs = sum(scored) + sum(_width(job.spec) * job.spec.max_tokens for job in jobs)
    if logprobs > MAX_ANSWER_LOGPROBS:
        raise _too_large("logprobs", logprobs, MAX_ANSWER_LOGPROBS, "logprobs")
    return jobs


def _width(spec: JobSpec) -> int:
    """Count the logprobs that come with each token: its own, and its alternatives'."""
    return 0 if spec.logprobs is None else 1 + spec.logprobs


def _shortened(job: NewJob, share: int) -> NewJob:
    if (most := max(share, job.spec.min_tokens, 1)) >= job.spec.max_tokens:
        return job
    spec = replace(job.spec, max_tokens=most)
    return replace(job, spec=spec, request=job.request | {"max_tokens": most})


def _too_large(param: str, count: int, limit: int, what: str) -> ApiError:
    message = (
        f"The answer could hold {count:,} {what}, and the limit is {limit:,}. Ask for fewer"
        " tokens, choices or alternatives, or split the request."
    )
    return invalid(param, message, "answer_too_large")
