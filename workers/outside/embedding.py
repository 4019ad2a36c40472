"""One embedding job on an outside engine, through the `/v1/embeddings` that both engines have."""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable

import numpy as np

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.results import Vectors
from tokenspool.workers.outside.engines.interface import OutsideEngine
from tokenspool.workers.outside.errors import EngineError

# Requests are kept small, since an engine is silent until one ends, and a takeover repeats it.
MAX_INPUTS_PER_REQUEST = 128
MAX_TOKENS_PER_REQUEST = 8192


class AttachedEmbedding:
    def __init__(self, key: Hashable, spec: JobSpec, dimensions: int, crashes: int = 0):
        self.key = key
        self.fault: str | None = None
        self.progress = 0
        self.is_heard = self.is_aboard = False
        self.silent_seconds = 0.0
        self.crashes = crashes
        self._inputs = deque(spec.inputs)  # that have no vector yet, longest first
        self._dimensions = dimensions
        self._scope = spec.cache_scope

    async def run(
        self,
        engine: OutsideEngine,
        emit: Callable[[Vectors], None],
        confirm: Callable[[], Awaitable[None]],
    ) -> None:
        """Embed to the job's end. After an `EngineError`, it may be called again."""
        while inputs := self._inputs:
            fitting = max(1, MAX_TOKENS_PER_REQUEST // len(inputs[0]))
            count = min(len(inputs), fitting, MAX_INPUTS_PER_REQUEST)
            await confirm()
            self.is_aboard = True
            vectors = await engine.embed([inputs[index] for index in range(count)], self._scope)
            self.is_heard = True
            if [len(each) for each in vectors] != [4 * self._dimensions] * count:
                raise EngineError(f"it did not make {count} vectors of {self._dimensions} numbers")
            if not np.isfinite(np.frombuffer(b"".join(vectors), "<f4")).all():
                raise EngineError("it made a vector that is not finite")
            for _ in vectors:
                inputs.popleft()
            self.progress += count
            emit(Vectors(self.key, vectors, is_last=not inputs))
