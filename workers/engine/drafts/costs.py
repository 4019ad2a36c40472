"""What a step of so many rows costs on this machine, and which drafted rows are worth that."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

# Between two knots, a step's time is a power of its rows. Beyond the last, it is in proportion.
KNOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 96)
# The first guess, in steps of one row: a few rows hide behind the reading of the weights.
CHEAP_ROWS, CHEAP_ROW_COST, ROW_COST = 4, 0.04, 0.16
# The variance of that guess at each exponent, and the correlation of neighbours.
FIRST_DOUBT, SMOOTHNESS = 0.25**2, 0.6
# Each comparison restores this share of the first doubt, since contexts grow and shrink.
DRIFT = 0.002
# The variance of the logarithm of two steps' ratio. A surprise of more deviations than this is
# more likely a hiccup of the machine, and counts for less the greater it is.
NOISE, PLAUSIBLE_SURPRISE = 0.1**2, 2.5
MIN_EXPONENT = 0.02
# Steps of one size teach nothing, so a wrong belief could keep itself alive.
MAX_STEPS_ALIKE = 16
# After a step the processor's caches are cold, so several cost little more than one.
COMPARISONS_PER_UPDATE = 4
# Drafts must promise this much more speed, for the Python around them.
MIN_GAIN = 1.01
# Up to so many rows, a GPU's step waits for the weights and not for its arithmetic.
FREE_ROWS = 128
# The host's work around a step, which the GPU waits for when drafts must be checked.
WAIT_SECONDS = 0.0007

_LOG_KNOTS = np.log(KNOTS)
# For each number of rows from 1 on, how much of each stretch between knots lies below it.
_SPANS = np.clip(
    np.log(np.arange(1, KNOTS[-1] + 1))[:, None] - _LOG_KNOTS[:-1], 0, np.diff(_LOG_KNOTS)
)
_STRETCHES = np.arange(len(KNOTS) - 1)
_FIRST_COVARIANCE = FIRST_DOUBT * SMOOTHNESS ** abs(_STRETCHES[:, None] - _STRETCHES)


class StepCosts(ABC):
    most_rows = sys.maxsize  # of a step with drafts
    unit_seconds = 0.0  # what a step of one row would take now; 0 until one is measured
    wait = 0.0  # what a step with drafts costs beyond its rows

    @abstractmethod
    def of(self, rows: int) -> float:
        """Return the time of a step, in steps of one row."""

    @abstractmethod
    def record(self, jobs: int, rows: int, seconds: float) -> None:
        """Hear of a step that had no prompt in it."""

    def worthwhile(self, drafts: Sequence[list[float]], rows: int, room: int) -> list[int]:
        """Choose how many tokens of each draft to add to `rows`, for the most tokens a second.

        `drafts` has their chances.
        """
        ranked = sorted((-chance, job) for job, each in enumerate(drafts) for chance in each)[:room]
        counts = [0] * len(drafts)
        for _, job in ranked[: self._count([-negated for negated, _ in ranked], rows)]:
            counts[job] += 1
        return counts

    def _count(self, chances: list[float], rows: int) -> int:
        tokens, taken, best = float(rows), 0, MIN_GAIN * rows / self.of(rows)
        for count, chance in enumerate(chances, 1):
            tokens += chance
            if (rate := tokens / (self.of(rows + count) + self.wait)) > best:
                taken, best = count, rate
        return taken


class MeasuredCosts(StepCosts):
    """A GPU's costs, from its times at the start: a step's own is hidden by the overlap."""

    most_rows = FREE_ROWS

    def __init__(self, seconds: Mapping[int, float]):
        rows = sorted(seconds)
        times = np.maximum.accumulate([seconds[each] for each in rows])
        self.unit_seconds = float(times[0])
        self.wait = WAIT_SECONDS / self.unit_seconds
        self._costs: list[float] = np.interp(range(FREE_ROWS + 1), rows, times / times[0]).tolist()

    def of(self, rows: int) -> float:
        return self._costs[min(rows, FREE_ROWS)]

    def record(self, jobs: int, rows: int, seconds: float) -> None:
        """Learn nothing."""


class LearnedCosts(StepCosts):
    """Learns how a step's time grows with its rows, by a Kalman filter over the exponents.

    It compares only steps that follow each other and decode equally many jobs, so that the
    contexts' lengths and the machine's load cancel out.
    """

    def __init__(self) -> None:
        cheap = np.minimum(KNOTS, CHEAP_ROWS)
        guess = 1 + CHEAP_ROW_COST * (cheap - 1) + ROW_COST * (np.array(KNOTS) - cheap)
        self._exponents = np.diff(np.log(guess)) / np.diff(_LOG_KNOTS)
        self._covariance = _FIRST_COVARIANCE.copy()
        self._costs = self._tabulate()
        self._last = (0, 0, 0.0)
        self._steps_alike = 0
        self._comparisons: list[tuple[int, int, float]] = []

    def of(self, rows: int) -> float:
        return self._costs[rows - 1] if rows <= KNOTS[-1] else self._costs[-1] * rows / KNOTS[-1]

    def record(self, jobs: int, rows: int, seconds: float) -> None:
        if seconds <= 0 or rows > KNOTS[-1]:
            return
        last_jobs, last_rows, last_seconds = self._last
        self._last = jobs, rows, seconds
        self._steps_alike = self._steps_alike + 1 if rows == last_rows else 0
        if jobs == last_jobs and rows != last_rows:
            self._comparisons.append((last_rows, rows, seconds / last_seconds))
        if len(self._comparisons) == COMPARISONS_PER_UPDATE:
            while self._comparisons:
                self._compare(*self._comparisons.pop())
            self._costs = self._tabulate()
        self.unit_seconds = seconds / self.of(rows)

    def _count(self, chances: list[float], rows: int) -> int:
        """Certain tokens are always taken, and a long run of equal steps is broken."""
        taken, certain = super()._count(chances, rows), chances.count(1)
        if self._steps_alike >= MAX_STEPS_ALIKE:
            taken = taken // 2 if taken else 1
        return max(certain, taken)

    def _compare(self, rows_before: int, rows: int, ratio: float) -> None:
        self._covariance += DRIFT * (_FIRST_COVARIANCE - self._covariance)
        spans = _SPANS[rows - 1] - _SPANS[rows_before - 1]
        shared = self._covariance @ spans
        variance = NOISE + spans @ shared
        surprise = math.log(ratio) - spans @ self._exponents
        variance = max(variance, (surprise / PLAUSIBLE_SURPRISE) ** 2)
        self._exponents += shared * (surprise / variance)
        self._covariance -= shared[:, None] * (shared / variance)

    def _tabulate(self) -> list[float]:
        costs: list[float] = np.exp(_SPANS @ self._exponents.clip(MIN_EXPONENT)).tolist()
        return costs
