"""Clients that retry their submits, and readers that drop and reconnect. Plain HTTP only."""

import contextlib
import http.client
import json
import random
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.chaos.checker import Event, Record

BROKEN = (OSError, http.client.HTTPException, json.JSONDecodeError)


class Clients:
    def __init__(self, ports: Sequence[int], patience: float, secret: str = ""):
        """A job is given up as stuck once nothing of any job has been heard for `patience` s."""
        self._ports = ports
        self._login = {"Authorization": f"Bearer {secret}"} if secret else {}
        self._patience = patience
        self._heard_at = time.monotonic()
        self.reconnects = 0
        self.answered: dict[str, str] = {}  # the status with which each job's cancel was answered
        self.writers: list[threading.Thread] = []

    @property
    def have_given_up(self) -> bool:
        return time.monotonic() > self._heard_at + self._patience

    def listen(self) -> None:
        """Start the patience anew, after a time with nothing to hear."""
        self._heard_at = time.monotonic()

    def offer(self, request: dict[str, Any]) -> Any:
        """Submit through any number of failures, but return None if the job is refused."""
        key = secrets.token_hex(8)
        while not self.have_given_up:
            with (
                contextlib.suppress(*BROKEN),
                self._open("POST", "/v1/jobs", request, key) as answer,
            ):
                if answer.status < 500:
                    return json.load(answer) if answer.status == 202 else None
            time.sleep(0.1)
        return None

    def carry_out(self, record: Record, draw: random.Random) -> None:
        self._heard_at = time.monotonic()
        body = record.request | {"metadata": {"number": record.number}}
        if not (job := self.call("POST", "/v1/jobs", body, key=f"chaos-{record.number}")):
            return
        path = f"/v1/jobs/{job['id']}"
        record.readers = [[], []]
        with ThreadPoolExecutor(2) as pool:
            drops = [None, random.Random(draw.random())]
            reading = pool.map(self.read, [path, path], drops, record.readers)
            if record.was_cancelled:
                time.sleep(draw.uniform(0, 1))
                if cancelled := self.call("POST", f"{path}/cancel"):
                    self.answered[job["id"]] = cancelled["status"]
            list(reading)
        record.readers.append(self.read(path))

    def keep_writing(self, seconds: float) -> None:
        """Submit and cancel short jobs for `seconds`, and on through the fault that follows."""
        until = time.monotonic() + seconds + 0.5

        def write() -> None:
            while time.monotonic() < until:
                body = {"prompt": "[hold:1] a", "max_tokens": 50, "priority": "low"}
                if job := self.call("POST", "/v1/jobs", body, secrets.token_hex(8)):
                    cancelled = self.call("POST", f"/v1/jobs/{job['id']}/cancel")
                    self.answered[job["id"]] = cancelled["status"] if cancelled else "gone"

        self.writers += [threading.Thread(target=write) for _ in range(2)]
        for writer in self.writers[-2:]:
            writer.start()
        time.sleep(seconds)

    def call(self, method: str, path: str, body: object = None, key: str = "") -> Any:
        """The answer, through any number of failures; None for a 404."""
        while True:
            with contextlib.suppress(*BROKEN), self._open(method, path, body, key) as answer:
                if answer.status < 429:
                    return json.load(answer) if answer.status < 204 else None
            if self.have_given_up:
                return None
            time.sleep(0.1)

    def read(
        self, path: str, drops: random.Random | None = None, into: list[Event] | None = None
    ) -> list[Event]:
        events = [] if into is None else into
        while True:
            after = events[-1]["id"] if events else 0
            enough = len(events) + drops.randint(1, 80) if drops else None
            query = f"{path}/stream?format=ndjson&after={after}"
            with contextlib.suppress(*BROKEN), self._open("GET", query) as answer:
                if answer.status in (204, 404):
                    break
                for event in map(json.loads, answer if answer.status == 200 else ()):
                    if "id" in event:
                        events.append(event)
                        self._heard_at = time.monotonic()
                    if len(events) == enough or self.have_given_up:
                        break
            if self.have_given_up or (events and events[-1]["event"] == "end"):
                break
            self.reconnects += 1
            time.sleep(0 if len(events) == enough else 0.1)
        return events

    def listed(self) -> Iterator[dict[str, Any]]:
        self._heard_at, after = time.monotonic(), ""
        while jobs := self.call("GET", f"/v1/jobs?limit=200&after={after}")["data"]:
            yield from jobs
            after = jobs[-1]["id"]

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, body: object = None, key: str = ""
    ) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection("127.0.0.1", random.choice(self._ports), timeout=15)
        with contextlib.closing(connection):
            content = None if body is None else json.dumps(body)
            connection.request(
                method, path, content, self._login | ({"Idempotency-Key": key} if key else {})
            )
            with connection.getresponse() as answer:
                yield answer
