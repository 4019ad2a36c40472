"""The store as a worker uses it. Every write shows a lease, and is refused without it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.redis.broker import Messages
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import compact

RELEASES_PER_CALL = 25
# Most beats compare only the number of leases, in which a lost one and an unknown one cancel out.
# So every so many beats, the leases themselves are compared.
BEATS_PER_COMPARISON = 25
# As in lanes.lua and transitions.lua.
CRASHES_OF_A_SUSPECT = 2
CLEARING_TOKENS = 8


class Claim(NamedTuple):
    job_id: str
    lease: str
    attempt: int
    priority: int
    tokens: int  # how many earlier attempts have logged
    crashes: int  # its workers' crashes in a row; one that came after a token counts half
    spec: str

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= CRASHES_OF_A_SUSPECT


class Room(NamedTuple):
    """What a worker can take on."""

    slots: int  # how many are free
    low_slots: int = 2**31  # how many more low jobs it may hold
    has_uncleared: bool = False  # whether it has a job that a suspect may not run beside


class Claimed(NamedTuple):
    claims: list[Claim]
    made_way: list[str]  # the leases of the jobs that were preempted for these
    has_more: bool  # whether the call stopped at its limit, and should be made again
    next_look: float  # seconds until it may take a job that is left to another worker, or 0


class Append(NamedTuple):
    job_id: str
    lease: str
    after: int  # the id of the event before these
    tokens: int
    entry: str  # those tokens, as they are stored
    text: str
    held: str = ""
    cached_tokens: int = 0
    staged_bytes: int = 0  # the size of the prompt's logprobs, which `stage` has stored
    finish_reason: str | None = None
    error: dict[str, str] | None = None
    # The log's last token is this attempt's own, and no text is held back before or after these.
    is_plain: bool = False


class Appended(NamedTuple):
    lengths: list[int | None]  # of each job's log, or None where the attempt is over
    read: set[int]  # the indexes of the jobs that a client is streaming


class Beat(NamedTuple):
    has_model: bool
    is_present: bool  # whether the store sees the worker's subscription
    lost: list[str]  # leases that the worker has and the store has not
    unknown: list[str]  # leases that the store has and the worker has not
    pause: float  # seconds until the next beat
    may_claim: bool  # jobs wait that it might have room for, or owe a slot to


class Leases:
    """One worker's hold on the jobs of one queue."""

    def __init__(
        self,
        redis: RedisClient,
        queue: str,
        offer: Offer,
        worker: str,
        send: Callable[[Messages], None] = lambda messages: None,
    ):
        self._redis, self._queue, self._send = redis, queue, send
        self.worker = worker
        self._beats = 0
        self._who = (queue, worker, str(offer))

    def claim(self, prefix: str, room: Room, most: int, may_preempt: bool = False) -> Claimed:
        """Lease to free slots the jobs whose home the worker is, and up to `most` others.

        Each lease is `prefix` and a number. With `may_preempt`, also lease those to which the
        worker's running jobs owe their slots.
        """
        how = (room.slots, most, room.low_slots, int(room.has_uncleared), int(may_preempt))
        while True:
            answer = self._redis.run("jobs/claim", *self._who, prefix, *how)
            found, made_way, has_more, next_look_ms = answer
            # A call may only pass over overdue jobs, or list a deep queue under a new offer.
            if found or made_way or not has_more:
                break
        claims = [
            Claim(job_id, lease, attempt, int(priority), int(tokens), int(float(crashes)), spec)
            for job_id, lease, attempt, priority, tokens, crashes, spec in found
        ]
        return Claimed(claims, made_way, bool(has_more), next_look_ms / 1000)

    def append(self, appends: Sequence[Append]) -> Appended:
        """Log and publish tokens, and end the jobs that have a finish reason."""
        arguments: list[str | int] = []
        for each in appends:
            job_id, lease, after, tokens, entry, text, held, cached, staged, reason, error, _ = each
            form = "plain" if each.is_plain and tokens and not reason else ""
            arguments += form, job_id, lease, after, after + tokens, entry, text
            if not form:
                arguments += compact(held), cached, staged, reason or ""
                arguments.append(compact(error) if error else "")
        lengths, read = self._redis.run("jobs/append", *arguments)
        return Appended([None if n < 0 else n for n in lengths], set(read))

    def stage(self, claim: Claim, offset: int, piece: bytes) -> None:
        """Store a piece of the prompt's logprobs, ahead of the first token."""
        self._redis.run("jobs/stage", claim.job_id, claim.lease, offset, piece)

    def report_prompts(self, progress: Mapping[Claim, tuple[int, int]]) -> None:
        """Store how many tokens of each prompt are computed, and of how many."""
        each = ((c.job_id, c.lease, f"{done} {total}") for c, (done, total) in progress.items())
        self._redis.run("jobs/prompt_progress", *chain.from_iterable(each))

    def release(self, leases: Sequence[str], why: Literal["released", "worker_failed"]) -> int:
        """Hand jobs back, and return how many of these leases were still held."""
        released = 0
        for start in range(0, len(leases), RELEASES_PER_CALL):
            some = leases[start : start + RELEASES_PER_CALL]
            count, messages = self._redis.run("jobs/release", self._queue, self.worker, why, *some)
            self._send(messages)
            released += count
        return released

    def beat(
        self,
        slots: int,
        free: int,
        report: dict[str, Any],
        leases: Collection[str],
        low_slots: int | None = None,
    ) -> Beat:
        """Renew all of the worker's leases with one write.

        The store's leases are read only if it has another number of them, and now and then.
        """
        limit = "" if low_slots is None else low_slots
        has_model, is_present, count, pause_ms, may_claim = self._redis.run(
            "jobs/beat", *self._who, slots, free, compact(report), limit
        )
        ours = stored = set(leases)
        self._beats += 1
        if count != len(ours) or self._beats % BEATS_PER_COMPARISON == 0:
            stored = set(self._redis.call("HKEYS", key("running", self.worker)))
        lost, unknown = [lease for lease in leases if lease not in stored], sorted(stored - ours)
        pause = pause_ms / 1000
        return Beat(bool(has_model), bool(is_present), lost, unknown, pause, bool(may_claim))

    def leave(self) -> None:
        self._redis.run("jobs/leave", self._queue, self.worker)
