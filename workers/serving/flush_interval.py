"""How long tokens wait for their write: not at all on a quiet worker, a little on a busy one.

A write wakes the writer, Redis, the API and a client, which stalls an engine on the same cores. And
what Redis and the API spend is nearly all for each entry, however many tokens it holds.
"""

import math

# The interval grows with the rate. Up to 100 tokens a second, it ends before the next token.
SECONDS_PER_RATE, MAX_SECONDS_BY_RATE = 0.0001, 0.06
# It also grows with the jobs, which holds a worker to 2,000 entries a second up to MAX_SECONDS.
SECONDS_PER_JOB, MAX_SECONDS = 0.0005, 0.12
MEASURE_RATE_EVERY = 0.1


class FlushInterval:
    def __init__(self) -> None:
        self.seconds = self._rate = 0.0
        self._tokens, self._measured_at = 0, -math.inf

    def count(self, tokens: int) -> None:
        self._tokens += tokens

    def adapt(self, now: float, jobs: int) -> None:
        """Set it by the worker's tokens a second, or by its number of jobs if that is more."""
        if (elapsed := now - self._measured_at) >= MEASURE_RATE_EVERY:
            self._rate, self._tokens, self._measured_at = self._tokens / elapsed, 0, now
        by_rate = min(SECONDS_PER_RATE * self._rate, MAX_SECONDS_BY_RATE)
        self.seconds = max(by_rate, min(SECONDS_PER_JOB * (jobs - 1), MAX_SECONDS))
