"""A batch as its feeder uses it. Every write shows a lease, and is refused without it."""

import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

from tokenspool.tasks.batches.files import CHUNK_BYTES
from tokenspool.tasks.errors import raise_refusal
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.tasks.jobs.store import JOBS_PER_CALL
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import dump_large, load_record

Directive = Literal["run", "pause", "cancel", "expire"]


class LeaseLostError(Exception):
    """The batch has ended, or another process feeds it now."""


@dataclass
class Entry:
    """A line that was taken from the input and has no result yet."""

    line: int
    start: int
    end: int
    custom_id: str
    jobs: list[str] = field(default_factory=list)
    cut_at: int = 0  # the tokens of its answer, when its key's budget last cut that short
    model: str = ""  # as the line names it


class Result(NamedTuple):
    entry: Entry
    file: Literal["output", "error"]
    pieces: Iterable[bytes]  # of its line in that file
    size: int
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cut_short: int = 0  # 1 if the token limit ended its answer
    reason: str = ""  # why it failed. A line that the batch's end stopped has none.


class BatchLease:
    def __init__(self, redis: RedisClient, batch_id: str, lease: str, takeovers: int = 0):
        self._redis = redis
        self._lease = lease
        self.batch_id = batch_id
        self.seconds = redis.lease
        self.takeovers = takeovers  # how many there were since a feeder last made progress

    @classmethod
    def adopt(cls, redis: RedisClient) -> Self | None:
        """Lease a batch that has no feeder, if there is one."""
        lease = secrets.token_hex(12)
        found = redis.run("batches/adopt", lease)
        return cls(redis, found[0], lease, found[1]) if found else None

    def hold(self) -> Directive:
        directive: Directive = self._run("hold")
        return directive

    def forget_takeovers(self) -> None:
        self._run("forget_takeovers")

    def start(self, lines: Mapping[str, int], task: Kind = "generate") -> None:
        """Begin on so many lines for each model. Those that name none have an empty name."""
        model = next(iter(lines)) if len(lines) == 1 else ""
        counts = (word for pair in lines.items() for word in pair)
        raise_refusal(self._run("start", sum(lines.values()), model, task, *counts))

    def pin_model(self, name: str) -> str:
        """Fix the model of the lines that name none, and return the one that was fixed first."""
        return str(self._run("pin", name))

    def note_wait(self, reason: dict[str, Any] | None, stops_window: bool = False) -> None:
        """Say why the batch submits no lines, again and again while that lasts, or that it does."""
        self._run("wait", json.dumps(reason), int(stops_window))

    def fail(self, faults: Sequence[dict[str, Any]]) -> None:
        self._run("fail", json.dumps(faults))

    def record(self, entries: Sequence[Entry]) -> None:
        described: Iterable[tuple[int | str | bytes, ...]] = (
            (each.line, each.end, each.model, dump_large(vars(each))) for each in entries
        )
        self._run("record", *chain.from_iterable(described))

    def settle(self, results: Sequence[Result]) -> None:
        """Write lines' results, each once, and erase their jobs."""
        arguments: list[str | int | bytes] = []
        jobs = [job_id for result in results for job_id in result.entry.jobs]
        for entry, file, pieces, size, *usage, reason in results:
            is_long = size > CHUNK_BYTES
            if is_long and arguments:
                self._run("settle", "", *arguments)
                arguments.clear()
            # A long one is written ahead of the call that makes it part of the file.
            ahead = (
                sum(self._run("add_piece", file, *each) for each in enumerate(pieces))
                if is_long
                else 0
            )
            text = b"" if is_long else b"".join(pieces)
            arguments += (entry.line, entry.end, file, text, reason, ahead, size, *usage)
        self._run("settle", " ".join(jobs[:JOBS_PER_CALL]), *arguments)
        # If this process dies now, the others expire.
        for job_id in jobs[JOBS_PER_CALL:]:
            self._redis.run("jobs/delete", job_id)

    def suspects(self) -> dict[int, list[str]]:
        """List, for each line, the processes that began work on it and did not end it."""
        with self._redis.commands() as client:
            stored: Any = client.hgetall(key("suspects", self.batch_id))
        return {int(line): processes.split() for line, processes in stored.items()}

    def suspect(self, line: int, processes: Sequence[str]) -> None:
        self._run("suspect", line, " ".join(processes))

    def flight(self) -> list[Entry]:
        """List what earlier feeders recorded and did not settle, in the input's order."""
        with self._redis.commands() as client:
            stored: Any = client.hvals(key("flight", self.batch_id))
        known = sorted(map(json.loads, stored), key=lambda each: int(each["line"]))
        return [load_record(Entry, each) for each in known]

    def _run(self, verb: str, *arguments: str | int | bytes) -> Any:
        answer = self._redis.run(f"batches/{verb}", self.batch_id, self._lease, *arguments)
        if answer is None:
            raise LeaseLostError
        return answer
