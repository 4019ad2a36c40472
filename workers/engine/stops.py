"""Stop strings that count only in a job's answer, and not in its reasoning or the markup of it."""

from collections.abc import Sequence

from tokenspool.tasks.jobs.markup import Marks, Markup, search
from tokenspool.workers.engine.text import StopStrings

# Text that may be the start of markup is searched again with each token.
MAX_MARKUP_CHARACTERS = 1024


class AnswerStops:
    """Holds back text that may be the start of a stop string, or that may not be the answer."""

    def __init__(self, stops: Sequence[str], markup: Markup):
        thinking = markup.get("thinking", {})
        self._stops, self._strings = StopStrings(stops), stops
        self._mark_ids = {int(token) for token in markup.get("marks", ())}
        self._marks = Marks(markup.get("marks", {}))
        self._close, self._ignored = thinking.get("close", ""), markup.get("ignored", "")
        self._first_open = rf"\A\s*(?:{thinking['open']})" if thinking else ""
        self._later_open = thinking["open"] if thinking.get("repeats") else ""
        self.is_reasoning = thinking.get("is_open", False)
        self._follows_markup = False
        self._rest = markup.get("lead", "")  # what may be the start of markup
        self._given = len(self._rest)  # of `_rest`

    @property
    def found(self) -> bool:
        return self._stops.found

    @property
    def held(self) -> str:
        """Return what the text would end with, were the job to end now."""
        held = self._stops.held + self._marks.remove(self._rest[self._given :])
        if not self._rest or self.is_reasoning:
            return held
        return held[: min((held.find(s) for s in self._strings if s in held), default=None)]

    def push(self, text: str, token: int, may_stop: bool = True) -> str:
        """Add a token and its text. Return the text that is now certain to precede any stop."""
        self._rest += self._marks.restore(text, token)
        given = ""
        while self._rest and not self.found:
            matches = [(p, m) for p in self._patterns() if (m := search(p, self._rest, False))]
            pattern, match = min(matches, key=lambda each: each[1].start(), default=("", None))
            if match and len(match[0]) > MAX_MARKUP_CHARACTERS:
                match = None
            before = self._take(match.start() if match else len(self._rest))
            given += before if self.is_reasoning else self._answer(before, may_stop)
            if not match or match.partial or self.found:
                break
            given += self._stops.release() + self._take(len(match[0]))
            self.is_reasoning = not self.is_reasoning and pattern != self._ignored
            self._follows_markup = True
        if token in self._mark_ids and not self.found:
            # Readers put a mark after its token's text, so no text may be held beyond it.
            given += self._stops.release() + self._marks.remove(self._rest[self._given :])
            self._given = len(self._rest)
        return given

    def _patterns(self) -> tuple[str, ...]:
        if self.is_reasoning:
            return (self._close,)
        return self._first_open, self._later_open, self._ignored

    def _take(self, length: int) -> str:
        """Take the start of `_rest`, and return what has not been given of it."""
        text = self._marks.remove(self._rest[self._given : length])
        self._rest, self._given = self._rest[length:], max(0, self._given - length)
        if length:
            self._first_open = ""
        return text

    def _answer(self, text: str, may_stop: bool) -> str:
        """Pass on text of the answer, which begins after the space that follows markup."""
        answer = text.lstrip() if self._follows_markup else text
        self._follows_markup &= not answer
        return text.removesuffix(answer) + self._stops.push(answer) if may_stop else text
