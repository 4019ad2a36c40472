"""What embedding and reranking share: a request's many inputs become one job, within limits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from flask import request

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.job import Job, NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.pacing import paced
from tokenspool.web.http.access.callers import find_job
from tokenspool.web.http.openapi.declarations import Accepted
from tokenspool.web.http.request.errors import beyond_context, invalid
from tokenspool.web.http.services import services
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.foreground import Call, Deferred
from tokenspool.web.submit.intake import accept

T = TypeVar("T")

MAX_INPUTS = 2048
MAX_TOKENS_PER_REQUEST = 2**20
MAX_CHARACTERS_PER_INPUT = 1_000_000
# Texts are tokenized in groups, so that a request beyond the limit is refused early.
CHARACTERS_PER_GROUP = 2**17
# A corpus goes through in many calls, and a day's worth of its results would fill Redis.
ANSWERED_SECONDS = 300
EXCERPTS, EXCERPT_CHARACTERS = 5, 200


def check_count(param: str, given: list[Any]) -> None:
    if len(given) > MAX_INPUTS:
        message = f"{param} has {len(given):,} items, and the limit is {MAX_INPUTS:,}. Split it."
        raise invalid(param, message)


def check_characters(model: ServedModel, param: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS_PER_INPUT:
        limit = f"the limit is {MAX_CHARACTERS_PER_INPUT:,}"
        cause = f"{param} has {len(text):,} characters, and {limit}."
        raise beyond_context(param, model.context_length, cause)


def encode_texts(
    model: ServedModel, param: str, texts: Sequence[str], add_special_tokens: bool = True
) -> Iterator[list[int]]:
    group, size = [], 0
    for index, text in enumerate(texts):
        check_characters(model, f"{param}[{index}]", text)
        group.append(text)
        if (size := size + len(text)) >= CHARACTERS_PER_GROUP or index + 1 == len(texts):
            yield from model.encode_all(group, add_special_tokens)
            group, size = [], 0


def collect(param: str, inputs: Iterable[tuple[list[int], bool]]) -> tuple[list[list[int]], int]:
    """Take each input's tokens, and whether it was cut. Return them, and how many were."""
    kept, total, cut = [], 0, 0
    for tokens, is_cut in paced(inputs):
        if (total := total + len(tokens)) > MAX_TOKENS_PER_REQUEST:
            message = f"The inputs have over {MAX_TOKENS_PER_REQUEST:,} tokens. Send fewer at once."
            raise invalid(param, message, "max_tokens_per_request")
        kept.append(tokens)
        cut += is_cut
    return kept, cut


def longest_first(inputs: Sequence[list[int]]) -> tuple[JobSpec, list[int]]:
    """Make the job's spec, and return each input's place in it.

    Neighbours of nearly one length share a forward pass with no padding.
    """
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    places = sorted(range(len(order)), key=order.__getitem__)
    return JobSpec.of_inputs([inputs[index] for index in order]), places


def excerpts(inputs: Sequence[object]) -> list[str]:
    """Return the starts of the first inputs that are texts. The job keeps the rest as tokens."""
    return [each[:EXCERPT_CHARACTERS] for each in inputs[:EXCERPTS] if isinstance(each, str)]


def count_done(job: Job, total: int, store: Store) -> int:
    return total if job.status == "completed" else job.attempts and store.vectors.count(job.id)


def briefly_kept(job: NewJob, body: dict[str, Any]) -> NewJob:
    """Shorten the retention of a job whose client waits for it, unless that may come back."""
    if body.get("retention") or body.get("webhook_url") or request.headers.get("Idempotency-Key"):
        return job
    return replace(job, retention=min(job.retention, ANSWERED_SECONDS))


def answer_or_accept(
    queue: str, job: NewJob, body: dict[str, Any], show: Callable[[Job, Store], T], path: str
) -> Deferred[T] | Accepted[T]:
    """Wait for the job, or with `background` only store it. It is read again below `path`."""
    store = services().store
    if not body.get("background"):
        call = Call(queue, [briefly_kept(job, body)], body)
        return call.answer(lambda jobs: show(jobs[0], store))
    [job_id] = accept(queue, [job], body).ids
    try:
        shown = show(find_job(job_id), store)
    except RedisAwayError:
        # It was stored, so it is accepted, whatever has happened since.
        shown = show(job.as_submitted(job_id, body.get("model") or ""), store)
    return shown, 202, {"Location": f"{path}/{job_id}", "X-Job-Id": job_id}
