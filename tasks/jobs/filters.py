"""Which jobs a list is of."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenspool.tasks.jobs.job import STATUSES, Job, Status
from tokenspool.tasks.jobs.spec import Priority
from tokenspool.tasks.jobs.words import Search


@dataclass(frozen=True)
class JobFilter:
    """None lets any pass."""

    owner: str | None = None
    statuses: Collection[Status] = STATUSES
    model: str | None = None
    priority: Priority | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    search: Search | None = None

    def allows(self, model: str, priority: Priority, metadata: Mapping[str, Any]) -> bool:
        found = {name: as_text(metadata[name]) for name in self.metadata if name in metadata}
        return (
            self.model in (None, model)
            and self.priority in (None, priority)
            and found == self.metadata
        )

    def allows_job(self, job: Job) -> bool:
        """Check all but the search."""
        is_listed = self.owner in (None, job.owner) and job.status in self.statuses
        return is_listed and self.allows(job.model, job.priority, job.metadata)


EVERY_JOB = JobFilter()


def as_text(value: Any) -> str:
    """Write a value of metadata as a filter names it."""
    return value if isinstance(value, str) else json.dumps(value)
