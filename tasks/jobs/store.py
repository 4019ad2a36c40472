"""The store as the API uses it: submit, read, list, cancel and delete jobs.

A read tries Redis, and then the archive. A job is in the archive before it leaves Redis, so a read
in that order never misses one.
"""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, starmap
from typing import Any, NamedTuple

from tokenspool.tasks.archive.store import Archive, reader_of
from tokenspool.tasks.combining import Combine, one_by_one
from tokenspool.tasks.errors import (
    KeyArchivedError,
    KeyReusedError,
    RedisAwayError,
    RedisFullError,
    raise_refusal,
)
from tokenspool.tasks.images.store import Images
from tokenspool.tasks.jobs.events import (
    End,
    Event,
    Token,
    TokenLogprob,
    load_entry,
    load_logprobs,
    load_token_ids,
)
from tokenspool.tasks.jobs.filters import EVERY_JOB, JobFilter
from tokenspool.tasks.jobs.job import (
    OPEN,
    STORED_FIELDS,
    UNSTORED_SECONDS,
    Job,
    NewJob,
    Status,
)
from tokenspool.tasks.jobs.spec import PRIORITIES, JobSpec
from tokenspool.tasks.jobs.submits import (
    MAX_INLINE_BYTES,
    Admission,
    Arguments,
    CallNote,
    Submission,
)
from tokenspool.tasks.jobs.timings import PromptProgress, load_prompt_progress
from tokenspool.tasks.jobs.vectors import VectorStore
from tokenspool.tasks.jobs.waiting import explain_wait
from tokenspool.tasks.pacing import pace
from tokenspool.tasks.redis.broker import Messages
from tokenspool.tasks.redis.client import RedisClient, key

EVENTS_PER_PAGE = 512
ENTRIES_PER_PAGE = 256
JOBS_PER_SCAN = 200
# The most jobs that one call changes. A call that only reads takes JOBS_PER_SCAN.
JOBS_PER_CALL = 128
NO_TOKEN = -1


class Submitted(NamedTuple):
    ids: list[str]
    is_repeat: bool


class Progress(NamedTuple):
    status: Status
    queue_position: int | None
    last_event_id: int
    is_unmet: bool = False  # It waits although its model has workers, since none can run it.


class LogPage(NamedTuple):
    progress: Progress
    owner: str
    events: list[Event]
    prompt_progress: PromptProgress | None = None


class Store:
    def __init__(
        self,
        redis: RedisClient,
        send: Callable[[Messages], None] = lambda messages: None,
        combine: Combine = one_by_one,
        archive: Archive | None = None,
    ):
        """`send` has workers told of new jobs."""
        self._redis, self._send, self._archive = redis, send, archive
        self._submit, self._get = combine(self._submit_some), combine(self._get_some)
        self.vectors = VectorStore(redis, archive)
        self.images = Images(redis, archive)

    def submit(self, queue: str, jobs: Sequence[NewJob], admission: Admission) -> Submitted:
        """Store all of the jobs or none."""
        try:
            return self._store(queue, jobs, admission)
        except KeyArchivedError:
            earlier = self._archived_under(admission.idempotency)
        if not earlier:
            return self._store(queue, jobs, replace(admission, is_unarchived=True))
        if earlier["fingerprint"] != admission.fingerprint:
            raise KeyReusedError
        return Submitted(earlier["ids"].split(), is_repeat=True)

    def _archived_under(self, idempotency: str) -> dict[str, Any] | None:
        job_id = (reader := reader_of(self._archive)) and reader.first_job_under(idempotency)
        record = job_id and self._archived_records([job_id]).get(job_id)
        return record if record and record["ids"] else None

    def _archived_records(self, job_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        reader = reader_of(self._archive, *job_ids) if job_ids else None
        return reader.records(job_ids) if reader else {}

    def _store(self, queue: str, jobs: Sequence[NewJob], admission: Admission) -> Submitted:
        submission = Submission(queue, jobs, admission)
        if not submission.is_large:
            return _submitted(
                self._with_images(jobs, submission.arguments("whole"), submission.size)
            )
        if (answer := self._submit((submission.arguments("check"), 0)))[0] != "admitted":
            return _submitted(answer)
        try:
            submission.stage(self._redis)
            answer = self._with_images(jobs, submission.arguments("staged"), submission.size)
        except RedisFullError:
            answer = ["redis_full"]
        if answer[0] != "stored":
            submission.unstage(self._redis)
        return _submitted(answer)

    def _with_images(self, jobs: Sequence[NewJob], arguments: Arguments, size: int) -> list[Any]:
        """Submit. If the key lacks some of the jobs' images, stage those and submit again."""
        images = {image.digest: image for job in jobs for image in job.images}
        staged: list[str] = []
        try:
            while (answer := self._submit((arguments, size)))[0] == "images_missing":
                for digest in answer[1:]:
                    if digest in staged:
                        return ["staged_lost", "Redis lost part of an image while it was stored"]
                    staged.append(digest)
                    self.images.stage(jobs[0].id, images[digest])
            return answer
        finally:
            if staged:  # Some are left by a refusal, or by another request that stored them first.
                with suppress(RedisAwayError):
                    self.images.unstage(jobs[0].id, staged)

    def _submit_some(self, requests: Sequence[tuple[Arguments, int]]) -> list[list[Any]]:
        arguments: Arguments = []
        size = 0
        for own, own_size in requests[:JOBS_PER_SCAN]:
            if (size := size + own_size) > MAX_INLINE_BYTES and arguments:
                break
            arguments += own
        outcomes, messages = self._redis.run_durably("jobs/submit", *arguments)
        self._send(messages)
        return list(outcomes)

    def get(self, job_id: str) -> Job | None:
        return self._job_of(job_id, self._get(job_id)) or next(self._archived([job_id]))

    def get_all(self, job_ids: Sequence[str]) -> Iterator[Job | None]:
        """Yield these jobs. Only a few are in memory at a time."""
        if len(job_ids) == 1:
            yield self.get(job_ids[0])
            return
        while job_ids:
            found = self._get_some(job_ids)
            moved = self._archived([i for i, each in zip(job_ids, found, strict=False) if not each])
            for job_id, each in zip(job_ids, found, strict=False):
                # A large job is read in two steps, and may move between them.
                yield (self._job_of(job_id, each) or self.get(job_id)) if each else next(moved)
            job_ids = job_ids[len(found) :]

    def _archived(self, job_ids: Sequence[str]) -> Iterator[Job | None]:
        reader = reader_of(self._archive, *job_ids)
        yield from reader.jobs(job_ids) if reader else [None] * len(job_ids)

    def _get_some(self, job_ids: Sequence[str]) -> list[list[Any]]:
        fields = (len(STORED_FIELDS), *STORED_FIELDS)
        return list(self._redis.run("jobs/get", *fields, *job_ids[:JOBS_PER_SCAN]))

    def _job_of(self, job_id: str, found: list[Any]) -> Job | None:
        if not found:
            return None
        values, large, text, position, unmet = found
        stored = dict(zip(("status", *STORED_FIELDS), values, strict=True))
        stored["request"], stored["view"] = large or self._redis.call(
            "HMGET", key("job", job_id), "request", "view"
        )
        if not stored["view"]:
            return None
        job = Job.from_stored(job_id, position, text, stored)
        if not unmet:
            return job
        context, needs, status, *offers = unmet
        return replace(job, waiting_reason=explain_wait(job.model, context, needs, status, offers))

    def spec(self, job_id: str) -> JobSpec | None:
        """Read what a worker is given. The archive does not keep that."""
        stored = self._redis.call("HGET", key("job", job_id), "spec")
        return JobSpec.loads(stored) if stored else None

    def links(self, job_id: str) -> Iterator[tuple[str, str]]:
        """Yield a conversation's links, from this job's back, as what each follows and its JSON.

        Only the first follows "". They stop short of it if a link is gone.
        """
        while job_id and (page := self._redis.run("jobs/links", job_id)):
            yield from page
            job_id = page[-1][0]
        if job_id and (reader := reader_of(self._archive)):
            yield from reader.links(job_id)

    def finished_at(self, job_id: str) -> float | None:
        status, stored = self._redis.call("HMGET", key("job", job_id), "status", "finished")
        if not status:
            stored = self._archived_records([job_id]).get(job_id, {}).get("finished")
        return int(stored) / 1000 if stored else None

    def prompt_logprobs(self, job_id: str) -> Iterator[list[TokenLogprob]]:
        """Yield the prompt's logprobs from its second token on. They come with the first token."""
        asked = [("GET", key("scores", job_id)), ("EXISTS", key("job", job_id))]
        stored, is_here = self._redis.call_all(asked)
        if not is_here and (reader := reader_of(self._archive)):
            stored = b"".join(reader.pieces(f"scores:{job_id}", [0]) or ()).decode()
        stored, at = stored or "[]", 1
        # A row at a time, since all of them take ten times the memory, and seconds, as objects.
        decode = json.JSONDecoder().raw_decode
        while (start := stored.find("[", at)) > 0:
            pace()
            row, at = decode(stored, start)
            yield load_logprobs(row)

    def read(self, job_id: str, first: int = 1, limit: int = EVENTS_PER_PAGE) -> LogPage | None:
        if not (found := self._redis.run("jobs/read", job_id, first, limit)):
            return self._read_archived(job_id, first, limit)
        status, position, tokens, owner, joined, prompt = found
        parts = json.loads(joined)
        return LogPage(
            _progress(status, position, tokens),
            owner,
            _events(zip(parts[::2], parts[1::2], strict=True), first, limit),
            load_prompt_progress(prompt, int(tokens)),
        )

    def _read_archived(self, job_id: str, first: int, limit: int) -> LogPage | None:
        reader = reader_of(self._archive, job_id)
        if not reader or not (record := reader.records([job_id]).get(job_id)):
            return None
        progress = _progress(record["status"], 0, record["tokens"])
        has_events = limit and first <= progress.last_event_id
        entries = reader.entries(job_id, first, first + limit - 1) if has_events else []
        if has_events and not entries:
            return None
        return LogPage(progress, record["owner"], _events(entries, first, limit))

    def events(self, job_id: str) -> Iterator[Event]:
        """Yield the log as it is now, a page at a time."""
        first = 1
        while (page := self.read(job_id, first)) and page.events:
            yield from page.events
            first += len(page.events)
            if first > page.progress.last_event_id:
                break

    def token_ids(self, job_id: str) -> list[int]:
        """Read a log's token ids, for a takeover. It costs a fraction of reading its events."""
        token_ids: list[int] = []
        log, start = key("log", job_id), "-"
        while True:
            page = self._redis.call("XRANGE", log, start, "+", "COUNT", ENTRIES_PER_PAGE)
            token_ids += load_token_ids(fields[1] for _, fields in page)
            if len(page) < ENTRIES_PER_PAGE:
                return token_ids
            start = f"({page[-1][0]}"

    def answer_events(self, job: Job) -> Iterator[Event]:
        """Yield the log for an answer that is not streamed.

        Where nothing is read from single tokens, one token stands for all, with the job's text.
        """
        is_read = job.view.get("reading") or "logprobs" in job.needs
        if job.is_open or is_read or not job.completion_tokens:
            return self.events(job.id)
        end = End(job.last_event_id, job.status, job.finish_reason or "", "", job.usage, job.error)
        return iter([Token(job.completion_tokens, NO_TOKEN, job.text, 0), end])

    def progress(self, job_ids: Sequence[str]) -> list[Progress | None]:
        found = dict(zip(job_ids, self.progress_in_redis(job_ids), strict=True))
        for some in _in_slices([i for i, each in found.items() if not each], JOBS_PER_SCAN):
            for job_id, record in self._archived_records(some).items():
                found[job_id] = _progress(record["status"], 0, record["tokens"])
        return [found[each] for each in job_ids]

    def progress_in_redis(self, job_ids: Sequence[str]) -> list[Progress | None]:
        """Leave the archive out, for a caller that must not wait for it."""
        return [
            _progress(*each) if each else None
            for some in _in_slices(job_ids, JOBS_PER_SCAN)
            for each in self._redis.run("jobs/progress", *some)
        ]

    def newest(self, wanted: JobFilter = EVERY_JOB, before: str | None = None) -> Iterator[str]:
        """Yield the ids of the jobs that may pass a filter, newest first."""
        has_ended = any(each not in OPEN for each in wanted.statuses)
        while True:
            # Both are asked for each stretch of ids, since a job may move between two stretches.
            ids, reached = self._newest_in_redis(wanted, before)
            if has_ended and (reader := reader_of(self._archive)):
                archived, reached_there = reader.newest(wanted, before)
                ids, reached = ids + archived, max(reached, reached_there)
            yield from sorted({each for each in ids if each >= reached}, reverse=True)
            if not (before := reached):
                return

    def _newest_in_redis(self, wanted: JobFilter, before: str | None) -> tuple[list[str], str]:
        """Return some of them, and the id after which others follow, or ""."""
        scope, bound = wanted.owner or "*", f"({before}" if before else "+"
        found = self._redis.run("jobs/list", scope, bound, JOBS_PER_SCAN, *wanted.statuses)
        ids = [
            job_id
            for job_id, model, priority, metadata in found
            if model and wanted.allows(model, PRIORITIES[int(priority)], json.loads(metadata))
        ]
        return ids, found[-1][0] if len(found) == JOBS_PER_SCAN else ""

    def cancel(self, job_id: str) -> None:
        self._redis.run("jobs/cancel", job_id)

    def shorten_retention(self, job_ids: Sequence[str], seconds: float) -> None:
        for some in _in_slices(job_ids, JOBS_PER_SCAN):
            self._redis.run("jobs/retain", math.ceil(seconds * 1000), *some)

    def delete(self, job_id: str) -> bool:
        """Erase a job, wherever it is. Return whether Redis had it."""
        if self._redis.run("jobs/delete", job_id):
            return True
        if self._archive:
            self._archive.erase_now()
        return False

    def erase_unstored(self) -> None:
        """Erase the expired jobs, and ahead of their time those that were sent `store: false`."""
        while self._redis.run("jobs/expire")[1]:
            pass
        soon = int(time.time() + UNSTORED_SECONDS + 1) * 1000
        for entry in self._redis.call("ZRANGEBYSCORE", key("expiry"), "-inf", soon):
            if (job := self.get(entry.partition(" ")[0])) and job.request.get("store") is False:
                self.delete(job.id)

    def withdraw(self, job_ids: Sequence[str]) -> bool:
        """Take one request's jobs back without an end, unless one has begun and none is lost."""
        is_lost = len(job_ids) > JOBS_PER_CALL and None in self.progress(job_ids)
        # Jobs begin in order, so the first ones decide for all.
        if not self._redis.run("jobs/withdraw", int(is_lost), *job_ids[:JOBS_PER_CALL]):
            return False
        for some in _in_slices(job_ids[JOBS_PER_CALL:], JOBS_PER_CALL):
            self._redis.run("jobs/withdraw", 1, *some)
        return True

    def count_open(self, owner: str) -> int:
        return sum(self._redis.call_all([("ZCARD", key("index", owner, each)) for each in OPEN]))

    def knows_request(self, idempotency: str, call: str) -> bool:
        """Tell whether there may be jobs under either digest, which a retry may be given."""
        if self._redis.call("EXISTS", key("idempotency", idempotency), key("calls", call)):
            return True
        return bool(idempotency and self._redis.run("archive/knows_key", idempotency))

    def leave_call(self, note: CallNote, job_ids: Sequence[str]) -> bool:
        """Erase a call's note. Return false if a retry has taken its jobs over."""
        return bool(
            self._redis.run("jobs/leave_call", note.digest, note.process, " ".join(job_ids))
        )


def _submitted(answer: list[Any]) -> Submitted:
    raise_refusal(answer)
    return Submitted(answer[1].split(), answer[0] == "repeat")


def _events(entries: Iterable[tuple[int, Any]], first: int, limit: int) -> list[Event]:
    events = list(chain.from_iterable(starmap(load_entry, entries)))
    return events[first - events[0].id :][:limit] if events else []


def _in_slices(job_ids: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    return (job_ids[start : start + size] for start in range(0, len(job_ids), size))


def _progress(status: Status, position: int, tokens: str, is_unmet: int = 0) -> Progress:
    return Progress(status, position or None, int(tokens) + (status not in OPEN), bool(is_unmet))
