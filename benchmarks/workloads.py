"""The four workloads, and what is measured of each."""

import random
import statistics
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

# Each is one token, with the space before it.
_WORDS = (
    "apple table horse cloud summer teacher kitchen mountain yellow camera circle dinner flower "
    "harbor jacket ladder meadow needle orange pencil rabbit shadow ticket wagon whistle"
)
WORDS = _WORDS.split()
INSTRUCTION = "\nNow tell a very long tale with all of these words in it."


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    own_words: int
    output_tokens: int
    shared_words: int = 0

    def prompts(self, seed: str) -> list[str]:
        """Another seed gives prompts that no server has cached."""
        draw = random.Random(seed)
        shared = draw.choices(WORDS, k=self.shared_words)
        own = (draw.choices(WORDS, k=self.own_words) for _ in range(self.requests))
        return [" ".join(shared + words) + INSTRUCTION for words in own]


WORKLOADS = {
    "solo": Workload(clients=1, requests=2, own_words=32, output_tokens=128),
    "crowd": Workload(clients=16, requests=32, own_words=32, output_tokens=128),
    "long": Workload(clients=8, requests=8, own_words=1000, output_tokens=256),
    "prefix": Workload(clients=8, requests=16, own_words=16, output_tokens=32, shared_words=1000),
}


class Answer(NamedTuple):
    tokens: int
    arrivals: list[float]  # of its pieces, in seconds from its request


class Figures(NamedTuple):
    tokens_per_s: float
    first_token_ms: float  # the median
    gap_p99_ms: float


def summarise(answers: list[Answer], seconds: float) -> Figures:
    gaps = [b - a for answer in answers for a, b in pairwise(answer.arrivals)]
    first = statistics.median(answer.arrivals[0] for answer in answers if answer.arrivals)
    return Figures(sum(a.tokens for a in answers) / seconds, 1000 * first, 1000 * p99(gaps))


def p99(values: list[float]) -> float:
    return sorted(values)[int(0.99 * len(values))]
