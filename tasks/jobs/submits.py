"""One request's jobs as the arguments of submit.lua, which stores them all at once.

A script copies and hashes each of its arguments, and Redis serves nobody else meanwhile. So the
fields of a large request are written ahead by plain commands, under keys that expire.
"""

import math
from collections.abc import Sequence
from itertools import chain

from tokenspool.tasks.jobs.footprint import footprint_of
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import PRIORITIES
from tokenspool.tasks.redis.client import Command, RedisClient, key

MAX_SCRIPTED_BYTES = 2**18
STAGED_SECONDS = 600


class Submission:
    def __init__(self, jobs: Sequence[NewJob]):
        self._jobs = jobs
        self._heads: list[list[str | int]] = []
        self._fields: list[list[str | int]] = []  # of each job, unless they are too large
        size = 0
        for job in jobs:
            fields = job.stored_fields()
            texts = [value for value in fields.values() if isinstance(value, str)]
            head = (job.id, PRIORITIES.index(job.priority), math.ceil((job.timeout or 0) * 1000))
            needs = (",".join(job.spec.needs), job.spec.context_needed, len(job.spec.prompt))
            footprint = footprint_of(job.spec, texts, job.vector_bytes)
            self._heads.append([*head, *needs, *footprint, len(fields)])
            if (size := size + sum(map(len, texts))) <= MAX_SCRIPTED_BYTES:
                self._fields.append([*chain.from_iterable(fields.items())])
        self.is_large = size > MAX_SCRIPTED_BYTES

    @property
    def arguments(self) -> list[str | int]:
        """List each job's head, and after it its fields unless those are written ahead."""
        if self.is_large:
            return [*chain.from_iterable(self._heads)]
        return [*chain.from_iterable(map(chain, self._heads, self._fields))]

    def stage(self, redis: RedisClient) -> None:
        commands: list[Command] = []
        size = 0
        for job in self._jobs:
            name, fields = key("unsubmitted", job.id), job.stored_fields()
            commands += [
                # The key has its expiry before it has any text.
                ("HSET", name, "retention", 0),
                ("EXPIRE", name, STAGED_SECONDS),
                ("HSET", name, *chain.from_iterable(fields.items())),
            ]
            size += sum(len(str(value)) for value in fields.values())
            if size > MAX_SCRIPTED_BYTES or job is self._jobs[-1]:
                redis.call_all(commands)
                commands, size = [], 0

    def unstage(self, redis: RedisClient) -> None:
        redis.call("UNLINK", *(key("unsubmitted", job.id) for job in self._jobs))
