"""Feeding one batch: keep a few of its jobs waiting, and write each line's result as it ends.

All that matters is in Redis before it is acted on, so another process can go on from any point.
"""

from collections.abc import Iterator
from itertools import islice

from tokenspool.tasks.batches.files import File, Files
from tokenspool.tasks.batches.lease import BatchLease, Directive, Entry, Result
from tokenspool.tasks.batches.store import Batch
from tokenspool.tasks.errors import StorageFullError
from tokenspool.tasks.jobs.job import OPEN
from tokenspool.tasks.jobs.store import Progress
from tokenspool.web.batches.lines import LineRequest, read_request, split_lines
from tokenspool.web.batches.processor import STOPPED, LineProcessor, Prepared, RetryLaterError
from tokenspool.web.http.services import Services

# Of lines that make no job, so that a step ends and the next can hear of a pause.
MAX_LINES_PER_STEP = 500
# Lines share their calls to Redis, in groups that are small enough to stall nobody.
MAX_GROUP_LINES = 32
MAX_GROUP_BYTES = 2**19
UNSTARTED = ("queued", 0)


class Feed:
    def __init__(self, services: Services, batch: Batch, file: File, lease: BatchLease):
        self._store = services.store
        self._files = Files(services.redis)
        self._file = file
        self._endpoint = batch.endpoint
        self._lease = lease
        self._processor = LineProcessor(services, batch, lease)
        self._flight = {entry.line: entry for entry in lease.flight()}
        self._unread = self._read(batch.line + 1, batch.offset)
        self._results: list[Result] = []
        self._group = 1
        self.settled = 0
        self.waiting = 0  # jobs, before the last step added to them

    @property
    def job_ids(self) -> list[str]:
        return [job_id for entry in self._flight.values() for job_id in entry.jobs]

    def step(self, ahead: int) -> None:
        """Write the results of ended lines, and submit more until `ahead` jobs are waiting."""
        directive = self._lease.hold()
        try:
            if directive in STOPPED:
                self._stop(directive)
            else:
                self.waiting = self._collect(directive)
                if directive == "run":
                    self._top_up(ahead - self.waiting)
        except RetryLaterError:
            # So that the little room that there may be is used, and little work is wasted.
            self._group = 1
        self._write_results()

    def _read(self, number: int, start: int) -> Iterator[tuple[Entry, LineRequest]]:
        for line in split_lines(self._files.read(self._file, start), number, start):
            if not line.is_blank:
                request = read_request(line, self._endpoint)
                yield Entry(line.number, line.start, line.end, request.custom_id), request

    def _collect(self, directive: Directive) -> int:
        """Settle the lines whose jobs have ended, and return how many jobs are waiting."""
        ids = self.job_ids
        progresses = dict(zip(ids, self._store.progress(ids), strict=True))
        waiting = 0
        for entry in [entry for entry in self._flight.values() if entry.jobs]:
            own: list[Progress] = list(filter(None, map(progresses.get, entry.jobs)))
            unstarted = all((each.status, each.last_event_id) == UNSTARTED for each in own)
            if len(own) < len(entry.jobs) or (directive == "pause" and unstarted):
                self._withdraw(entry)
            elif any(each.status in OPEN for each in own):
                # Lines that no live worker can hold must not keep back those that fit.
                waiting += sum(each.status == "queued" and not each.is_unmet for each in own)
            else:
                tokens = sum(each.last_event_id for each in own)
                if result := self._processor.result(entry, tokens, directive):
                    self._settle(result)
        return waiting

    def _top_up(self, wanted: int) -> None:
        lines = islice(self._unsubmitted(), MAX_LINES_PER_STEP)
        while wanted > 0 and (made := self._submit(islice(lines, self._group), wanted)) >= 0:
            wanted -= made
            self._group = min(2 * self._group, MAX_GROUP_LINES)

    def _submit(self, lines: Iterator[tuple[Entry, LineRequest]], wanted: int) -> int:
        """Submit one group of lines. Return how many jobs they made, or -1 if there were none."""
        entries: list[Entry] = []
        outcomes: list[Prepared | Result] = []
        made = size = 0
        for entry, request in lines:
            self._flight[entry.line] = entry
            entries.append(entry)
            outcomes.append(self._processor.prepare(entry, request))
            made, size = made + len(entry.jobs), size + entry.end - entry.start
            if made >= wanted or size > MAX_GROUP_BYTES:
                break
        if not entries:
            return -1
        self._lease.record(entries)
        for refusal in [each for each in outcomes if isinstance(each, Result)]:
            self._settle(refusal)
        try:
            self._processor.submit([each for each in outcomes if isinstance(each, Prepared)])
        except StorageFullError as error:
            # Fewer lines may fit, and others give room back once their results are written.
            in_flight = sum(bool(each.jobs) for each in self._flight.values())
            if len(entries) > 1 or in_flight > 1 or self._results:
                raise RetryLaterError from error
            self._settle(self._processor.without_room(entries[0], error))
        return made

    def _unsubmitted(self) -> Iterator[tuple[Entry, LineRequest]]:
        for entry in [entry for entry in self._flight.values() if not entry.jobs]:
            yield next(self._read(entry.line, entry.start))
        # Not `yield from`, which would close the reader along with this.
        while found := next(self._unread, None):
            yield found

    def _stop(self, directive: Directive) -> None:
        # The last in the queue first, so that no freed slot goes to a job of this batch.
        for entry in reversed(self._flight.values()):
            for job_id in reversed(entry.jobs):
                self._store.cancel(job_id)
        self._collect(directive)
        for entry in [entry for entry in self._flight.values() if not entry.jobs]:
            self._settle(self._processor.stopped(entry, directive))
        for entry, _ in self._unread:
            self._settle(self._processor.stopped(entry, directive))

    def _settle(self, result: Result) -> None:
        self._flight.pop(result.entry.line, None)
        self._results.append(result)
        size = sum(each.size for each in self._results)
        jobs = sum(len(each.entry.jobs) or 1 for each in self._results)
        if jobs >= MAX_GROUP_LINES or size > MAX_GROUP_BYTES or self._processor.is_suspect(result):
            self._write_results()

    def _write_results(self) -> None:
        if self._results:
            self._lease.settle(self._results)
            self.settled += len(self._results)
            self._results.clear()

    def _withdraw(self, entry: Entry) -> None:
        """Take a line's jobs back. It is submitted again when its turn comes."""
        if self._store.withdraw(entry.jobs):
            entry.jobs.clear()
