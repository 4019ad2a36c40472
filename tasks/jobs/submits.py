"""One request's jobs as the arguments of submit.lua, which stores them all at once.

A function copies and hashes each of its arguments, and Redis serves nobody else meanwhile. So the
fields of a large request are written ahead by plain commands, under keys that expire.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

from tokenspool.tasks.images.store import STAGED_SECONDS
from tokenspool.tasks.jobs.footprint import footprint_of
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.prefixes import hash_prefixes
from tokenspool.tasks.jobs.spec import PRIORITIES
from tokenspool.tasks.redis.client import Command, RedisClient, key

MAX_INLINE_BYTES = 2**18

Arguments = list[str | int]


class CallNote(NamedTuple):
    """By this a client's retry finds the jobs of its call, if the process that held it has died."""

    digest: str = ""  # of the key and the request
    process: str = ""
    may_be_retry: bool = False


@dataclass(frozen=True)
class Admission:
    """Who submits, and within which limits. None is no limit."""

    owner: str = ""
    max_queued: int | None = None
    max_open: int | None = None
    idempotency: str = ""
    fingerprint: str = ""  # of the request, to tell a retry from a key's reuse
    note: CallNote | None = None
    is_unarchived: bool = False  # The archive was asked, and does not have the idempotency key.


class Submission:
    def __init__(self, queue: str, jobs: Sequence[NewJob], admission: Admission):
        self._jobs = jobs
        limits = (-1 if n is None else n for n in (admission.max_queued, admission.max_open))
        who = (
            admission.owner,
            admission.idempotency,
            admission.fingerprint,
            int(admission.is_unarchived),
        )
        digest, process, may_be_retry = admission.note or CallNote()
        note = (digest, process, int(may_be_retry))
        self._request: Arguments = [queue, *who, *limits, *note, len(jobs)]
        self._heads: list[Arguments] = []
        self._fields: list[Arguments] = []  # of each job, unless they are too large
        self.size = 0
        for job in jobs:
            spec, fields = job.spec, job.stored_fields()
            texts = [value for value in fields.values() if isinstance(value, str)]
            timeout = math.ceil((job.timeout or 0) * 1000)
            head = (job.id, spec.kind, PRIORITIES.index(job.priority), timeout)
            needs = (",".join(spec.needs), spec.context_needed, len(spec.prompt))
            images = ",".join(f"{each.digest}:{each.size}" for each in job.images)
            footprint = footprint_of(spec, [*texts, images], job.vector_bytes)
            holds = (int(bool(job.link)), images, hash_prefixes(spec))
            budgeted = job.budgeted or footprint.reserved_tokens
            self._heads.append([*head, *needs, *holds, *footprint, budgeted, len(fields)])
            self.size += sum(map(len, texts))
            if not self.is_large:
                self._fields.append([*chain.from_iterable(fields.items())])

    @property
    def is_large(self) -> bool:
        return self.size > MAX_INLINE_BYTES

    def arguments(self, mode: Literal["whole", "check", "staged"]) -> Arguments:
        jobs = map(chain, self._heads, self._fields) if mode == "whole" else self._heads
        return [mode, *self._request, *chain.from_iterable(jobs)]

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
            if size > MAX_INLINE_BYTES or job is self._jobs[-1]:
                redis.call_all(commands)
                commands, size = [], 0

    def unstage(self, redis: RedisClient) -> None:
        redis.call("UNLINK", *(key("unsubmitted", job.id) for job in self._jobs))
