"""Which models get a device's memory, and which give it up. This decides, and does nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, TypeVar

# A busy model's turn is this many times as long as its swap, so a seventh of the time is swapping.
TURN_PER_SWAP = 6
# Within its turn, a model is idle only after a pause, since a client's next job may be on its way.
MIN_PAUSE, PAUSE_PER_SWAP = 0.5, 0.25


class Want(IntEnum):
    """Why a replica should be loaded, the most urgent first."""

    FIRST = 1  # Its model is needed, and loaded nowhere. It may take a busy model's memory.
    MORE = 2  # Its model has a backlog. It may take an idle model's memory.
    SPARE = 3  # It is loaded ahead of any job, if memory is free.


@dataclass(eq=False)
class Replica:
    """One copy of a model, on a device or spread over several."""

    model: str
    devices: frozenset[int]
    share: float = 0.0  # the part of each device's memory that it holds, or would get
    limit: float = 1.0  # the most that the shares on one device may add up to
    state: Literal["stopped", "starting", "serving", "stopping"] = "stopped"
    want: Want | None = None
    wanted_since: float = 0.0
    idle_since: float | None = None  # since when its model is idle, or None if that is busy
    has_twin: bool = False  # Its model has another replica that is loaded.
    swap_began: float | None = None
    swap_seconds: float = 0.0  # how long its last swap took
    turn_ends: float = math.inf
    _owed: float = 0.0

    def begin_swap(self, victims: Sequence["Replica"], now: float) -> None:
        """Note that room is being made for it. It inherits what is left of the victims' turns."""
        if self.swap_began is None:
            self.swap_began, self.turn_ends, self._owed = now, math.inf, 0.0
        for each in victims:
            left = min(each.turn_ends - now, TURN_PER_SWAP * each.swap_seconds)
            self._owed = max(self._owed, left)

    def end_swap(self, now: float) -> None:
        """Begin its turn, now that it makes new tokens for the jobs that it has taken over."""
        if self.swap_began is not None:
            self.swap_seconds, self.swap_began = now - self.swap_began, None
            self.turn_ends = now + TURN_PER_SWAP * self.swap_seconds + self._owed

    def yields_to(self, other: "Replica", now: float) -> bool:
        if self.state != "serving" or self.model == other.model or other.want == Want.SPARE:
            return False
        pause = max(MIN_PAUSE, PAUSE_PER_SWAP * self.swap_seconds)
        is_idle = self.idle_since is not None and now - self.idle_since >= pause
        is_over = now >= self.turn_ends
        return is_idle or is_over if other.want == Want.FIRST else is_idle and is_over


R = TypeVar("R", bound=Replica)


def next_moves(replicas: Sequence[R], now: float) -> Iterator[tuple[R, list[R]]]:
    """Yield each replica whose turn it is, with those that hold the memory which it is to have.

    The caller marks it as starting if there are none, and else stops those. Models go in the order
    in which they came to wait: while one waits for a device, later ones get only its free memory.
    """
    reserved: set[int] = set()
    placed: set[str] = set()
    wanted = [each for each in replicas if each.state == "stopped" and each.want]
    wanted.sort(key=lambda r: (r.want, r.wanted_since, _harm(_victims(r, replicas, now))))
    for each in wanted:
        if each.want == Want.FIRST and each.model in placed:
            continue
        victims = _victims(each, replicas, now)
        is_changing = any(r.state == "stopping" and r.devices & each.devices for r in replicas)
        if victims is not None and not (each.devices & reserved and (victims or is_changing)):
            placed.add(each.model)
            yield each, victims
        if victims != [] and each.want == Want.FIRST:
            reserved |= each.devices


def _victims(wanted: R, replicas: Sequence[R], now: float) -> list[R] | None:
    """Choose whose memory a replica gets, or return None if too few must yield yet."""
    staying = [r for r in replicas if r.state != "stopped" and r.devices & wanted.devices]
    willing = [r for r in staying if r.state == "stopping" or r.yields_to(wanted, now)]
    staying = [each for each in staying if each not in willing]
    if not _fits(wanted, staying):
        return None
    victims = []
    for each in sorted(willing, key=_worth, reverse=True):
        if _fits(wanted, [*staying, each]):
            staying.append(each)
        else:
            victims.append(each)
    return victims


def _fits(wanted: Replica, others: Sequence[Replica]) -> bool:
    for device in wanted.devices:
        here = [wanted, *(each for each in others if device in each.devices)]
        if len(here) > 1 and sum(r.share for r in here) > min(r.limit for r in here) + 1e-9:
            return False
    return True


def _worth(replica: Replica) -> tuple[int, float]:
    """Rank replicas by how much their memory is worth to them: least to the one idle longest."""
    if replica.state == "stopping":
        return 1, 0
    if replica.idle_since is not None:
        return 2, replica.idle_since
    return 3 if replica.has_twin else 4, replica.turn_ends


def _harm(victims: Sequence[Replica] | None) -> tuple[int, float]:
    return (5, 0) if victims is None else max(map(_worth, victims), default=(0, 0))
