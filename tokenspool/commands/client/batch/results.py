"""What a run leaves: the results file, and a summary of what became of the rows."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from tokenspool.commands.client.batch.journal import Journal
from tokenspool.commands.client.console import tell
from tokenspool.errors import StartError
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


@contextmanager
def replacing(path: Path, journal: Journal) -> Iterator[IO[bytes]]:
    """Yield a draft, which then takes the path's place at one stroke, and destroys no edits."""
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("wb") as file:
            yield file
        new, last = _digest(draft), journal.last_written()
        if path.is_file() and path.stat().st_size and _digest(path) not in (new, last):
            if new == last:
                tell(f"{path} was edited, and there are no new results, so it stays as it is.")
                return
            names = (path.with_stem(f"{path.stem}.edited-{number}") for number in count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            why = "was edited since it was written" if last else "may have edits"
            tell(f"{path} {why}, so it is set aside as {aside}.")
        os.replace(draft, path)
        journal.note_written(new)
    except OSError as error:
        # Windows does not replace or delete a file that a program, such as Excel, has open.
        advice = " Close it if a program has it open." if isinstance(error, PermissionError) else ""
        raise StartError(
            f"cannot write {path}: {error.strerror}.{advice}"
            " No result is lost; run it again to write them."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
