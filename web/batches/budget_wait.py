"""A batch's wait for its key's budget, during which its window stands still."""

import time

from tokenspool.tasks.batches.lease import BatchLease
from tokenspool.tasks.batches.store import Batch
from tokenspool.tasks.errors import BudgetError
from tokenspool.tasks.keys.store import ApiKey
from tokenspool.units import show_moment

# A new day, or an admin, may end the wait.
LOOK_EVERY = 2.0


class BudgetWait:
    def __init__(self, batch: Batch, lease: BatchLease):
        self._lease = lease
        self._is_noted = bool(batch.waiting_reason)
        self._look_at = 0.0

    @property
    def holds_back(self) -> bool:
        return time.monotonic() < self._look_at

    def begin(self, error: BudgetError, key: ApiKey) -> None:
        """Wait, or go on waiting. A budget of 0 has no next day, so the window runs on.

        It also does once the key has ended, or its batch could spend a budget a day for months.
        """
        next_day = f"at {show_moment(error.resets_at)}, or " if error.most else ""
        message = (
            f"The API key's budget of {error.most:,} tokens a day has no room for the next line."
            f" The batch goes on {next_day}when the budget is raised."
        )
        resumes_at = error.resets_at if error.most else None
        reason = {"code": "budget_exceeded", "message": message, "resumes_at": resumes_at}
        self._lease.note_wait(reason, stops_window=bool(error.most) and key.status == "active")
        self._is_noted, self._look_at = True, time.monotonic() + LOOK_EVERY

    def end(self) -> None:
        if self._is_noted:
            self._lease.note_wait(None)
            self._is_noted = False
