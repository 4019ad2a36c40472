"""All of a worker's jobs on one event loop, and whether the engine is fit to be given more."""

import asyncio
import logging
from collections.abc import Callable, Hashable
from typing import Any

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Model, Offer
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.tasks.monitoring.readiness import Trouble
from tokenspool.workers.engine.results import Failure, Interruption, Report
from tokenspool.workers.engine.sampling.grammar import GrammarError
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.outside.embedding import AttachedEmbedding
from tokenspool.workers.outside.errors import EngineError, OverloadedError, is_failure
from tokenspool.workers.outside.health import RETRY_EVERY, Health
from tokenspool.workers.outside.images import EngineImage, ImagePrompts
from tokenspool.workers.outside.job import AttachedJob
from tokenspool.workers.serving.source import Sink

log = logging.getLogger(__name__)

WATCH_EVERY = 0.25
# While others get tokens, a silent job is most likely waiting its turn inside the engine.
MAX_TIMEOUTS_PER_JOB = 10

Job = AttachedJob | AttachedEmbedding


class AttachedSource:
    def __init__(
        self,
        health: Health,
        model: Model,
        offer: Offer,
        vocabulary: Vocabulary,
        token_bytes: TokenBytes,
        facts: dict[str, Any],
        image_prompts: ImagePrompts | None = None,
    ):
        self.model, self.offer, self.slots = model, offer, health.slots
        self._health = health
        self._vocabulary = vocabulary
        self._token_bytes = token_bytes
        self._facts = facts
        self._image_prompts = image_prompts
        self._loop = asyncio.new_event_loop()
        self._running: dict[Hashable, tuple[Job, asyncio.Task[None]]] = {}
        self._results: list[Report] = []
        self._was_heard = False  # whether a job that has since left heard from the engine
        # How many jobs the engine first turned away and later took. While this rises, the engine is
        # making progress, so other jobs that it turns away keep waiting.
        self._admitted_late = 0
        self._sink: Sink

    def prepare(
        self,
        key: Hashable,
        spec: JobSpec,
        logged: list[int],
        priority: int,
        crashes: int = 0,
        read_image: Callable[[str], bytes] | None = None,
    ) -> Job:
        identity = self.model.identity
        if spec.kind == "embed":
            return AttachedEmbedding(key, spec, identity.dimensions, crashes)
        images: list[EngineImage] = []
        if read_image and self._image_prompts:
            spec, images = self._image_prompts.prepare(spec, read_image)
        return AttachedJob(key, spec, self._vocabulary, identity.eos_ids, logged, crashes, images)

    def token_bytes(self, token_id: int) -> bytes:
        return self._token_bytes(token_id)

    def report(self) -> dict[str, Any]:
        return self._facts

    @property
    def trouble(self) -> Trouble | None:
        return self._health.trouble

    def prompt_progress(self) -> dict[Any, tuple[int, int]]:
        jobs = [job for job, _ in list(self._running.values()) if isinstance(job, AttachedJob)]
        return {job.key: progress for job in jobs if (progress := job.prompt_progress)}

    def add(self, prepared: Job) -> None:
        self._loop.call_soon_threadsafe(self._start, prepared)

    def remove(self, key: Hashable) -> None:
        self._loop.call_soon_threadsafe(self._stop, key)

    def run(self, sink: Sink) -> None:
        self._sink = sink
        watchers = self._health.watch(sink.set_capacity), self._watch_silence()
        self._loop.run_until_complete(asyncio.gather(*map(self._loop.create_task, watchers)))

    def _start(self, job: Job) -> None:
        if job.fault:
            self._emit(Failure(job.key, job.fault))
        elif not self._health.is_ready:
            self._emit(Interruption(job.key))
        else:
            self._running[job.key] = job, self._loop.create_task(self._serve(job))

    def _stop(self, key: Hashable) -> None:
        if running := self._running.pop(key, None):
            running[1].cancel()

    def _emit(self, result: Report) -> None:
        if not self._results:
            self._loop.call_soon(self._deliver)
        self._results.append(result)

    def _deliver(self) -> None:
        """Deliver together what one turn of the loop has read."""
        results, self._results = self._results, []
        self._sink.deliver(results)

    async def _serve(self, job: Job) -> None:
        try:
            if outage := await self._run_with_retries(job):
                self._health.note_outage(outage, len(self._running))
                self._emit(Interruption(job.key, is_crash=job.is_aboard))
            else:
                self._health.note_finished()
        except EngineError as error:
            verb = "failed on it" if is_failure(error) else "refused it"
            tries = f", {error.max_tries} times in a row" * (error.max_tries > 1)
            self._emit(Failure(job.key, f"{self.offer.engine} {verb}{tries}: {error}"))
        except GrammarError as error:
            self._emit(Failure(job.key, str(error)))
        except Exception as error:
            log.exception("An answer of %s was not understood", self.offer.engine)
            self._emit(Failure(job.key, f"the engine's answer was not understood: {error!r:.200}"))
        finally:
            self._running.pop(job.key, None)
            self._was_heard |= job.is_heard

    async def _run_with_retries(self, job: Job) -> EngineError | None:
        """Run a job to its end. Return an error that is the engine's, and raise the job's own.

        A probe, which is a request for one token, tells the two apart: while probes pass, an error
        is the job's. Once one fails, the job goes back to the store, which alone counts crashes.
        """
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

    async def _watch_silence(self) -> None:
        """Hand back the jobs of an engine that hangs. Counting ticks leaves out our own freezes."""
        silent, timeout_of = 0.0, self._timeout_of
        while True:
            await asyncio.sleep(WATCH_EVERY)
            jobs = [job for job, _ in self._running.values()]
            is_heard = self._was_heard or any(job.is_heard for job in jobs)
            self._health.is_streaming, self._was_heard = is_heard, False
            # Silence adds up over jobs, since each may be cancelled before the timeout.
            silent = 0.0 if is_heard else silent + WATCH_EVERY * bool(jobs)
            for job in jobs:
                job.silent_seconds = 0.0 if job.is_heard else job.silent_seconds + WATCH_EVERY
                job.is_heard = False
            if jobs and silent >= (timeout := max(map(timeout_of, jobs))):
                hang = EngineError(f"it has sent nothing for {timeout:g} s (--step-timeout)")
                self._health.note_outage(hang)
                silent = 0.0
            else:
                jobs = [j for j in jobs if j.silent_seconds >= MAX_TIMEOUTS_PER_JOB * timeout_of(j)]
            for job in jobs:
                self._stop(job.key)
                self._emit(Interruption(job.key, is_crash=job.is_aboard))

    def _timeout_of(self, job: Job) -> float:
        """Return the silence that counts as a hang. It doubles, so a long prompt gets through."""
        return float(self._health.timeout * 2**job.crashes)
