"""Telling a job that an engine cannot take from an engine that can take none.

A probe, a request for one token, is the control. A job is blamed only for what happens to it again
and again while the probes pass.
"""

import asyncio
from collections.abc import Callable

from tokenspool.workers.engine.results import Report
from tokenspool.workers.outside.embedding import AttachedEmbedding
from tokenspool.workers.outside.errors import (
    BrokenStreamError,
    EngineAwayError,
    EngineError,
    InternalError,
    MisconfiguredError,
    OverloadedError,
    PoolFullError,
    RefusedError,
    UnavailableError,
    WentDownError,
)
from tokenspool.workers.outside.health import RETRY_EVERY, Health
from tokenspool.workers.outside.job import AttachedJob

Job = AttachedJob | AttachedEmbedding

# With the default --step-timeout they take 90 s, which outlasts a limit by the minute.
MAX_REFUSALS_PER_JOB = 12
# An engine that passes so many in a row does not fail at random.
PROBES_OF_A_STEADY_ENGINE = 8
MAX_DOUBLINGS = 3
MAX_REMEMBERED_JOBS = 4096


class Blame:
    def __init__(self, health: Health):
        self._health = health
        # How often the engine hung or went down with a job, by its fingerprint.
        self._setbacks: dict[int, int] = {}

    def timeout_of(self, job: Job) -> float:
        """Return the silence that counts as a hang. It doubles, so a long prompt gets through."""
        return float(self._health.timeout * 2 ** min(job.setbacks, MAX_DOUBLINGS))

    def note_setback(self, job: Job) -> bool:
        """Note that the engine hung or went down with a job. Return whether that is a strike."""
        if job.has_advanced or not job.was_sent:
            return False
        self._setbacks[job.fingerprint] = job.setbacks + 1
        if len(self._setbacks) > MAX_REMEMBERED_JOBS:
            del self._setbacks[next(iter(self._setbacks))]
        return job.setbacks > 0

    async def run(self, job: Job, emit: Callable[[Report], None]) -> None:
        """Run a job, and ask again after errors that a probe does not get.

        An `UnavailableError` is the engine's fault, and any other the job's.
        """
        # Only another setback puts it back, so one failed probe clears the job.
        job.setbacks = self._setbacks.pop(job.fingerprint, 0)
        if job.setbacks:
            await self._prove_steady(job)
        await self._run(job, emit)

    async def _prove_steady(self, job: Job) -> None:
        try:
            for _ in range(PROBES_OF_A_STEADY_ENGINE):
                await self._health.check()
                job.is_heard = True
        except EngineError as error:
            raise EngineAwayError(str(error)) from error

    async def _run(self, job: Job, emit: Callable[[Report], None]) -> None:
        health, failed_at = self._health, None
        refusals, lapses, was_refused = 0, health.lapses, False

        def emit_after_refusal(output: Report) -> None:
            nonlocal was_refused
            # It was refused and then taken, so other jobs' refusals may pass too.
            health.lapses, was_refused = health.lapses + was_refused, False
            emit(output)

        while True:
            try:
                sink = emit_after_refusal if was_refused else emit
                return await job.run(health.engine, sink, health.confirm)
            except InternalError as error:
                await self._probe(job, error)
                if failed_at == job.progress:
                    raise
                failed_at = job.progress
            except (BrokenStreamError, PoolFullError):
                raise
            except UnavailableError as error:
                if job.has_advanced or (isinstance(error, EngineAwayError) and not health.is_ready):
                    raise
                await self._probe(job, error)
                refusals = refusals + 1 if lapses == health.lapses else 1
                lapses, was_refused = health.lapses, True
                if refusals == MAX_REFUSALS_PER_JOB:
                    message = f"{error}, {refusals} times in a row, while it took other requests"
                    raise RefusedError(message) from error
                await asyncio.sleep(min(RETRY_EVERY * 2 ** (refusals - 1), health.timeout / 4))

    async def _probe(self, job: Job, error: EngineError) -> None:
        """Raise an `UnavailableError` unless the engine works for others after a job's error."""
        said = f"it failed ({error})" if isinstance(error, InternalError) else str(error)
        try:
            await self._health.check()
        except EngineError as probes:
            if isinstance(error, InternalError) and error.was_running:
                raise BrokenStreamError(said) from error
            if isinstance(probes, OverloadedError):
                raise OverloadedError(said) from error
            is_unseen = isinstance(error, EngineAwayError | MisconfiguredError)
            raise (EngineAwayError if is_unseen else WentDownError)(said) from error
        job.is_heard = True
