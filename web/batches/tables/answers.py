"""The answers that a table has so far: its batch's, and those of the batches before that one.

A row finds its answer by its request and not by its place, since a batch may outlast the release
that read its table.
"""

import hashlib
import json
from collections import defaultdict, deque
from typing import IO, Any

from tokenspool.tables.batch.answers import EXTRAS, answer_of

# The codes of the lines that never got to their end. Their rows are still to do.
STOPPED = ("batch_cancelled", "batch_expired")

Answer = dict[str, Any]


class Answers:
    def __init__(self, earlier: IO[bytes], requests: IO[bytes], results: IO[bytes]):
        """`earlier` has the lines of `kept_line`. The others are a batch's input and results."""
        self._by_request = defaultdict[str, deque[Answer | None]](deque)
        for each in map(json.loads, earlier):
            self._by_request[each["request"]].append(each["answer"])
        by_id = {
            each["custom_id"]: answer_of(each)
            for each in map(json.loads, results)
            if (each["error"] or {}).get("code") not in STOPPED
        }
        for each in map(json.loads, requests):
            self._by_request[_digest(each["body"])].append(by_id.get(each["custom_id"]))
        names = (name for own in self._by_request.values() for each in own for name in each or ())
        self.extras = set(filter(EXTRAS.fullmatch, set(names)))

    def take(self, body: str) -> Answer | None:
        """Give out an answer to this request, each once, since two rows may ask the same."""
        own = self._by_request.get(_digest(json.loads(body))) if self._by_request else None
        return own.popleft() if own else None


def kept_line(body: str, answer: Answer) -> bytes:
    return json.dumps({"request": _digest(json.loads(body)), "answer": answer}).encode() + b"\n"


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:32]
