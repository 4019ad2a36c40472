"""The forms of a worker's calls, which the gateway checks before Redis sees them.

The store's functions trust their arguments, and every process reads what they store. So one
malformed record would fail everyone's requests. Each form takes its function's arguments in order.
"""

import re
from collections.abc import Sequence
from typing import Any, get_args

from pydantic_core import from_json

from tokenspool.tasks.jobs.events import Event, Token, load_entry
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.redis.records import compact

# It is canonical, since the store compares numbers as text.
COUNT = re.compile(r"0|[1-9][0-9]{0,11}")
INTEGER = re.compile(rf"-?(?:{COUNT.pattern})")
MILLISECONDS = re.compile(r"0|[1-9][0-9]{0,5}")
WORD = re.compile(r"\S{1,1000}")
NAME = re.compile(r"[^\x00-\x1f]{1,5000}")
OFFER = re.compile(r"[1-9][0-9]{0,11}/[^/\s]{1,100}/[^/\s]{0,1000}")
REASON = re.compile(r"[a-z_]{0,20}")
PROGRESS = re.compile(r"[0-9]{1,12} [0-9]{1,12}")
REPORTED = {"model": str, "host": str, "pid": int, "concurrency": int, "memory_bytes": int}
MEASURE = re.compile(r"_bytes|_tokens|_preemptions")
MODEL_FIELDS = ("name", "edition", "task", "dimensions", "facts", "tokenizer")


class Arguments:
    """Each method takes the next, and raises if that is missing or malformed."""

    def __init__(self, given: Sequence[bytes]):
        self._given = given
        self.taken = 0

    @property
    def has_more(self) -> bool:
        return self.taken < len(self._given)

    def raw(self) -> bytes:
        self.taken += 1
        return self._given[self.taken - 1]

    def text(self, pattern: str | re.Pattern[str] | None = None) -> str:
        text = self.raw().decode()
        _require(not pattern or re.fullmatch(pattern, text))
        return text

    def texts(self, *patterns: str | re.Pattern[str] | None) -> list[str]:
        return list(map(self.text, patterns))


def nothing(given: Arguments) -> None:
    pass


def add_vectors(given: Arguments) -> None:
    while given.has_more:
        *_, size = given.texts(WORD, None, COUNT, COUNT)
        _ending(given)
        for _ in range(int(size)):
            given.raw()


def append(given: Arguments) -> None:
    while given.has_more:
        is_plain, _, _, after, last = given.texts("(?:plain)?", WORD, None, COUNT, COUNT)
        # Tokens count towards usage, so a machine may claim only those that its entry has.
        entry, count = given.text(), int(last) - int(after)
        if count or is_plain:
            tokens = load_entry(int(last), from_json(entry))
            _require(len(tokens) == count > 0)
            _require(all(map(_is_token, tokens)))
        given.text()
        if not is_plain:
            _require(isinstance(_json(given.text()), str))
            given.texts(INTEGER, COUNT)
            _ending(given)


def beat(given: Arguments) -> None:
    given.texts(WORD, WORD, OFFER, COUNT, INTEGER)
    report = _json(given.text())
    _require(all(isinstance(report[name], kind) for name, kind in REPORTED.items()))
    _require(all(isinstance(report[name], int | float) for name in filter(MEASURE.search, report)))
    given.text(f"(?:{COUNT.pattern})?")


def claim(given: Arguments) -> None:
    given.texts(WORD, WORD, OFFER, WORD, INTEGER, INTEGER, INTEGER, "[01]", "[01]")


def leave(given: Arguments) -> None:
    given.texts(WORD, WORD)


def prompt_progress(given: Arguments) -> None:
    while given.has_more:
        given.texts(WORD, None, PROGRESS)


def release(given: Arguments) -> None:
    given.texts(WORD, WORD, "released|worker_failed")
    while given.has_more:
        given.text()


def stage(given: Arguments) -> None:
    given.texts(WORD, None, COUNT, None)


def loading(given: Arguments) -> None:
    given.texts(WORD, NAME, MILLISECONDS)


def publish(given: Arguments) -> None:
    _, name, *_ = given.texts(WORD, NAME, OFFER, WORD, "1")
    forms = (re.escape(name), WORD, "|".join(get_args(Kind)), COUNT, None, None)
    *_, facts, tokenizer = (given.texts(*pair)[1] for pair in zip(MODEL_FIELDS, forms, strict=True))
    Model.from_stored(facts, tokenizer)


def trouble(given: Arguments) -> None:
    given.text()
    if said := given.text():
        _require(list(map(type, _json(said))) == [str, str, int, str, str])
    given.text(MILLISECONDS)


def _is_token(event: Event) -> bool:
    return isinstance(event, Token) and type(event.token_id) is int and type(event.text) is str


def _ending(given: Arguments) -> None:
    """Take a finish reason, and the error that goes with it."""
    reason, problem = given.text(REASON), given.text()
    if reason == "error":
        error = _json(problem)
        _require(isinstance(error["code"], str) and isinstance(error["message"], str))


def _json(text: str) -> Any:
    compact(value := from_json(text))  # It refuses what no answer could hold, such as NaN.
    return value


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
