"""Feeding one batch: keep a few of its jobs waiting, and write each line's result as it ends.

All that matters is in Redis before it is acted on, so another process can go on from any point.
"""

import time
from collections.abc import Iterable, Iterator
from itertools import islice

from tokenspool.tasks.batches.files import File
from tokenspool.tasks.batches.lease import BatchLease, Directive, Entry, Result
from tokenspool.tasks.batches.store import Batch
from tokenspool.tasks.errors import BudgetError, StorageFullError
from tokenspool.tasks.jobs.job import OPEN, Job
from tokenspool.tasks.jobs.store import Progress
from tokenspool.web.batches.budget_wait import BudgetWait
from tokenspool.web.batches.lines import LineRequest, read_request, split_lines
from tokenspool.web.batches.processor import (
    HEAVY_BYTES,
    STOPPED,
    LineProcessor,
    Prepared,
    RetryLaterError,
)
from tokenspool.web.http.services import Services
from tokenspool.web.relay.ends import Waiter

# A step must end even if no line makes a job, so that the next one can hear of a pause.
MAX_LINES_PER_STEP = 500
# Lines share their calls to Redis, in groups that are small enough to stall nobody.
MAX_GROUP_LINES = 128
MAX_GROUP_BYTES = 2**16
MAX_RESULT_BYTES = 2**19
MIN_REST, MAX_REST, SURVEY_EVERY = 0.1, 0.3, 0.3
UNSTARTED = ("queued", 0)


class Feed:
    def __init__(self, services: Services, batch: Batch, file: File, lease: BatchLease):
        self._store = services.store
        self._files = services.files
        self._file = file
        self._endpoint = batch.endpoint
        self._lease = lease
        self._processor = LineProcessor(services, batch, lease)
        self._budget_wait = BudgetWait(batch, lease)
        self._flight = {entry.line: entry for entry in lease.flight()}
        self._unread = self._read(batch.line + 1, batch.offset)
        self._results: list[Result] = []
        self._bytes, self._group = 0, 1
        self._waiting, self._survey_at = 0, 0.0
        # `_lines` has the short lines that have one job, by its id. `_waiter` hears of their ends.
        self._ends, self._waiter = services.relay.ends, Waiter()
        self._lines: dict[str, Entry] = {}

    @property
    def job_ids(self) -> list[str]:
        return [job_id for entry in self._flight.values() for job_id in entry.jobs]

    def step(self, ahead: int) -> None:
        """Write the results of ended lines, and submit more until `ahead` jobs are waiting."""
        directive = self._lease.hold()
        heard, self._waiter.heard = self._waiter.heard, []
        try:
            if directive in STOPPED:
                self._stop(directive)
            else:
                # Each end frees a slot for a job that waits.
                self._waiting = max(0, self._waiting - len(heard))
                self._collect(heard, directive)
                if directive != "run" or time.monotonic() >= self._survey_at:
                    self._survey(directive)
                if directive == "run" and not self._budget_wait.holds_back:
                    self._top_up(ahead)
        except RetryLaterError:
            # There is little room, so lines go one at a time, and a refusal wastes little work.
            self._group = 1
        self._write_results()

    def rest(self, ends: int) -> None:
        """Wait until so many jobs have ended, or a while. A step costs much the same for one."""
        until = time.monotonic() + (MIN_REST if self._waiter.heard else MAX_REST)
        while len(self._waiter.heard) < ends and (left := until - time.monotonic()) > 0:
            self._waiter.wake.clear()
            if self._waiter.wake.wait(left):
                until = min(until, time.monotonic() + MIN_REST)

    def close(self) -> None:
        self._ends.remove(self._waiter, self._lines)

    def _read(self, number: int, start: int) -> Iterator[tuple[Entry, LineRequest]]:
        for line in split_lines(self._files.read(self._file, start), number, start):
            if not line.is_blank:
                request = read_request(line, self._endpoint)
                place = line.number, line.start, line.end
                yield Entry(*place, request.custom_id, model=request.model), request

    def _collect(self, job_ids: list[str], directive: Directive) -> None:
        """Settle the short lines whose jobs are among these and have ended."""
        ids = [each for each in dict.fromkeys(job_ids) if each in self._lines]
        for job_id, job in zip(ids, self._store.get_all(ids), strict=True):
            if job and not job.is_open:
                self._finish(self._lines[job_id], [job], job.last_event_id, directive)

    def _survey(self, directive: Directive) -> None:
        """Look at every job: settle the lines whose jobs have ended, and count those that wait."""
        ids, ended, waiting = self.job_ids, [], 0
        progresses = dict(zip(ids, self._store.progress(ids), strict=True))
        for entry in [entry for entry in self._flight.values() if entry.jobs]:
            own: list[Progress] = list(filter(None, map(progresses.get, entry.jobs)))
            unstarted = all((each.status, each.last_event_id) == UNSTARTED for each in own)
            if len(own) < len(entry.jobs) or (directive == "pause" and unstarted):
                self._withdraw(entry)
            elif any(each.status in OPEN for each in own):
                # Lines that no live worker can hold must not keep back those that fit.
                waiting += sum(each.status == "queued" and not each.is_unmet for each in own)
            elif entry.jobs[0] in self._lines:
                ended += entry.jobs
            else:
                tokens = sum(each.last_event_id for each in own)
                self._finish(entry, self._store.get_all(entry.jobs), tokens, directive)
        self._collect(ended, directive)
        self._waiting, self._survey_at = waiting, time.monotonic() + SURVEY_EVERY

    def _finish(
        self, entry: Entry, jobs: Iterable[Job | None], tokens: int, directive: Directive
    ) -> None:
        if directive not in STOPPED and (cut_at := self._processor.cut_at(entry)):
            # It runs again once the budget has room for a longer answer.
            for job_id in entry.jobs:
                self._store.delete(job_id)
            self._forget(entry)
            entry.jobs, entry.cut_at = [], cut_at
        elif result := self._processor.result(entry, jobs, tokens, directive):
            self._settle(result)

    def _top_up(self, ahead: int) -> None:
        self._processor.look_at_models()
        lines = islice(self._unsubmitted(), MAX_LINES_PER_STEP)
        while (wanted := ahead - self._waiting) > 0:
            if (made := self._submit(islice(lines, self._group), wanted)) < 0:
                break
            self._waiting += made
            self._group = min(2 * self._group, MAX_GROUP_LINES)

    def _submit(self, lines: Iterator[tuple[Entry, LineRequest]], wanted: int) -> int:
        """Submit one group of lines. Return how many jobs they made, or -1 if there were none."""
        entries: list[Entry] = []
        outcomes: list[Prepared | Result] = []
        made = size = 0
        for entry, request in lines:
            self._flight[entry.line] = entry
            entries.append(entry)
            try:
                outcomes.append(self._processor.prepare(entry, request))
            except RetryLaterError:
                # Lines are recorded in order, so the whole group is prepared again.
                for each in entries:
                    each.jobs.clear()
                raise
            made, size = made + len(entry.jobs), size + entry.end - entry.start
            size += last.image_bytes if isinstance(last := outcomes[-1], Prepared) else 0
            if made >= wanted or size > MAX_GROUP_BYTES:
                break
        if not entries:
            return -1
        self._lease.record(entries)
        short = [each for each in entries if each.end - each.start <= HEAVY_BYTES]
        by_job = {each.jobs[0]: each for each in short if len(each.jobs) == 1}
        self._lines |= by_job
        self._ends.add(self._waiter, by_job)
        for refusal in [each for each in outcomes if isinstance(each, Result)]:
            self._settle(refusal)
        try:
            self._processor.submit([each for each in outcomes if isinstance(each, Prepared)])
        except StorageFullError as error:
            # Fewer lines may fit, and others give room back once their results are written.
            in_flight = sum(bool(each.jobs) for each in self._flight.values())
            if len(entries) > 1 or in_flight > 1 or self._results:
                raise RetryLaterError from error
            self._settle(self._processor.refused(entries[0], error))
        except BudgetError as error:
            if len(entries) > 1 or error.fits_today:
                raise RetryLaterError from error
            if error.fits_a_day or not error.most:
                self._budget_wait.begin(error, self._processor.key)
                raise RetryLaterError from error
            self._settle(self._processor.refused(entries[0], error))
        self._budget_wait.end()
        return made

    def _unsubmitted(self) -> Iterator[tuple[Entry, LineRequest]]:
        for entry in [entry for entry in self._flight.values() if not entry.jobs]:
            yield entry, next(self._read(entry.line, entry.start))[1]
        # Not `yield from`, which would close the reader along with this.
        while found := next(self._unread, None):
            yield found

    def _stop(self, directive: Directive) -> None:
        # The last in the queue first, so that no freed slot goes to a job of this batch.
        for entry in reversed(self._flight.values()):
            for job_id in reversed(entry.jobs):
                self._store.cancel(job_id)
        self._survey(directive)
        for entry in [entry for entry in self._flight.values() if not entry.jobs]:
            self._settle(self._processor.stopped(entry, directive))
        for entry, _ in self._unread:
            self._settle(self._processor.stopped(entry, directive))

    def _settle(self, result: Result) -> None:
        self._flight.pop(result.entry.line, None)
        self._forget(result.entry)
        self._results.append(result)
        self._bytes += result.size
        is_full = len(self._results) >= MAX_GROUP_LINES or self._bytes > MAX_RESULT_BYTES
        if is_full or len(result.entry.jobs) > 1 or self._processor.is_suspect(result):
            self._write_results()

    def _write_results(self) -> None:
        if self._results:
            self._lease.settle(self._results)
            self._results, self._bytes = [], 0

    def _withdraw(self, entry: Entry) -> None:
        """Take a line's jobs back. It is submitted again when its turn comes."""
        if self._store.withdraw(entry.jobs):
            self._forget(entry)
            entry.jobs.clear()

    def _forget(self, entry: Entry) -> None:
        if entry.jobs and entry.jobs[0] in self._lines:
            del self._lines[entry.jobs[0]]
            self._ends.remove(self._waiter, entry.jobs)
