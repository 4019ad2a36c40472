"""Letting a client's retry rejoin the jobs of a call whose API process has died.

While a call waits, Redis notes its jobs and its process under a digest of its key and body. Only a
dead process's note is taken over, and by one retry. So two calls never get the same sample, though
their bodies are the same.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flask import request

from tokenspool.tasks.errors import RedisAwayError, RedisFullError
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.view import is_turn
from tokenspool.tasks.redis.client import key
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.services import services
from tokenspool.web.submit.intake import fingerprint

# OpenAI's and Anthropic's packages send it: 0 at first, then the number of the retry.
RETRY_COUNT = "x-stainless-retry-count"
NOTE_SECONDS = 24 * 3600
# Fewer are embedded again in less time than a note would cost every such call.
MIN_INPUT_TOKENS = 4096


class CallNote:
    def __init__(self, digest: str, may_be_retry: bool):
        self._redis, self._process = services().redis, services().heartbeat.id
        self._digest, self._may_be_retry = digest, may_be_retry

    def take_over(self) -> list[str]:
        """Return the jobs of an earlier try that nobody waits for, if there is one."""
        if not self._may_be_retry:
            return []
        return str(self._redis.run("jobs/rejoin", self._digest, self._process) or "").split()

    def write(self, job_ids: list[str]) -> None:
        name = key("calls", self._digest)
        # The jobs are accepted, and without a note a retry only makes new ones.
        with suppress(RedisAwayError, RedisFullError):
            note = ("HSET", name, " ".join(job_ids), self._process)
            self._redis.call_all([note, ("EXPIRE", name, NOTE_SECONDS)])

    def erase(self, job_ids: list[str]) -> None:
        self._redis.call("HDEL", key("calls", self._digest), " ".join(job_ids))


def note_for(queue: str, jobs: Sequence[NewJob], body: dict[str, Any]) -> CallNote | None:
    """Return a note for a call whose client is known to retry with no Idempotency-Key.

    Coding agents, which always offer tools, retry in loops of their own, and count nothing.
    """
    count, view = request.headers.get(RETRY_COUNT), jobs[0].view
    is_agent = is_turn(view) and "calls" in view["reading"]
    is_quick = jobs[0].spec.kind != "generate" and len(jobs[0].spec.prompt) < MIN_INPUT_TOKENS
    if request.headers.get("Idempotency-Key") or is_quick or not (count or is_agent):
        return None
    return CallNote(fingerprint(body, caller().owner, queue), is_agent or count != "0")
