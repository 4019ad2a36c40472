"""One job inside the engine: its sequence, its sampler, its text, and when it is done."""

from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from tasks.spec import JobSpec
from workers.engine.sampler import Sampler
from workers.engine.sequence import Sequence
from workers.engine.text import Decoder, StopStrings, Vocabulary


class Output(NamedTuple):
    key: Hashable
    token: int
    text: str
    held: str  # what the text would end with, were the job to end now
    cached_tokens: int
    finish_reason: str | None


class Failure(NamedTuple):
    key: Hashable
    message: str


class Generation:
    def __init__(
        self,
        key: Hashable,
        spec: JobSpec,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        logged: Iterable[int] = (),
        priority: int = 0,
    ):
        """`logged` are the tokens of earlier attempts; all state is rebuilt from them."""
        self.sequence = Sequence(key, spec.prompt, priority)
        self.sampler = Sampler(spec, eos_ids)
        self._spec = spec
        self._eos_ids = () if spec.ignore_eos else eos_ids
        self._decoder = Decoder(vocabulary)
        self._stops = StopStrings(spec.stop)
        for token in logged:
            self.accept(token)

    def accept(self, token: int) -> Output:
        spec, sequence = self._spec, self.sequence
        sequence.tokens.append(token)
        self.sampler.note(token)
        generated = len(sequence.tokens) - len(spec.prompt)
        at_eos = token in self._eos_ids
        text = "" if at_eos else self._decoder.push(token)
        if generated >= spec.min_tokens:
            text = self._stops.push(text)
        held = "" if self._stops.found else self._stops.held + self._decoder.unfinished
        reason = None
        if at_eos or self._stops.found:
            reason = "stop"
        elif generated >= spec.max_tokens:
            reason = "length"
        cached = min(sequence.cached or 0, len(spec.prompt))
        return Output(sequence.key, token, text, held, cached, reason)
