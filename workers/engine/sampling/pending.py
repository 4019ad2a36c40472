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
from tokenspool.workers.engine.results import Failure, Logprobs, Output, Result
from tokenspool.workers.engine.sampling import logprobs
from tokenspool.workers.engine.sampling.grammar import Grammar, GrammarError
from tokenspool.workers.engine.sampling.sampler import GREEDY, Sampler, adjust

# It gives a tensor where the tokens stay on a device.
Sample = Callable[[Tensor, Sequence[SamplingParams]], Tensor | list[int]]


class PendingTokens:
    """A step's sampled tokens, which may still be on the device."""

    def __init__(self, ready: Sequence[Generation | None], logits: Tensor, sample: Sample):
        """Queue the sampling of each row of logits.

        `ready` has each row's generation, or None where it has ended.
        """
        self._rows = {each: row for row, each in enumerate(ready) if each}
        self._asked = {
            row: each.spec.logprobs
            for each, row in self._rows.items()
            if each.spec.logprobs is not None
        }
        if self._asked:
            asked = upload(torch.tensor(list(self._asked)), logits.device)
            raw = logits.index_select(0, asked)
        params = [GREEDY] * len(ready)
        samplers: dict[int, Sampler] = {}
        size = logits.shape[1]
        for generation, row in self._rows.items():
            try:
                params[row] = generation.sampler.prepare(size)
                samplers[row] = generation.sampler
            except GrammarError as error:
                generation.fault = str(error)
            except Exception as error:
                generation.fault = f"sampling failed: {first_line(error)}"
        adjust(logits, samplers)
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
            sequence = generation.sequence
            if len(sequence.tokens) + 1 < generation.max_length:
                sequence.tokens.append(row - count)
                going_on.append(sequence)
        try:
            yield
        finally:
            for sequence in going_on:
                sequence.drop_last()

    def results(self) -> list[Result]:
        """Wait for the tokens, and hand each to its generation.

        This is the one place where a step waits for the device.
        """
        measured = list(self._download.wait()) if self._download else []
        tokens = self._sampled if isinstance(self._sampled, list) else measured.pop(0).tolist()
        scores: dict[int, Logprobs] = {}
        if measured:
            reported = logprobs.report(measured, list(self._asked.values()))
            scores.update(zip(self._asked, reported, strict=True))
        results = [_accept(each, tokens[row], scores.get(row)) for each, row in self._rows.items()]
        Grammar.start_masks(
            [
                each.grammar
                for each, result in zip(self._rows, results, strict=True)
                if each.grammar and isinstance(result, Output) and not result.finish_reason
            ]
        )
        return results


def _accept(generation: Generation, token: int, scores: Logprobs | None) -> Result:
    key = generation.sequence.key
    if generation.fault:
        return Failure(key, generation.fault)
    if token == NO_TOKEN:
        return Failure(key, "sampling failed: the logits are not finite")
    try:
        return generation.accept(token, scores)
    except Exception as error:
        return Failure(key, f"decoding failed: {first_line(error)}")
