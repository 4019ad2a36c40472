"""Tokens by day, key and model, as Redis counts them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from tokenspool.tasks.redis.client import RedisClient, key

EPOCH = date(1970, 1, 1)
COUNTS = ("jobs", "prompt_tokens", "cached_tokens", "completion_tokens")


class Group(NamedTuple):
    day: date
    owner: str
    model: str


class Tally(NamedTuple):
    """A group's counts since Redis began counting its day. They only grow."""

    group: Group
    since: int
    counts: tuple[int, ...]  # in the order of COUNTS


@dataclass(frozen=True)
class Selection:
    """From one day through another. None is every owner, or every model."""

    start: date = date.min
    end: date = date.max
    owners: frozenset[str] | None = None
    model: str | None = None  # its name, or the last part of that

    def has(self, group: Group) -> bool:
        is_model = self.model in (None, group.model, group.model.rpartition("/")[2])
        return is_model and (self.owners is None or group.owner in self.owners)


def read_tallies(redis: RedisClient, wanted: Selection) -> Iterator[Tally]:
    for number, since in _hash(redis, key("usage_days")).items():
        if wanted.start <= (day := EPOCH + timedelta(int(number))) <= wanted.end:
            found: dict[Group, dict[str, int]] = {}
            for field, amount in _hash(redis, key("daily_usage", number)).items():
                name, owner, model = field.split(" ", 2)
                found.setdefault(Group(day, owner, model), {})[name] = int(amount)
            for group in filter(wanted.has, found):
                yield Tally(group, int(since), tuple(found[group].get(n, 0) for n in COUNTS))


def add_up(tallies: Iterable[Tally]) -> list[tuple[Group, tuple[int, ...]]]:
    """Sum each group's tallies, in order. Of two readings of one tally, the later counts."""
    latest = {each[:2]: each for each in sorted(tallies)}
    sums: dict[Group, tuple[int, ...]] = {}
    for group, _, counts in latest.values():
        sums[group] = tuple(map(sum, zip(counts, sums.get(group, (0,) * len(COUNTS)), strict=True)))
    return list(sums.items())


def _hash(redis: RedisClient, name: str) -> dict[str, str]:
    with redis.commands() as client:
        return dict(client.hgetall(name))  # type: ignore[arg-type]
