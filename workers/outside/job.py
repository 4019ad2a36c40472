"""One job on an outside engine: ask for the rest, check each token, and ask again until it ends.

An engine's own grammar starts at the root, so it cannot go on from the middle. There the engine
runs freely, and a token that does not fit is drawn again under the mask.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.completion import Completion
from tokenspool.workers.engine.results import Logprobs, Output
from tokenspool.workers.engine.sampling.grammar import Grammar
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.outside.engines.interface import Continuation, OutsideEngine
from tokenspool.workers.outside.errors import EngineError, RefusedError
from tokenspool.workers.outside.images import EngineImage

# All streams share one loop. A grammar that holds it for longer has its work moved to a thread.
MAX_CHECK_SECONDS = 0.02


class AttachedJob:
    def __init__(
        self,
        key: Hashable,
        spec: JobSpec,
        vocabulary: Vocabulary,
        eos_ids: list[int],
        logged: list[int],
        crashes: int = 0,
        images: Sequence[EngineImage] = (),
    ):
        self.key = key
        self._spec, self._images = spec, images
        self._eos_ids = eos_ids
        self._size = vocabulary.size
        self._completion = Completion(spec, vocabulary, eos_ids)
        self._grammar = self._completion.grammar
        self.fault = self._completion.fault
        self.tokens = list(logged)
        for token in logged:
            self._completion.advance(token)
        self.crashes = crashes
        self.is_heard = False
        # Whether the engine has accepted a request of this job, so that a crash counts against it.
        self.is_aboard = False
        self.silent_seconds = 0.0
        self.cached_tokens = 0
        self.prompt_progress: tuple[int, int] | None = None
        self.prompt_logprobs: list[Logprobs] | None = None
        self._is_finished = self._has_misfit = False
        self._emit: Callable[[Output], None]
        # An engine's grammar ends in EOS even where the job may not.
        is_lazy = self._grammar and self._grammar.is_lazy
        self._may_lend_grammar = not (spec.min_tokens or spec.ignore_eos or is_lazy)

    @property
    def progress(self) -> int:
        return len(self.tokens)

    async def run(
        self,
        engine: OutsideEngine,
        emit: Callable[[Output], None],
        confirm: Callable[[], Awaitable[None]],
    ) -> None:
        """Generate to the job's end. After an `EngineError`, it may be called again.

        `confirm` comes before each request, and raises if the engine now serves another model.
        """
        self._emit = emit

        async def before_request() -> None:
            await confirm()
            self.is_aboard = True

        while not self._is_finished:
            before = len(self.tokens)
            request = Continuation(self._spec, list(self.tokens), self._eos_ids, None, self._images)
            if (closing := self._closing_token) is not None:
                await self._close_reasoning(closing, engine, request, before_request)
            elif (
                self._grammar and engine.follows_grammars and self._may_lend_grammar and not before
            ):
                await before_request()
                self._may_lend_grammar = False
                try:
                    await engine.generate(request._replace(grammar=self._spec.grammar), self)
                except RefusedError:
                    continue  # The engine may be set to another grammar backend.
            elif self._grammar and self._grammar.needs_mask:
                await self._make_mask()
                continue
            elif (forced := self._forced_token()) is not None:
                self._has_misfit = False
                self.take(forced, None)
                await asyncio.sleep(0)
            elif self._has_misfit:
                await before_request()
                await self._redraw(engine, request)
            else:
                await before_request()
                await engine.generate(request, self)
            if len(self.tokens) == before and not self._has_misfit:
                raise EngineError("it made no token")

    def take(self, token: int, logprobs: Logprobs | None) -> bool:
        if logprobs is None and self._spec.logprobs is not None:
            raise EngineError("it gave a token without its log probability")
        with self._timed():
            if self._grammar and self._closing_token is None and not self._grammar.allows(token):
                self._has_misfit = True
                return False
            text, reason = self._completion.advance(token)
        self.tokens.append(token)
        self.prompt_progress = None
        held, of_prompt = self._completion.held, self.prompt_logprobs
        self._emit(
            Output(self.key, token, text, held, self.cached_tokens, reason, logprobs, of_prompt)
        )
        self.prompt_logprobs, self._is_finished = None, reason is not None
        return reason is None and self._closing_token is None

    @property
    def _closing_token(self) -> int | None:
        budget = self._completion.budget
        return budget.forced if budget else None

    @property
    def _is_scored(self) -> bool:
        return self._spec.logprobs is not None or self._spec.prompt_logprobs

    async def _close_reasoning(
        self,
        token: int,
        engine: OutsideEngine,
        request: Continuation,
        before_request: Callable[[], Awaitable[None]],
    ) -> None:
        """Write a token for the model. Only its log probability needs the engine."""
        self._has_misfit = False
        if self._is_scored:
            await before_request()
            await engine.draw(request, np.arange(self._size) != token, self)
        else:
            self.take(token, None)
            await asyncio.sleep(0)

    def _forced_token(self) -> int | None:
        """Return the token that the grammar leaves no choice about. It needs no engine."""
        with self._timed():
            return self._grammar.forced_token() if self._grammar and not self._is_scored else None

    def _timed(self) -> AbstractContextManager[None]:
        return _lazy_if_slow(self._grammar) if self._grammar else nullcontext()

    async def _make_mask(self) -> None:
        """Wait for the mask. The next token is then drawn under it."""
        assert self._grammar
        self._grammar.start_mask()
        await asyncio.wrap_future(self._grammar.mask)
        self._has_misfit = True

    async def _redraw(self, engine: OutsideEngine, request: Continuation) -> None:
        assert self._grammar
        if not self._grammar.has_mask:
            await self._make_mask()
        await engine.draw(request, self._grammar.banned(self._size), self)
        if len(self.tokens) == len(request.generated):
            raise EngineError("it drew a token that the grammar bans")
        self._has_misfit = False


@contextmanager
def _lazy_if_slow(grammar: Grammar) -> Iterator[None]:
    started = time.thread_time()
    yield
    grammar.is_lazy |= time.thread_time() - started > MAX_CHECK_SECONDS
