"""Telling the store how far the engine is with long prompts, so that their readers see it."""

from itertools import islice

from tokenspool.tasks.jobs.leases import Leases
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.source import ReportsPrompts

# A shorter prompt is done in a step or two.
MIN_PROMPT_TOKENS = 128
MAX_PROMPTS_PER_REPORT = 64


class PromptReporter:
    def __init__(self, source: object, leases: Leases):
        self._source = source if isinstance(source, ReportsPrompts) else None
        self._leases = leases
        self._told: dict[Attempt, tuple[int, int]] = {}

    def report(self) -> None:
        """Store the progress that has changed since the last report, if there is any."""
        now = self._source.prompt_progress() if self._source else {}
        self._told = {attempt: told for attempt, told in self._told.items() if attempt in now}
        changed = (
            (attempt, progress)
            for attempt, progress in now.items()
            if progress[1] >= MIN_PROMPT_TOKENS and progress != self._told.get(attempt)
        )
        if due := dict(islice(changed, MAX_PROMPTS_PER_REPORT)):
            self._leases.report_prompts({attempt.claim: each for attempt, each in due.items()})
            self._told |= due
