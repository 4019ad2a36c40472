"""A key's daily budget of tokens, as it stands now. lua/usage.lua keeps the account."""

from typing import NamedTuple

from typing_extensions import TypedDict

from tokenspool.tasks.redis.client import RedisClient

DAY = 86400


class BudgetJson(TypedDict):
    used_tokens: int
    reserved_tokens: int
    left_tokens: int | None
    resets_at: int


class Budget(NamedTuple):
    most: int | None
    used: int  # by the jobs that have ended today
    reserved: int  # by the open ones
    day: int  # since 1970, in UTC

    def describe(self) -> BudgetJson:
        taken = self.used + self.reserved
        return {
            "used_tokens": self.used,
            "reserved_tokens": self.reserved,
            "left_tokens": None if self.most is None else max(0, self.most - taken),
            "resets_at": (self.day + 1) * DAY,
        }


def read_budget(redis: RedisClient, owner: str) -> Budget:
    most, *rest = redis.run("keys/budget", owner)
    return Budget(None if most == "" else most, *rest)
