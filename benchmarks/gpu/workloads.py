"""The requests of each workload. Prompts are random token ids, and outputs have fixed lengths."""

import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.gpu.checkpoints import FIRST_WORD, words

SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
WARM_UP_PROMPT_TOKENS = 33_000


class Request(NamedTuple):
    body: dict[str, Any]
    text: str | None = None  # the answer, where it is known


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    own_tokens: int
    output_tokens: tuple[int, int]  # the least and the most
    shared_tokens: int = 0
    is_sampled: bool = False
    # For a model that counts: the prompt starts with the answer, with this share of it changed.
    changed_share: float = 0

    def draw(self, model: str, vocabulary: int, dice: random.Random) -> list[Request]:
        tokens = range(FIRST_WORD, vocabulary)
        shared = dice.choices(tokens, k=self.shared_tokens)
        common = {"model": model, "ignore_eos": True, "temperature": 0}
        common |= SAMPLING if self.is_sampled else {}
        requests = []
        for _ in range(self.requests):
            length = dice.randint(*self.output_tokens)
            if self.changed_share:
                own, text = self._edit(tokens, length, dice)
            else:
                own, text = dice.choices(tokens, k=self.own_tokens), None
            requests.append(Request(common | {"prompt": shared + own, "max_tokens": length}, text))
        return requests

    def warm_up(self) -> "Workload":
        """Return a short run with the same kinds of step, so that their kernels are compiled."""
        count = max(1, min(self.clients, WARM_UP_PROMPT_TOKENS // self.own_tokens))
        least, most = self.output_tokens
        lengths = (min(least, 4), min(most, 24)) if self.clients > 1 else self.output_tokens
        return replace(self, requests=count, output_tokens=lengths)

    def shrunk(self) -> "Workload":
        least, most = self.output_tokens
        return replace(
            self,
            clients=min(self.clients, 4),
            requests=min(self.requests, 8),
            own_tokens=min(self.own_tokens, 300),
            output_tokens=(min(least, 40), min(most, 60)),
            shared_tokens=min(self.shared_tokens, 100),
        )

    def _edit(self, tokens: range, length: int, dice: random.Random) -> tuple[list[int], str]:
        """Return a prompt and its answer. The prompt ends in the id before the answer's first."""
        start = dice.randrange(1, len(tokens) - length)
        original = list(tokens[start : start + length])
        others = [*tokens[: start - 1], *tokens[start + length :]]
        for place in dice.sample(range(length), round(self.changed_share * length)):
            original[place] = dice.choice(others)
        instruction = [*dice.choices(others, k=self.own_tokens - 1), tokens[start - 1]]
        return original + instruction, "".join(words(tokens.stop)[start : start + length])


SOLO = Workload(1, 2, 128, (256, 256))
# Lookup then makes 4.7 tokens a step, and 4.6 of SmolLM2-1.7B's edits of Python functions.
EDIT = Workload(1, 6, 32, (256, 256), changed_share=0.09)
TEAM = Workload(32, 64, 512, (64, 448))
CROWD = Workload(256, 512, 128, (64, 448))
SAMPLED = replace(CROWD, is_sampled=True)
LONG = Workload(4, 4, 24_000, (256, 256))
SHEET = Workload(256, 512, 64, (128, 128), shared_tokens=4000)
LABELS = Workload(256, 3000, 64, (2, 2))
