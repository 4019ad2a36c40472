"""The workloads, and what is measured of each."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from benchmarks import corpora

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
    # Natural prompts, in place of words. Their answers may end before `output_tokens`.
    corpus: Callable[[], list[str]] | None = None

    def prompts(self, seed: str, turn: int = 0) -> list[str]:
        """Draw a round's prompts. No two turns of one seed share any, so none is in a cache."""
        if self.corpus:
            corpus, end = self.corpus(), (turn + 1) * self.requests
            if end > len(corpus):
                raise ValueError(f"{end} prompts are needed, of {len(corpus)}; run fewer rounds")
            return random.Random(seed).sample(corpus, len(corpus))[end - self.requests : end]
        draw = random.Random(f"{seed} {turn}")
        shared = draw.choices(WORDS, k=self.shared_words)
        own = (draw.choices(WORDS, k=self.own_words) for _ in range(self.requests))
        return [" ".join(shared + words) + INSTRUCTION for words in own]


WORKLOADS = {
    "solo": Workload(clients=1, requests=2, own_words=32, output_tokens=128),
    "crowd": Workload(clients=16, requests=32, own_words=32, output_tokens=128),
    "long": Workload(clients=8, requests=8, own_words=1000, output_tokens=256),
    "prefix": Workload(clients=8, requests=16, own_words=16, output_tokens=32, shared_words=1000),
    "sheet": Workload(clients=16, requests=16, own_words=16, output_tokens=128, shared_words=4000),
    "chat": Workload(1, 2, 0, 200, corpus=corpora.chats),
    "edit": Workload(1, 2, 0, 200, corpus=corpora.edits),
    "summary": Workload(1, 2, 0, 200, corpus=corpora.summaries),
    "chats": Workload(16, 16, 0, 200, corpus=corpora.chats),
}


class Answer(NamedTuple):
    tokens: int
    arrivals: list[float]  # of its pieces, in seconds from its request


class Figures(NamedTuple):
    tokens_per_s: float
    first_token_ms: float  # the median
    gap_p99_ms: float
    stream_tokens_per_s: float  # what one client gets, after its first token


def summarise(answers: list[Answer], seconds: float) -> Figures:
    gaps = [b - a for answer in answers for a, b in pairwise(answer.arrivals)]
    first = statistics.median(answer.arrivals[0] for answer in answers if answer.arrivals)
    tokens, later = sum(a.tokens for a in answers), sum(a.tokens - 1 for a in answers if a.arrivals)
    return Figures(tokens / seconds, 1000 * first, 1000 * p99(gaps), later / sum(gaps))


def p99(values: list[float]) -> float:
    return sorted(values)[int(0.99 * len(values))]
