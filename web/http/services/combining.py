"""Sharing one call to Redis among the requests that are served in one turn of the event loop."""

from collections.abc import Callable, Sequence
from typing import cast

import gevent
from gevent.event import AsyncResult

from tokenspool.tasks.combining import Answer, Question


def combined(
    ask_all: Callable[[Sequence[Question]], Sequence[Answer]], /
) -> Callable[[Question], Answer]:
    """Make a function whose callers wait only until the others that are ready have asked too."""
    asked: list[tuple[Question, AsyncResult[Answer]]] = []

    def answer_all() -> None:
        waiting = asked.copy()
        asked.clear()
        try:
            while waiting:
                answers = ask_all([question for question, _ in waiting])
                for (_, result), answer in zip(waiting, answers, strict=False):
                    result.set(answer)
                del waiting[: len(answers)]
        except Exception as error:
            for _, result in waiting:
                result.set_exception(error)

    def ask(question: Question) -> Answer:
        if not asked:
            gevent.spawn(answer_all)
        result: AsyncResult[Answer] = AsyncResult()
        asked.append((question, result))
        return cast(Answer, result.get())

    return ask
