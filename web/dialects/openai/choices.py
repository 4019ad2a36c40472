"""What chat completions and completions share: one job a choice, under one id, with usage."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.events import End, Token
from tokenspool.tasks.jobs.job import Job
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.view import ChoiceView
from tokenspool.web.dialects.openai.jobs import created
from tokenspool.web.http.access.callers import no_such_job
from tokenspool.web.http.request.answers import JsonArray, in_chunks, json_pieces
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.wire import public_id, wire_json
from tokenspool.web.relay.cursor import Lost, Status, Update
from tokenspool.web.submit.foreground import check_completed

KEEP_ALIVE = ": keep-alive\n\n"
DONE = "data: [DONE]\n\n"
TOKENS_PER_PAGE = 128

V = TypeVar("V", bound=ChoiceView)
# The type of a whole answer's `object` field, and that of one of its choices.
Name = TypeVar("Name", bound=str)
Shown = TypeVar("Shown")


class UsageJson(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Envelope(TypedDict, Generic[Name]):
    id: str
    object: Name
    created: int
    model: str


class Whole(Envelope[Name], Generic[Name, Shown]):
    """A subclass names `object` and `choices` again, since pydantic fills in no base's types."""

    choices: JsonArray[Shown]
    usage: UsageJson


class Log:
    """A completed job's tokens, which are read once, a page at a time. After them it has `end`."""

    end: End

    def __init__(self, job: Job, store: Store):
        self._job, self._store = job, store

    def pages(self) -> Iterator[list[Token]]:
        events = self._store.answer_events(self._job)
        while page := list(islice(events, TOKENS_PER_PAGE)):
            yield [event for event in page if isinstance(event, Token)]
            if isinstance(end := page[-1], End):
                check_completed(end)
                self.end = end
                return
        raise no_such_job(self._job.id)


class Choice(ABC, Generic[V, Name, Shown]):
    """One job's log as a choice, which is shown either whole or as a stream, but not both."""

    id_prefix: ClassVar[str]
    whole_object: Name
    chunk_object: ClassVar[str]

    def __init__(self, index: int, job_id: str, view: V, store: Store):
        self.index, self.job_id, self.view, self.store = index, job_id, view, store
        self._head = self._tail = ""

    @property
    def reasoning_tokens(self) -> int:
        return 0

    def open(self, head: str, tail: str) -> None:
        """Begin a stream, in which each chunk is a choice's JSON between `head` and `tail`."""
        self._head, self._tail = head, tail

    def chunk(self, **fields: Any) -> str:
        choice = {"index": self.index, "logprobs": None, "finish_reason": None, **fields}
        return self._head + wire_json(choice) + self._tail

    def long_chunk(self, **fields: Any) -> Iterator[str]:
        """Yield a chunk in pieces, for fields that hold JsonArrays."""
        yield self._head
        yield from map(bytes.decode, json_pieces({"index": self.index, **fields}))
        yield self._tail

    def preamble(self) -> Iterator[str]:
        """Yield what comes before the first token's chunk, once that token is there."""
        yield from ()

    def around_text(self, **fields: Any) -> tuple[str, str]:
        """Return a chunk's JSON before and after its text, which is where `fields` have a NUL."""
        before, _, after = self.chunk(**fields).rpartition(wire_json("\0"))
        return before, after

    def counted(self, usage: dict[str, int]) -> dict[str, int]:
        """Return this choice's share of the usage.

        A prompt counts once, however many choices it has.
        """
        shared = {"prompt_tokens": 0, "cached_tokens": 0} if self.view["choice"] else {}
        return usage | shared | {"reasoning_tokens": self.reasoning_tokens}

    @abstractmethod
    def chunks(self, tokens: list[Token]) -> str: ...

    @abstractmethod
    def last_chunks(self, end: End) -> str: ...

    @abstractmethod
    def whole(self, log: Log) -> Shown:
        """Show the choice. It reads all of `log`, and keeps what is long in JsonArrays."""


def show_whole(
    kind: type[Choice[Any, Name, Shown]], jobs: Sequence[Job], store: Store
) -> Whole[Name, Shown]:
    choices = [kind(index, job.id, job.view, store) for index, job in enumerate(jobs)]
    shown: JsonArray[Shown] = JsonArray()
    counts = []
    for job, choice in zip(jobs, choices, strict=True):
        log = Log(job, store)
        shown.append(choice.whole(log))
        counts.append(choice.counted(log.end.usage))
    envelope = _envelope(choices[0], choices[0].whole_object)
    return {**envelope, "choices": shown, "usage": _usage(counts)}


def show_stream(
    choices: Sequence[Choice[Any, Any, Any]],
    updates: Iterable[tuple[int, Update]],
    with_usage: bool,
) -> Generator[str, None, None]:
    head = f"data: {wire_json(_envelope(choices[0], choices[0].chunk_object))[:-1]}"
    for choice in choices:
        choice.open(head + ', "choices": [', '], "usage": null}\n\n' if with_usage else "]}\n\n")
    counts, unbegun = [], set(range(len(choices)))
    try:
        for index, update in updates:
            if isinstance(update, list):
                if index in unbegun:
                    unbegun.remove(index)
                    yield from in_chunks(choices[index].preamble())
                yield choices[index].chunks(update) or KEEP_ALIVE
            elif isinstance(update, Status):
                yield KEEP_ALIVE
            else:
                check_completed(update)
                assert not isinstance(update, Lost)
                yield choices[index].last_chunks(update)
                counts.append(choices[index].counted(update.usage))
    except ApiError as error:
        # No [DONE] follows, so even a client that ignores this error does not see a success.
        yield f"data: {wire_json({'error': error.describe()})}\n\n"
        return
    usage = f'{head}, "choices": [], "usage": {wire_json(_usage(counts))}}}\n\n'
    yield usage + DONE if with_usage else DONE


def _envelope(first: Choice[Any, Any, Any], name: Name) -> Envelope[Name]:
    return {
        "id": public_id(first.id_prefix, first.job_id),
        "object": name,
        "created": created(first.job_id),
        "model": first.view["model"],
    }


def _usage(counts: list[dict[str, int]]) -> UsageJson:
    total = {name: sum(each[name] for each in counts) for name in counts[0]}
    return {
        "prompt_tokens": total["prompt_tokens"],
        "completion_tokens": total["completion_tokens"],
        "total_tokens": total["prompt_tokens"] + total["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": total["cached_tokens"]},
        "completion_tokens_details": {"reasoning_tokens": total["reasoning_tokens"]},
    }
