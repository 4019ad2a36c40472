"""--sample: what a few rows gave, and how long the rest would take."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from tokenspool.client.blocking import Client
from tokenspool.client.calls import Call
from tokenspool.client.errors import ApiError
from tokenspool.commands.client.console import tell
from tokenspool.tables.batch.outcomes import Entry, outcome
from tokenspool.units import DAY, show_count

MAX_ANSWERS_SHOWN = 20
MAX_CHARACTERS_SHOWN = 300
UNITS = (("days", DAY), ("h", 3600), ("min", 60))


def show_answers(entries: Iterable[Entry]) -> None:
    for entry in islice((each for each in entries if each.answer), MAX_ANSWERS_SHOWN):
        found = outcome(entry)
        text = found.columns["error" if found.kind == "failed" else "output"]
        more = "..." if len(text) > MAX_CHARACTERS_SHOWN else ""
        mark = "" if found.kind == "completed" else f", {found.kind.replace('_', ' ')}"
        tell(f"{entry.place}{mark}: {text[:MAX_CHARACTERS_SHOWN]}{more}")


def count_slots(client: Client) -> int:
    """Count the jobs that the server runs at once, or return 0 if this key may not ask."""
    with suppress(ApiError):
        workers = client.send(Call("GET", "/v1/workers"))["data"]
        return sum(worker["concurrency"] for worker in workers)
    return 0


def seconds_per_row(entries: Iterable[Entry], clocked: float | None) -> float | None:
    """Divide the time during which any of the rows was running by the number of rows.

    OpenAI's routes do not say when a job ran. For those, return `clocked`, which this process has
    timed.
    """
    spans = sorted(each.answer["span"] for each in entries if each.answer and "span" in each.answer)
    busy, reached = 0.0, 0.0
    for start, end in spans:
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return busy / len(spans) if spans else clocked


def tell_estimate(seconds: float, rows: int, sampled: int, slots: int) -> None:
    pace = f"At this pace the other {show_count(rows, 'row')} would take about {duration(seconds)}."
    if sampled >= slots:
        tell(pace)
        return
    # The sample left slots idle. Using them may gain nothing, or speed the run up in proportion.
    tell(
        f"{pace} The server runs {slots} at once, which may cut that to"
        f" {duration(seconds * sampled / slots)}; --sample {2 * slots} tells more exactly."
    )


def duration(seconds: float) -> str:
    unit, size = next((each for each in UNITS if seconds >= 1.5 * each[1]), ("s", 1))
    amount = seconds / size
    return f"{amount:.1f} {unit}" if amount < 10 else f"{amount:,.0f} {unit}"
