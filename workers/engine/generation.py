"""One job inside the engine: its sequence, its sampler, its text, and when it is done."""

from collections.abc import Collection, Hashable, Iterable

from torch import Tensor

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.completion import Completion
from tokenspool.workers.engine.results import Logprobs, Output
from tokenspool.workers.engine.sampling.logprobs import score
from tokenspool.workers.engine.sampling.sampler import Sampler
from tokenspool.workers.engine.sequence import Sequence
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.engine.vision.prompt import PromptImages


class Generation:
    def __init__(
        self,
        key: Hashable,
        spec: JobSpec,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        logged: Iterable[int] = (),
        priority: int = 0,
        images: PromptImages | None = None,
    ):
        """Start a job, or resume it from `logged`, the tokens of its earlier attempts."""
        self.sequence = Sequence(key, spec.prompt, priority, spec.cache_scope)
        self.sequence.images = images
        self.spec = spec
        self.max_length = len(spec.prompt) + spec.max_tokens
        self._completion = Completion(spec, vocabulary, eos_ids)
        # Why the job cannot go on. The engine reports it in place of the next token.
        self.fault = self._completion.fault
        self.grammar = self._completion.grammar
        self.sampler = Sampler(spec, eos_ids, self.grammar, self._completion.budget)
        self._prompt_logprobs: list[Logprobs] | None = None
        for token in logged:
            self.accept(token)
        if spec.prompt_logprobs and len(self.sequence.tokens) == len(spec.prompt):
            self.sequence.unscored = range(len(spec.prompt) - 1)
            self._prompt_logprobs = []
        self.sequence.page_hashes()  # A long prompt's would hold up the engine's thread.
        if self.grammar:
            self.grammar.start_mask()

    @property
    def can_sample(self) -> bool:
        return self.grammar is None or self.grammar.mask.done()

    def score_prompt(self, logits: Tensor, positions: range) -> None:
        """Record the prompt's logprobs: the logits at each position score the next token."""
        tokens = self.spec.prompt[positions.start + 1 : positions.stop + 1]
        if tokens and self._prompt_logprobs is not None:
            self._prompt_logprobs += score(logits, tokens, [self.spec.logprobs or 0] * len(tokens))

    def accept(self, token: int, logprobs: Logprobs | None = None) -> Output:
        """Append a sampled token, and return what the job's reader gets for it.

        If the job goes on under a grammar, the caller starts its next mask.
        """
        sequence, completion = self.sequence, self._completion
        sequence.tokens.append(token)
        self.sampler.record(token)
        text, reason = completion.advance(token)
        cached = min(sequence.cached, len(self.spec.prompt)) if sequence.cached else 0
        of_prompt, self._prompt_logprobs = self._prompt_logprobs, None
        # Output's own constructor would take as long as all the rest.
        fields = (sequence.key, token, text, completion.held, cached, reason, logprobs, of_prompt)
        return tuple.__new__(Output, fields)
