"""Counting what became of the rows, and why."""

import re
from collections import Counter
from typing import NamedTuple

from tokenspool.tables.batch.outcomes import AT_LIMIT, Outcome

STATUSES = ("completed", "cut_short", "failed", "pending", "skipped")
MAX_REASONS_SHOWN = 5
MAX_REASONS_COUNTED = 1000
# Messages that differ only in their numbers have one reason.
NUMBER = re.compile(r"\d[\d,.]*")


class Reason(NamedTuple):
    kind: str
    rows: int
    first: str
    message: str  # of the first row

    def __str__(self) -> str:
        more = f" and {self.rows - 1:,} more" if self.rows > 1 else ""
        return f"{self.kind.replace('_', ' ').capitalize()}, {self.first}{more}: {self.message}"


class Summary:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.completed_at_limit = 0
        self._reasons = Counter[tuple[str, str]]()
        self._firsts: dict[tuple[str, str], tuple[str, str]] = {}

    def add(self, place: str, found: Outcome) -> None:
        self.counts[status := found.columns["status"]] += 1
        if found.kind in ("cut_short", "failed"):
            self.completed_at_limit += status == "completed"
            message = found.columns.get("error", AT_LIMIT)
            reason = found.kind, NUMBER.sub("", message)
            if reason in self._firsts or len(self._firsts) < MAX_REASONS_COUNTED:
                self._firsts.setdefault(reason, (place, message))
                self._reasons[reason] += 1

    def totals(self) -> str:
        parts = {name: f"{self.counts[name]:,} {name.replace('_', ' ')}" for name in STATUSES}
        if self.completed_at_limit:
            parts["completed"] += f" ({self.completed_at_limit:,} of them cut short)"
        return ", ".join(part for name, part in parts.items() if self.counts[name])

    def reasons(self) -> list[Reason]:
        """Return the commonest reasons for which rows failed or were cut short."""
        commonest = self._reasons.most_common(MAX_REASONS_SHOWN)
        return [Reason(reason[0], rows, *self._firsts[reason]) for reason, rows in commonest]
