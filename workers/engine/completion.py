"""A job's tokens as text, and when the job ends. Every engine shares it, so it needs no torch."""

from collections.abc import Collection

from tokenspool.errors import first_line
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.budget import Budget
from tokenspool.workers.engine.sampling.grammar import Grammar, GrammarError
from tokenspool.workers.engine.stops import AnswerStops
from tokenspool.workers.engine.text import Detokenizer, Vocabulary


class Completion:
    def __init__(self, spec: JobSpec, vocabulary: Vocabulary, eos_ids: Collection[int]):
        self._spec = spec
        self._eos_ids = eos_ids
        self._generated = 0
        self._detokenizer, self._whole = Detokenizer(vocabulary), vocabulary.whole_pieces
        self._stops = AnswerStops(spec.stop, spec.markup)
        self.held = ""  # what the text would end with, were the job to end now
        budget = spec.reasoning_budget
        self.budget = Budget(budget, self._stops.is_reasoning) if budget else None
        self._is_watched = bool(spec.stop or budget)
        self._is_plain = spec.grammar is None and not self._is_watched
        self.fault = _fault_in(spec.prompt, vocabulary.size)  # why the job cannot start
        self.grammar: Grammar | None = None
        if spec.grammar is not None:
            try:
                self.grammar = Grammar(spec.grammar, vocabulary, eos_ids, spec.cache_scope)
                self.grammar.is_eos_allowed = not (spec.min_tokens or spec.ignore_eos)
            except GrammarError as error:
                self.fault = str(error)
            except Exception as error:
                self.fault = f"the grammar failed: {first_line(error)}"

    def advance(self, token: int) -> tuple[str, str | None]:
        """Append a token. Return the text that it adds, and the finish reason if any."""
        self._generated += 1
        is_eos = token in self._eos_ids
        # Most tokens of most jobs are whole characters that nothing watches.
        if self._is_plain and not (is_eos or self.held) and (text := self._whole.get(token)):
            return text, "length" if self._generated >= self._spec.max_tokens else None
        spec, grammar, stops = self._spec, self.grammar, self._stops
        ended = grammar.accept(token) if grammar else is_eos and not spec.ignore_eos
        if grammar and self._generated == spec.min_tokens:
            grammar.is_eos_allowed = not spec.ignore_eos
        text = "" if ended and is_eos else self._detokenizer.push(token)
        if self._is_watched:
            text = stops.push(text, token, may_stop=self._generated >= spec.min_tokens)
        if self.budget:
            # A grammar takes no tag in the middle of a character.
            may_close = not (grammar and self._detokenizer.unfinished)
            self.budget.advance(token, stops.is_reasoning, may_close)
        self.held = "" if stops.found else stops.held + self._detokenizer.unfinished
        if stops.found:
            ended = not grammar or grammar.cut()
        if ended:
            return text, "stop"
        return text, "length" if self._generated >= spec.max_tokens else None


def _fault_in(prompt: list[int], vocabulary_size: int) -> str | None:
    """Say why a prompt cannot run. In the forward pass it would take its whole batch down."""
    if not prompt:
        return "the prompt is empty"
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < vocabulary_size:
            return f"the prompt's token {token} is outside the vocabulary of {vocabulary_size}"
    return None
