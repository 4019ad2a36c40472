"""What a step reports. These need no torch, so the log writer does not either."""

from collections.abc import Hashable
from typing import NamedTuple, Self

# JSON has no infinity.
MIN_LOGPROB = -9999.0


class Logprobs(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first

    @classmethod
    def of(cls, logprob: float | None, top: list[tuple[int, float]], count: int) -> Self:
        """Take another program's figures, which come in any order and may be minus infinity."""
        best = sorted(((token, _finite(each)) for token, each in top), key=lambda pair: -pair[1])
        return cls(_finite(logprob), best[:count])

    def trimmed(self, count: int) -> Self:
        return self._replace(top=self.top[:count])


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > MIN_LOGPROB else MIN_LOGPROB


class Output(NamedTuple):
    key: Hashable
    token: int
    text: str
    held: str  # what the text would end with, were the job to end now
    cached_tokens: int
    finish_reason: str | None
    logprobs: Logprobs | None = None
    # With a job's first token: those of the prompt's tokens, from its second on.
    prompt_logprobs: list[Logprobs] | None = None


class Vectors(NamedTuple):
    """Those of an embedding job's next inputs."""

    key: Hashable
    vectors: list[bytes]  # each of little-endian float32
    is_last: bool


class Failure(NamedTuple):
    key: Hashable
    message: str


class Interruption(NamedTuple):
    """The engine cannot go on with a job, which goes back to the queue."""

    key: Hashable
    is_crash: bool = False  # The engine went down or hung with the job aboard.


Result = Output | Failure
# Whatever a source of tokens or of vectors may say about a job.
Report = Output | Vectors | Failure | Interruption
