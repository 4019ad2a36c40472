"""Making one call to Redis for the like calls of many requests."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

Question = TypeVar("Question")
Answer = TypeVar("Answer")


class Combine(Protocol):
    """Turns a function of many questions into one that each caller asks its own.

    The function may answer only the first few. It is then asked the rest.
    """

    def __call__(
        self, ask_all: Callable[[Sequence[Question]], Sequence[Answer]], /
    ) -> Callable[[Question], Answer]: ...


def one_by_one(
    ask_all: Callable[[Sequence[Question]], Sequence[Answer]], /
) -> Callable[[Question], Answer]:
    return lambda question: ask_all([question])[0]
