"""One job's way of turning logits into a token. It is a function of the spec and the tokens."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from torch import Tensor

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.budget import Budget
from tokenspool.workers.engine.kernels.sampling import MASK_64, SamplingParams, mix
from tokenspool.workers.engine.sampling.edits import (
    BIAS,
    FACTOR,
    OFFSET,
    LogitEdits,
    RowEdits,
    apply_edits,
    apply_masks,
)
from tokenspool.workers.engine.sampling.grammar import Bits, Grammar

# Below this, dividing by the temperature only risks overflow.
MIN_TEMPERATURE = 1e-5
GREEDY = SamplingParams()
# A job's edits are uploaded at each step, unless its request alone brings more than this.
MAX_UPLOADED_EDITS = 4096


class Sampler:
    """Keeps one job's seed, biases and penalties.

    The repetition penalty counts the prompt too, as in transformers; the others do not, as at
    OpenAI.
    """

    def __init__(
        self,
        spec: JobSpec,
        eos_ids: Collection[int],
        grammar: Grammar | None = None,
        budget: Budget | None = None,
    ):
        self._spec = spec
        self._grammar, self._budget = grammar, budget
        self.params = SamplingParams()  # for the next token
        if spec.temperature >= MIN_TEMPERATURE:
            settings = (spec.temperature, spec.top_p, spec.min_p, spec.top_k)
            self.params = SamplingParams(*settings, mix(spec.seed & MASK_64, 0))
        self._counts_tokens = bool(spec.presence_penalty or spec.frequency_penalty)
        self._counts: dict[int, int] = {}
        # A grammar's mask decides about EOS itself.
        bans_eos = spec.min_tokens and not spec.ignore_eos and not grammar
        self._banned = list(eos_ids) if bans_eos else []
        self.mask: Bits | None = None
        self.edits = LogitEdits()
        self.row_edits: RowEdits | None = None
        self._penalised = penalised = set(spec.prompt) if spec.repetition_penalty != 1 else set()
        if len(spec.logit_bias) + len(penalised) > MAX_UPLOADED_EDITS:
            self.row_edits = RowEdits(spec.logit_bias, penalised, spec.repetition_penalty)
        else:
            for token, bias in spec.logit_bias.items():
                self.edits.set(token, BIAS, bias)
            for token in penalised:
                self.edits.set(token, FACTOR, spec.repetition_penalty)
        for token in self._banned:
            self.edits.set(token, OFFSET, math.inf)
        edited = [0, *spec.logit_bias, *penalised, *self._banned]
        self._lowest, self._highest = min(edited), max(edited)
        # Its logits go to the kernels as they are, and its past is only a count.
        self.is_plain = len(edited) == 1 and not (grammar or budget or self._counts_tokens)

    def record(self, token: int) -> None:
        """Count a generated token towards the penalties and `min_tokens`."""
        self.params.index += 1
        if self.is_plain:
            return
        spec = self._spec
        if self.params.index == spec.min_tokens:
            for banned in self._banned:
                self.edits.set(banned, OFFSET, 0.0)
        if self._counts_tokens:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            self.edits.set(token, OFFSET, spec.presence_penalty + spec.frequency_penalty * count)
        if spec.repetition_penalty != 1 and token not in self._penalised:
            self._penalised.add(token)
            self.edits.set(token, FACTOR, spec.repetition_penalty)

    def prepare(self, size: int) -> None:
        """Take the next token's mask, and check the edits against a row of `size` logits.

        This is the part that can fail for one job alone. `adjust` does the rest for the batch.
        """
        if self._lowest < 0 or self._highest >= size:
            # In `adjust` it would change a neighbour's row, or end the GPU's context.
            token = self._lowest or self._highest
            raise IndexError(f"index {token} is outside the vocabulary of {size}")
        self.mask = self._grammar.bits() if self._grammar else None
        if self._budget and (forced := self._budget.forced) is not None:
            self.mask = np.packbits(np.arange(size) == forced, bitorder="little")

    def params_after(self, tokens: int) -> SamplingParams:
        """Return how the token is drawn that comes so many after the next."""
        params = SamplingParams.from_buffer_copy(self.params)
        params.index += tokens
        return params


def adjust(logits: Tensor, samplers: Mapping[int, Sampler]) -> None:
    """Apply each row's mask, biases and penalties in place."""
    masks, edits = {}, {}
    for row, each in samplers.items():
        if each.row_edits:
            each.row_edits.apply(logits[row])
        if each.mask is not None:
            masks[row] = each.mask
        if each.edits.tokens:
            edits[row] = each.edits
    if masks:
        apply_masks(logits, masks)
    if edits:
        apply_edits(logits, edits)
