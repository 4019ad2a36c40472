"""One step's sampling, from queueing it on the device to reading its tokens."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tokenspool.errors import first_line
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.kernels.sampling import NO_TOKEN, SamplingParams
from tokenspool.workers.engine.kernels.transfer import Download, upload
from tokenspool.workers.engine.results import Failure, Logprobs, Result
from tokenspool.workers.engine.sampling import logprobs
from tokenspool.workers.engine.sampling.grammar import Grammar, GrammarError
from tokenspool.workers.engine.sampling.sampler import GREEDY, adjust

NOT_FINITE = "sampling failed: the logits are not finite"
# It gives a tensor where the tokens stay on a device.
Sample = Callable[[Tensor, Sequence[SamplingParams]], Tensor | list[int]]


class PendingTokens:
    """A step's sampled tokens, which may still be on the device."""

    def __init__(self, ready: Sequence[Generation | None], logits: Tensor, sample: Sample):
        """Queue the sampling of each row of logits.

        `ready` has each row's generation, or None where it has ended.
        """
        self._rows: dict[Generation, int] = {}
        self._asked: dict[int, int] = {}  # how many top logprobs, by row
        params, edited = [GREEDY] * len(ready), {}
        for row, generation in enumerate(ready):
            if generation:
                self._rows[generation], params[row] = row, generation.sampler.params
                if generation.spec.logprobs is not None:
                    self._asked[row] = generation.spec.logprobs
                if not generation.sampler.is_plain and _prepare(generation, logits.shape[1]):
                    edited[row] = generation.sampler
        if self._asked:
            asked = upload(torch.tensor(list(self._asked)), logits.device)
            raw = logits.index_select(0, asked)
        adjust(logits, edited)
        self._sampled, self._device = sample(logits, params), logits.device
        wanted = [] if isinstance(self._sampled, list) else [self._sampled]
        if self._asked:
            wanted += logprobs.measure(raw, self.tokens[asked], max(self._asked.values()))
        self._download = Download(*wanted) if wanted else None

    @cached_property
    def tokens(self) -> Tensor:
        sampled = self._sampled
        return upload(torch.tensor(sampled), self._device) if isinstance(sampled, list) else sampled

    def forget(self, generation: Generation) -> None:
        self._rows.pop(generation, None)

    @contextlib.contextmanager
    def placeholders(self) -> Iterator[None]:
        """End each sequence in a placeholder for its token, to plan the next step with.

        A placeholder is the token's index in `tokens`, counted from the end and so negative.
        """
        going_on, count = [], len(self.tokens)
        for generation, row in self._rows.items():
            if len(tokens := generation.sequence.tokens) + 1 < generation.max_length:
                tokens.append(row - count)
                going_on.append(tokens)
        try:
            yield
        finally:
            for tokens in going_on:
                tokens.pop()

    def results(self) -> list[Result]:
        """Wait for the tokens, and hand each to its generation.

        This is the one place where a step waits for the device.
        """
        measured = list(self._download.wait()) if self._download else []
        tokens = self._sampled if isinstance(self._sampled, list) else measured.pop(0).tolist()
        scores: list[Logprobs | None] = [None] * len(tokens)
        if measured:
            reported = logprobs.report(measured, list(self._asked.values()))
            for row, score in zip(self._asked, reported, strict=True):
                scores[row] = score
        results: list[Result] = []
        grammars = []
        for generation, row in self._rows.items():
            token, fault = tokens[row], generation.fault
            if not fault and token != NO_TOKEN:
                try:
                    results.append(output := generation.accept(token, scores[row]))
                    if generation.grammar and not output.finish_reason:
                        grammars.append(generation.grammar)
                    continue
                except Exception as error:
                    fault = f"decoding failed: {first_line(error)}"
            results.append(Failure(generation.sequence.key, fault or NOT_FINITE))
        Grammar.start_masks(grammars)
        return results


def _prepare(generation: Generation, size: int) -> bool:
    try:
        generation.sampler.prepare(size)
    except GrammarError as error:
        generation.fault = str(error)
    except Exception as error:
        generation.fault = f"sampling failed: {first_line(error)}"
    return not generation.fault
