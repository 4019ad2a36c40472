"""Closing a job's reasoning when it has had its tokens.

It is a function of the tokens so far, so it holds after a takeover, and on any engine.
"""

from tokenspool.tasks.jobs.spec import ReasoningBudget


class Budget:
    def __init__(self, budget: ReasoningBudget, is_reasoning: bool):
        self._left, self._closing = budget["tokens"], budget["closing"]
        self._is_reasoning = is_reasoning
        self._written = 0  # of the closing tokens, which the model may have begun by itself
        # The token that must come next, if the reasoning is being closed.
        self.forced = self._closing[0] if is_reasoning and self._left <= 0 else None

    def advance(self, token: int, is_reasoning: bool, may_close: bool) -> None:
        """Count a token, after which the job `is_reasoning` or not."""
        closing = self._closing
        self._left -= self._is_reasoning
        self._is_reasoning = is_reasoning
        self._written = (
            self._written + 1 if token == closing[self._written] else token == closing[0]
        )
        self._written %= len(closing)
        goes_on = self.forced is not None and self._written
        is_due = is_reasoning and self._left <= 0 and may_close
        self.forced = closing[self._written] if goes_on or is_due else None
