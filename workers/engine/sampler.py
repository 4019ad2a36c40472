"""One job's way of turning logits into a token. It is a function of the spec and the tokens."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from tasks.spec import JobSpec
from workers.engine.grammar import Grammar
from workers.engine.kernels.interface import MASK_64, Draw, mix

# Below this, dividing by the temperature only risks overflow.
GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, spec: JobSpec, eos_ids: Collection[int], grammar: Grammar | None = None):
        self._spec = spec
        self._grammar = grammar
        self._eos_ids = [] if spec.ignore_eos else list(eos_ids)
        self._key = mix(spec.seed & MASK_64, 0)
        self._greedy = spec.temperature < GREEDY_BELOW
        self._generated = 0
        self._penalises = bool(
            spec.presence_penalty or spec.frequency_penalty or spec.repetition_penalty != 1
        )
        self._unmarked: list[int] = []
        self._counts: Counter[int] = Counter()
        # Vectors over the vocabulary, made on first use, on the logits' device.
        self._bias: Tensor | None = None
        self._penalties: tuple[Tensor, Tensor] | None = None

    def note(self, token: int) -> None:
        self._generated += 1
        if self._penalises:
            self._unmarked.append(token)

    def prepare(self, logits: Tensor, row: int) -> Draw:
        """Adjust a row of logits in place, and say how to draw from it."""
        spec = self._spec
        if spec.logit_bias:
            logits[row] += self._bias_like(logits[row])
        if self._penalises:
            self._penalise(logits[row])
        too_short = self._generated < spec.min_tokens
        if self._grammar:
            self._grammar.constrain(logits[row], eos_allowed=not (too_short or spec.ignore_eos))
        elif too_short and self._eos_ids:
            logits[row, self._eos_ids] = -torch.inf
        if self._greedy:
            return Draw(0.0, 1.0, 0.0, 0)
        if 0 < spec.top_k < logits.shape[1]:
            least = logits[row].topk(spec.top_k, sorted=False).values.min()
            logits[row].masked_fill_(logits[row] < least, -torch.inf)
        return Draw(spec.temperature, spec.top_p, spec.min_p, mix(self._key, self._generated))

    def _bias_like(self, logits: Tensor) -> Tensor:
        if self._bias is None:
            bias = self._spec.logit_bias
            self._bias = torch.zeros_like(logits)
            self._bias[list(bias)] = logits.new_tensor(list(bias.values()))
        return self._bias

    def _penalise(self, logits: Tensor) -> None:
        """Repetition counts the prompt too, as in transformers; the others do not, as at OpenAI."""
        spec = self._spec
        if self._penalties is None:
            self._penalties = torch.ones_like(logits), torch.zeros_like(logits)
            self._penalties[0][spec.prompt] = spec.repetition_penalty
        factors, offsets = self._penalties
        if tokens := list(set(self._unmarked)):
            self._counts.update(self._unmarked)
            self._unmarked.clear()
            counts = logits.new_tensor([self._counts[token] for token in tokens])
            factors[tokens] = spec.repetition_penalty
            offsets[tokens] = spec.presence_penalty + spec.frequency_penalty * counts
        if spec.repetition_penalty != 1:
            torch.where(logits < 0, logits * factors, logits / factors, out=logits)
        logits -= offsets
