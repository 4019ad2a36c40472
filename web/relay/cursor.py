"""One reader's place in one job's log. It gives each event once, in order, or says why not."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, cast

from gevent.event import Event as Signal

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.events import End, Event, Token
from tokenspool.tasks.jobs.job import OPEN
from tokenspool.tasks.jobs.store import LogPage, Progress, Store
from tokenspool.tasks.jobs.timings import PromptProgress
from tokenspool.tasks.redis.client import key
from tokenspool.web.relay.shortcut import Shortcut

# A reader that is further behind than this goes back to the log, so its memory is bounded.
MAX_INBOX_EVENTS = 128


class Status(NamedTuple):
    status: str | None  # None: Redis has been away since the reader came
    queue_position: int | None
    prompt_progress: PromptProgress | None = None


class Lost(NamedTuple):
    """The stream cannot go on."""

    code: str
    message: str


Update = Status | list[Token] | End | Lost
Updates = Generator[tuple[int, Update], None, None]  # each with the index of its job

GONE = Lost("job_not_found", "The job does not exist: it was deleted, or has expired.")
REWRITTEN = Lost(
    "log_rewritten",
    "The job's log does not have the events that this reader has: Redis lost its last writes,"
    " or the offset is wrong. Read the job again from the start.",
)


class Cursor:
    def __init__(
        self,
        store: Store,
        job_id: str,
        after: int,
        wake: Signal,
        sees: Callable[[str], bool],
        shortcut: Shortcut | None = None,
        index: int = 0,
    ):
        self._store = store
        self.job_id = job_id
        self.channel = key("events", job_id)
        self._after = after
        self._wake = wake
        # Whether the reader may see an owner's jobs. The route cannot check that while Redis is
        # away, so the cursor does.
        self._sees = sees
        # The checksum of the last token given, to notice a rewritten log.
        self._check: int | None = None
        self._inbox: list[Event] = []
        self._must_read = True
        self._blocked = False  # whether Redis is away; the poll says when to try again
        self._is_ahead = False  # whether the reader has tokens that the log lost, and may get back
        self._told: Status | None = None
        self.status = Status(None, None)
        self.is_quiet = False
        self.is_done = False
        self._shortcut, self._index = shortcut, index
        self._is_live = False  # whether it has given tokens, and has caught up with the log

    def receive(self, events: Sequence[Event]) -> None:
        """Take the events of one entry."""
        self.is_quiet = False
        shortcut, last = self._shortcut, events[-1]
        follows_on = self._is_live and events[0].id == self._after + 1
        if follows_on and shortcut and shortcut.is_open and isinstance(last, Token):
            self._after, self._check = last.id, last.check
            shortcut.send(self._index, cast("list[Token]", events))
            return
        self._is_live = False
        if len(self._inbox) < MAX_INBOX_EVENTS and not (self._is_ahead or self._blocked):
            self._inbox += events
            self._wake.set()
        else:
            self.read_again()

    def read_again(self) -> None:
        self._must_read, self._blocked, self._is_live = True, False, False
        self._wake.set()

    def compare(self, progress: Progress | None) -> None:
        """Catch up with the job's polled progress, in case a message was missed."""
        known = (self.status.status, self._after)
        if self._blocked or not progress or (progress.status, progress.last_event_id) != known:
            self.read_again()
        elif progress.queue_position != self.status.queue_position:
            self.status = Status(progress.status, progress.queue_position)
            self._wake.set()

    def take(self) -> list[Update]:
        """Return what is new. It reads at most one page, and wakes the reader if there is more."""
        events, self._inbox = self._inbox, []
        if self._blocked or self.is_done:
            return []
        if self._must_read:
            return self._read()
        events = [event for event in events if event.id > self._after]
        if any(event.id != number for number, event in enumerate(events, self._after + 1)):
            return self._read()
        return self._give(events)

    def _read(self) -> list[Update]:
        self._must_read = False
        try:
            # Read from the last event given, to check that the log still has that very event.
            page = self._store.read(self.job_id, max(self._after, 1))
            is_seen = page and self._sees(page.owner)
        except RedisAwayError:
            self._must_read = self._blocked = True
            return []
        events = self._continuation(page) if page and is_seen else GONE
        if isinstance(events, Lost):
            self.is_done = True
            return [events]
        return self._give(events)

    def _continuation(self, page: LogPage) -> list[Event] | Lost:
        status, position, last_event_id, _ = page.progress
        events = page.events
        if status in OPEN:
            self.status = Status(status, position, page.prompt_progress)
        was_ahead, self._is_ahead = self._is_ahead, last_event_id < self._after
        if self._is_ahead:
            return [] if status in OPEN else REWRITTEN
        if self._after:
            given = events.pop(0)
            if isinstance(given, End):
                self.is_done = True
                return [] if self._check is None and not was_ahead else REWRITTEN
            if self._check not in (None, given.check):
                return REWRITTEN
            self._check = given.check
        if self._after + len(events) < last_event_id:
            self.read_again()
        return events

    def _give(self, events: list[Event]) -> list[Update]:
        updates: list[Update] = []
        if self.status.status and self.status != self._told:
            self._told = self.status
            updates.append(self.status)
        if not events:
            return updates
        last = events[-1]
        self._after = last.id
        if tokens := [event for event in events if isinstance(event, Token)]:
            self._check = tokens[-1].check
            if self.status.prompt_progress:  # A token says that the prompt is done.
                self.status = self._told = self.status._replace(prompt_progress=None)
            self._is_live = not (self._must_read or self._inbox or isinstance(last, End))
            updates.append(tokens)
        if isinstance(last, End):
            self.is_done = True
            updates.append(last)
        return updates
