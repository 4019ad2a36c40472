"""Telling a job that an engine cannot take from an engine that can take none.

A probe, a request for one token, is the control. While probes pass, an error is the job's own.
Once one fails, the job goes back to the store, which alone counts crashes.
"""

import asyncio
from collections.abc import Callable

from tokenspool.workers.engine.results import Report
from tokenspool.workers.outside.embedding import AttachedEmbedding
from tokenspool.workers.outside.errors import EngineError, OverloadedError, is_failure
from tokenspool.workers.outside.health import RETRY_EVERY, Health
from tokenspool.workers.outside.job import AttachedJob

Job = AttachedJob | AttachedEmbedding


class Blame:
    def __init__(self, health: Health, emit: Callable[[Report], None]):
        self._health, self._emit = health, emit
        # How many jobs the engine had no room for, and then took. While it rises, others may wait.
        self._admitted_late = 0

    async def run(self, job: Job) -> EngineError | None:
        """Run a job to its end. Return an error that is the engine's, and raise the job's own."""
        health, tries, failed_at, awaits_room = self._health, 0, None, False

        def emit(report: Report) -> None:
            nonlocal awaits_room
            self._admitted_late, awaits_room = self._admitted_late + awaits_room, False
            self._emit(report)

        while True:
            try:
                await job.run(health.engine, emit if awaits_room else self._emit, health.confirm)
                return None
            except EngineError as error:
                job.is_aboard &= is_failure(error)
                if error.hits_all or not await health.passes_probe():
                    return error
                job.is_heard, awaits_room = True, isinstance(error, OverloadedError)
                place = job.progress, awaits_room and self._admitted_late
                tries, failed_at = tries + 1 if place == failed_at else 1, place
                if tries >= error.max_tries:
                    raise
            await asyncio.sleep(min(RETRY_EVERY * 2 ** (tries - 1), health.timeout / 4))
