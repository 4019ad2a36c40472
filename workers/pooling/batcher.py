"""Choosing which inputs share a forward pass, so that next to none of it is padding."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenspool.workers.engine.results import Failure, Vectors

Encode = Callable[[Sequence[Sequence[int]]], NDArray[np.float32]]

# One step in so many goes to the key that has waited longest, whatever its priority.
STEPS_PER_LENT_TURN = 4


class Embedding(NamedTuple):
    """One job inside the batcher."""

    key: Hashable
    inputs: deque[list[int]]  # the inputs that have no vector yet, longest first
    priority: int = 0
    scope: str = ""  # its API key


class Batcher:
    """Builds each step around one leading job.

    The keys with the most urgent jobs take turns to lead, and so do the most urgent jobs of each
    key. Inputs of other jobs join the step if they are about as long as the leader's.
    """

    def __init__(self, encode: Encode, step_tokens: int, max_padding: int):
        """A step has up to `step_tokens`, of which `max_padding` may be padding, or one input."""
        self._encode = encode
        self.step_tokens = step_tokens
        self._max_padding = max_padding
        self._jobs: dict[Hashable, Embedding] = {}  # in the order of their turns
        self._scopes: list[str] = []  # the jobs' API keys, also in the order of their turns
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Embedding) -> None:
        if job.inputs:
            self._jobs[job.key] = job

    def remove(self, key: Hashable) -> None:
        self._jobs.pop(key, None)

    def step(self) -> list[Vectors | Failure]:
        shares = self._choose()
        inputs = [each for _, share in shares for each in share]
        try:
            vectors = self._encode(inputs)
        except MemoryError:
            if len(inputs) > 1:
                self.step_tokens = len(inputs) * len(inputs[0]) // 2
                return []
            self.remove(key := shares[0][0].key)
            return [Failure(key, f"memory ran out for an input of {len(inputs[0]):,} tokens")]
        results, start = [], 0
        for job, share in shares:
            results.append(self._advance(job, vectors[start : start + len(share)]))
            start += len(share)
        return results

    def _take_turn(self) -> list[Embedding]:
        """Return the jobs in this step's order, and send the leading one's key to the back."""
        present = dict.fromkeys(job.scope for job in self._jobs.values())
        scopes = dict.fromkeys(each for each in (*self._scopes, *present) if each in present)
        places = {scope: place for place, scope in enumerate(scopes)}
        jobs = sorted(self._jobs.values(), key=lambda job: (job.priority, places[job.scope]))
        self._steps += 1
        if self._steps % STEPS_PER_LENT_TURN == 0:
            jobs.sort(key=lambda job: places[job.scope])
        self._scopes = sorted(scopes, key=lambda scope: scope == jobs[0].scope)
        return jobs

    def _choose(self) -> list[tuple[Embedding, list[list[int]]]]:
        """Take the leading job's next input, and all next ones that are about as long."""
        jobs = self._take_turn()
        length = len(jobs[0].inputs[0])
        rows, padding = max(1, self.step_tokens // length), self._max_padding
        shares = []
        for job in jobs:
            share: list[list[int]] = []
            for tokens in job.inputs:
                if not rows or not 0 <= length - len(tokens) <= padding:
                    break
                share.append(tokens)
                rows, padding = rows - 1, padding - (length - len(tokens))
            if share:
                shares.append((job, share))
        return shares

    def _advance(self, job: Embedding, vectors: NDArray[np.float32]) -> Vectors | Failure:
        self.remove(job.key)
        if not np.isfinite(vectors).all():
            return Failure(job.key, "a number overflowed; start the worker with --dtype float32")
        for _ in vectors:
            job.inputs.popleft()
        self.add(job)
        return Vectors(job.key, [each.tobytes() for each in vectors], is_last=not job.inputs)
