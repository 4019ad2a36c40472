"""A key's daily budget of tokens, as it stands now. lua/usage.lua keeps the account."""

from collections.abc import Sequence
from typing import NamedTuple

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.footprint import MAX_RESERVED_OPEN_ENDED
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.units import DAY

# A job without max_tokens first reserves so little of a budget that this many can start at once.
OPEN_ENDED_AT_ONCE = 16


class BudgetJson(TypedDict):
    used_tokens: int
    reserved_tokens: int
    left_tokens: int | None
    resets_at: int


class Budget(NamedTuple):
    most: int | None
    used: int = 0  # by the jobs that have ended today
    reserved: int = 0  # by the open ones
    day: int = 0  # since 1970, in UTC

    @property
    def unused(self) -> int | None:
        return None if self.most is None else self.most - self.used

    def to_reserve(self, spec: JobSpec) -> int | None:
        """Return the tokens that a job without max_tokens first reserves. None is all."""
        if self.most is None or not spec.is_open_ended:
            return None
        start = min(MAX_RESERVED_OPEN_ENDED, self.most // OPEN_ENDED_AT_ONCE)
        return min(spec.max_tokens, max(1, spec.min_tokens, start))

    def to_reserve_for_line(self, spec: JobSpec, cut_at: int) -> int | None:
        """Say the same for a batch's line. It reserves more, since a cut wastes all its work."""
        if self.most is None or not spec.is_open_ended:
            return None
        start = max(self.most // OPEN_ENDED_AT_ONCE, min(MAX_RESERVED_OPEN_ENDED, self.most // 4))
        return min(spec.max_tokens, max(1, spec.min_tokens, start, 2 * cut_at))

    def describe(self) -> BudgetJson:
        taken = self.used + self.reserved
        return {
            "used_tokens": self.used,
            "reserved_tokens": self.reserved,
            "left_tokens": None if self.most is None else max(0, self.most - taken),
            "resets_at": (self.day + 1) * DAY,
        }


def cut_at(redis: RedisClient, job_ids: Sequence[str]) -> int:
    """Return the most tokens that one of these jobs had made when a budget ended it, or 0."""
    found = redis.call_all([("HGET", key("job", each), "cut_at") for each in job_ids])
    return max(int(each or 0) for each in found)


def read_budget(redis: RedisClient, owner: str) -> Budget:
    most, *rest = redis.run("keys/budget", owner)
    return Budget(None if most == "" else most, *rest)
