"""Whether an engine takes jobs, and how many. After any outage it must prove itself again."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from tokenspool.errors import StartError
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.monitoring.readiness import Trouble
from tokenspool.workers.engine.results import Logprobs
from tokenspool.workers.outside.engines.interface import Continuation, OutsideEngine, Status
from tokenspool.workers.outside.errors import EngineError, OverloadedError, RefusedError

log = logging.getLogger(__name__)

CHECK_EVERY = 1.0
RETRY_EVERY = 0.25
# After an overload, a slot comes back with each finished job, and after this many checks.
CHECKS_PER_SLOT = 10


class Health:
    def __init__(
        self,
        engine: OutsideEngine,
        status: Status,
        slots: int,
        timeout: float,
        embeds: bool = False,
    ):
        """`status` is what the worker offers, and `timeout` the silence that counts as a hang."""
        self.engine = engine
        self.slots = self._limit = slots
        self.timeout = timeout
        self.is_streaming = False
        self._status = status
        self._trial = embed_one_token if embeds else make_one_token
        self._outage = asyncio.Event()
        self.trouble: Trouble | None = None
        self._probing, self._confirming = asyncio.Lock(), asyncio.Lock()
        self._confirmed_at = 0.0
        self._set_capacity: Callable[[int], None]

    @property
    def is_ready(self) -> bool:
        return not self._outage.is_set()

    def note_outage(self, error: EngineError, running: int = 0) -> None:
        """Stop taking jobs. If the engine is overloaded, `running` is how many were too many."""
        if self.is_ready:
            self.trouble = engine_trouble(self.engine, error)
            log.warning("Not ready, since %s takes no jobs: %s", self.engine.name, error)
            is_too_many = running and isinstance(error, OverloadedError)
            self._limit = max(1, running // 2) if is_too_many else self.slots
            self._outage.set()
            self._set_capacity(0)

    def note_finished(self) -> None:
        if self._limit < self.slots and self.is_ready:
            self._limit += 1
            self._set_capacity(self._limit)

    async def passes_probe(self) -> bool:
        """Tell whether the engine can make a token, or a vector."""
        # One at a time, so that one failed probe answers for all the jobs that wait.
        async with self._probing:
            with contextlib.suppress(EngineError):
                if self.is_ready:
                    await self._probe()
                    return True
        return False

    async def confirm(self) -> None:
        """Raise unless the engine still serves the model that we offer.

        It may have been replaced between two requests. Callers that wait together share a call.
        """
        asked_at = time.monotonic()
        async with self._confirming:
            if self._confirmed_at < asked_at:
                began_at = time.monotonic()
                try:
                    await self._check_status(quick=True)
                except (EngineError, StartError) as error:
                    kind = OverloadedError if isinstance(error, OverloadedError) else EngineError
                    raise kind(str(error), hits_all=True) from error
                self._confirmed_at = began_at

    async def watch(self, set_capacity: Callable[[int], None]) -> None:
        """Run for ever, unless the engine turns out to serve something else."""
        self._set_capacity = set_capacity
        while True:
            await self._until_outage()
            await self._until_recovery()
            log.info("Ready again, for %d jobs at a time", self._limit)
            self.trouble = None
            self._outage.clear()
            set_capacity(self._limit)

    async def _until_outage(self) -> None:
        checks = 0
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._outage.wait(), CHECK_EVERY)
                return
            if (checks := checks + 1) % CHECKS_PER_SLOT == 0:
                self.note_finished()
            if not self.is_streaming:
                try:
                    await self._check_status()
                except EngineError as error:
                    self.note_outage(error)

    async def _until_recovery(self) -> None:
        reasons = set()
        while True:
            await asyncio.sleep(RETRY_EVERY)
            try:
                await self._check_status()
                return await self._probe()
            except EngineError as error:
                self.trouble = engine_trouble(self.engine, error)
                if not isinstance(error, OverloadedError):
                    self._limit = self.slots
                if type(error) not in reasons:
                    log.warning("Waiting for %s: %s", self.engine.name, error)
                reasons.add(type(error))

    async def _probe(self) -> None:
        async with answering(self.timeout):
            await self._trial(self.engine)

    async def _check_status(self, quick: bool = False) -> None:
        async with answering(self.timeout):
            served, context_length = await self.engine.status(quick)
        offered = self._status
        if served != offered.served:
            change = f"now serves {served}, not {offered.served}"
        elif context_length < offered.context_length:
            change = f"now has a context of {context_length}, not {offered.context_length}"
        else:
            return
        self._set_capacity(0)
        raise StartError(f"{self.engine.name} {change}; start the worker again to serve that")


def engine_trouble(engine: OutsideEngine, error: EngineError) -> Trouble:
    return Trouble(f"its engine, {engine.name}, takes no jobs", str(error))


@contextlib.asynccontextmanager
async def answering(seconds: float) -> AsyncIterator[None]:
    """Turn silence, and answers of the wrong shape, into an `EngineError`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise EngineError(f"no answer in {seconds:g} s (--step-timeout)") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise RefusedError(
            f"its answer is not understood ({error!r:.100}); check --engine and its version"
        ) from error


async def make_one_token(engine: OutsideEngine) -> None:
    await engine.generate(Continuation(JobSpec([0], 1), [], []), _OneToken())


async def embed_one_token(engine: OutsideEngine) -> bytes:
    [vector] = await engine.embed([[0]], "")
    return vector


class _OneToken:
    is_heard = False
    cached_tokens = 0
    prompt_progress: tuple[int, int] | None = None
    prompt_logprobs: list[Logprobs] | None = None

    def take(self, token: int, logprobs: Logprobs | None) -> bool:
        return False
