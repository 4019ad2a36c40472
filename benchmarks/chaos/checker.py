"""Judging what readers saw. It imports nothing of the product."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

Event = dict[str, Any]

# In log probability. Rounding in float32 moves one by about a hundredth of this.
NEAR_TIE = 1e-3
# Of a greedy key's jobs, those that may start ahead of another key's, as when workers come back.
MAX_PASSING = 16


@dataclass
class Record:
    """One submitted request, and all that was seen of it."""

    number: int
    request: dict[str, Any]
    undisturbed: list[Event]  # with each token's two likeliest alternatives
    was_cancelled: bool = False
    readers: list[list[Event]] = field(default_factory=list)
    job: dict[str, Any] | None = None


@dataclass
class Visit:
    """A well-behaved key's job, made while another key misbehaves."""

    job: dict[str, Any] | None  # None if it was refused
    greedy_starts: list[float]  # when each of the other key's jobs started


@dataclass
class Verdict:
    problems: list[tuple[str, int, str]] = field(default_factory=list)  # kind, number, detail
    near_ties: list[str] = field(default_factory=list)


def check(records: Iterable[Record], listed_numbers: Iterable[int]) -> Verdict:
    """`listed_numbers` has each job of the store, by the number of its request."""
    verdict, stored = Verdict(), Counter(listed_numbers)
    for record in records:
        found = _problems(record, stored[record.number], verdict.near_ties)
        verdict.problems += [(kind, record.number, detail) for kind, detail in found]
    return verdict


def check_visits(visits: Iterable[Visit]) -> Iterator[tuple[str, int, str]]:
    """Judge a wait by who passed the job, since in seconds it also holds the other faults."""
    for number, visit in enumerate(visits):
        if not (job := visit.job) or job["status"] != "completed":
            yield "stuck", number, "of the well-behaved key: it was refused, or did not complete"
            continue
        passed = sum(job["created_at"] < at < job["started_at"] for at in visit.greedy_starts)
        if passed > MAX_PASSING:
            yield "stuck", number, f"of the well-behaved key: {passed} of another's jobs passed it"


def check_cancels(
    answered: dict[str, str], jobs: Iterable[dict[str, Any]]
) -> Iterator[tuple[str, int, str]]:
    """A job must still have the end that its cancel was answered with."""
    statuses = {job["id"]: job["status"] for job in jobs}
    for number, (job_id, status) in enumerate(answered.items()):
        if (now := statuses.get(job_id, "not stored")) != status:
            yield "lost", number, f"of the cancels: {job_id} was {status}, and is {now}"


def _problems(record: Record, copies: int, near_ties: list[str]) -> Iterator[tuple[str, str]]:
    job = record.job
    if copies > 1:
        yield "duplicated", f"the store has {copies} jobs for it"
    if not copies or not job:
        yield "lost", "the store does not have it"
    elif job["status"] in ("queued", "running"):
        yield "stuck", f"{job['id']} is still {job['status']}"
    elif job["status"] != "completed" and not (
        record.was_cancelled and job["status"] == "cancelled"
    ):
        yield "lost", f"{job['id']} ended as {job['status']}: {job['error']}"
    else:
        yield from _differences(record, job, near_ties)


def _differences(
    record: Record, job: dict[str, Any], near_ties: list[str]
) -> Iterator[tuple[str, str]]:
    views = [[_essence(event) for event in events] for events in record.readers]
    seen = record.readers[0]
    ids = [event["id"] for event in seen]
    if any(view != views[0] for view in views):
        yield "altered", f"the readers of {job['id']} saw different events: {_parting(views)}"
    elif len(set(ids)) < len(ids):
        yield "duplicated", f"an event of {job['id']} came twice"
    elif ids != list(range(1, job["last_event_id"] + 1)) or seen[-1].get("status") != job["status"]:
        yield "lost", f"events of {job['id']} are missing"
    elif "".join(event["text"] for event in seen) != job["text"]:
        yield "altered", f"the text of {job['id']} is not that of its events"
    else:
        # A cancelled job is the start of the undisturbed one, with an end of its own.
        compared = seen if job["status"] == "completed" else seen[:-1]
        for ours, theirs in zip(compared, record.undisturbed, strict=False):
            if _essence(ours) == _essence(theirs):
                continue
            where = f"{job['id']} at event {ours['id']}"
            if (gap := _gap(record.request, ours, theirs)) < NEAR_TIE:
                near_ties.append(f"{where}, by {gap:.1e}")
            else:
                yield "altered", f"{where} has {_essence(ours)}, not {_essence(theirs)}"
            break


def _parting(views: list[list[tuple[Any, ...]]]) -> tuple[Any, ...]:
    """Return what each reader has at the first place where they differ, or None for nothing."""
    return next(each for each in zip_longest(*views) if len(set(each)) > 1)


def _gap(request: dict[str, Any], ours: Event, theirs: Event) -> float:
    """How near a greedy choice was. For any other difference, no tie can be shown."""
    chances = {each["token_id"]: each["logprob"] for each in theirs.get("top_logprobs", ())}
    is_greedy = request.get("temperature") == 0
    if is_greedy and ours.get("token_id") in chances and ours["token_id"] != theirs["token_id"]:
        return float(abs(theirs["logprob"] - chances[ours["token_id"]]))
    return float("inf")


def _essence(event: Event) -> tuple[Any, ...]:
    return tuple(map(event.get, ("id", "event", "token_id", "text", "status", "finish_reason")))
