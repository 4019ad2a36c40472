"""The jobs that an OpenAI request makes, and the ids and times that are shown for them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tokenspool.tasks.images.limits import MAX_IMAGES_TIMES_CHOICES
from tokenspool.tasks.jobs.job import UNSTORED_SECONDS, NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.view import OpenAiView
from tokenspool.web.chat.media import SentImages
from tokenspool.web.dialects.openai.fields import OpenAiRequest
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.services import Services
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.intake import retention_of
from tokenspool.web.submit.specs import NOT_ECHOED, resolved_fields

MAX_REQUEST_CHARACTERS = 128 * 2**20
# As Python's integers, token ids take ten times the memory of their text.
MAX_PROMPT_TOKENS = 5_000_000
# Turns a body into its queue's name and its jobs. It needs no HTTP request, so batches call it too.
Prepare = Callable[[dict[str, Any], Services, Caller], tuple[str, list[NewJob]]]


@dataclass(frozen=True)
class JobFactory:
    """Makes the jobs of a validated request, for the model that it names."""

    asked: OpenAiRequest
    body: dict[str, Any]
    model: ServedModel
    retention: float

    @classmethod
    def of(cls, asked: OpenAiRequest, body: dict[str, Any], services: Services) -> "JobFactory":
        model = services.models.choose(asked.model)
        retention = retention_of(asked.retention, services.settings)
        if asked.store is False:
            retention = min(retention, UNSTORED_SECONDS)
        return cls(asked, body, model, retention)

    def jobs(
        self,
        spec: JobSpec,
        view: OpenAiView,
        choices: int = 1,
        images: SentImages | None = None,
        **own: Any,
    ) -> Iterator[NewJob]:
        """Yield a job for each choice. `own` are the fields that differ from the request."""
        known = _echoed(type(self.asked))
        echo = {k: v for k, v in self.body.items() if v is not None and k in known} | own
        echo, files = (images.without_data(echo), images.files) if images else (echo, [])
        if len(files) * choices > MAX_IMAGES_TIMES_CHOICES:
            raise invalid("n", f"n times the images may be at most {MAX_IMAGES_TIMES_CHOICES:,}.")
        for index in range(choices):
            seed = spec.seed + index
            each = replace(spec, seed=seed if seed < 2**64 else seed - 2**64) if index else spec
            own_view = view.copy()
            own_view["choice"] = index
            yield NewJob(
                each,
                self.retention,
                request=echo | resolved_fields(each),
                metadata=self.asked.metadata or {},
                priority=self.asked.asked_priority or "normal",
                timeout=self.asked.timeout,
                view=own_view,
                images=files,
            )


@cache
def _echoed(kind: type[OpenAiRequest]) -> set[str]:
    return kind.model_fields.keys() - NOT_ECHOED


def within_size(jobs: Iterable[NewJob]) -> list[NewJob]:
    """Collect the jobs, or raise a 400 once they are too large in all.

    Each job holds its own copy of the request, so a small body can ask for gigabytes.
    """
    kept: list[NewJob] = []
    size = tokens = 0
    for job in jobs:
        tokens += 0 if job.view.get("choice") else len(job.spec.prompt)
        if tokens > MAX_PROMPT_TOKENS:
            message = f"The request's prompts are over {MAX_PROMPT_TOKENS:,} tokens. Split it."
            raise invalid("prompt", message)
        if kept:
            size += sum(len(str(each)) for each in job.stored_fields().values())
        if size > MAX_REQUEST_CHARACTERS:
            message = (
                f"The request's jobs are over {MAX_REQUEST_CHARACTERS:,} bytes in all. Split it."
            )
            raise invalid("n", message)
        kept.append(job)
    return kept


def created(job_id: str) -> int:
    """Read a job's time from its id, so that every reader shows the same one without Redis."""
    return int(job_id[4:18], 16) // 10**6
