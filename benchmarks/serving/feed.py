"""Appending tokens as a worker's log writer would, and timing their arrival at open streams."""

import asyncio
import json
import re
import resource
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.serving.free_worker import MODEL, OFFER
from tokenspool.tasks.jobs.events import pack_tokens, store_token
from tokenspool.tasks.jobs.leases import Append, Leases, Room
from tokenspool.tasks.start import connect

STAMP = re.compile(rb'"@(\d+\.\d{6})"')


class Feeder:
    """It claims jobs and writes their tokens, with no worker around it."""

    def __init__(self, redis_url: str, jobs: int):
        self._leases = Leases(connect(redis_url), MODEL.queue, OFFER, "feeder")
        self._claims = [self._leases.claim(f"{n}-", Room(1), 1).claims[0] for n in range(jobs)]
        self._logged = [0] * len(self._claims)
        self._beat_at = 0.0

    def append(self, jobs: Sequence[int], texts: Sequence[str]) -> None:
        if time.monotonic() > self._beat_at + 2:
            self._beat_at = time.monotonic()
            self._leases.beat(len(self._claims), 0, {}, [each.lease for each in self._claims])
        texts = [text or f"@{time.monotonic():.6f}" for text in texts]
        entry = store_token(12345, texts[0], 2**32 - 1)
        if len(texts) > 1:
            entry = pack_tokens(0, [12345] * len(texts), texts, ())
        tokens = len(texts), entry, "".join(texts)
        claims = [(self._claims[job], self._logged[job]) for job in jobs]
        answers = self._leases.append([Append(c.job_id, c.lease, n, *tokens) for c, n in claims])
        for job, logged in zip(jobs, answers.lengths, strict=True):
            if logged is None:
                raise RuntimeError("a lease was lost")
            self._logged[job] = logged

    def run(self, batch: int, tokens_per_s: float, seconds: float, text: str = "") -> int:
        """One token each, for `batch` jobs at a time. An empty text is the time of its append."""
        start, sent = time.monotonic(), 0
        while (now := time.monotonic()) < start + seconds:
            time.sleep(max(0, start + sent / tokens_per_s - now))
            self.append([(sent + n) % len(self._claims) for n in range(batch)], [text])
            sent += batch
        return sent


def feed(redis_url: str, jobs: int, pipe: Any) -> None:
    """For a process of its own: it runs each order that comes down the pipe."""
    feeder = Feeder(redis_url, jobs)
    while True:
        pipe.send(feeder.run(*pipe.recv()))


class Streams:
    def __init__(self, port: int):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
        self._port = port
        self._transports: list[asyncio.Transport] = []
        self._arrivals: list[tuple[float, bytes]] = []
        self._delays: list[float] = []
        self.answered = 0

    @property
    def delays(self) -> list[float]:
        """Return each stamped token's delay. They are parsed only now, to spare the cores."""
        for at, data in self._arrivals:
            self._delays += [at - float(stamp) for stamp in STAMP.findall(data)]
        self._arrivals.clear()
        return self._delays

    def forget(self) -> None:
        self._arrivals, self._delays = [], []

    def note(self, data: bytes) -> None:
        self._arrivals.append((time.monotonic(), data))

    async def open(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            await self._send(f"GET /v1/jobs/{job_id}/stream", "")
            while len(self._transports) - self.answered > 50:
                await asyncio.sleep(0.005)
        while self.answered < len(self._transports):
            await asyncio.sleep(0.005)

    async def post(self, path: str, body: object, times: int) -> None:
        for _ in range(times):
            await self._send(f"POST {path}", json.dumps(body))
            await asyncio.sleep(0.003)

    async def _send(self, line: str, body: str) -> None:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(lambda: _Reader(self), "127.0.0.1", self._port)
        head = f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        transport.write(f"{head}\r\n{body}".encode())
        self._transports.append(transport)

    def close(self) -> None:
        for transport in self._transports:
            transport.abort()


class _Reader(asyncio.Protocol):
    def __init__(self, streams: Streams):
        self._streams = streams
        self._rest: bytes | None = None

    def data_received(self, data: bytes) -> None:
        if self._rest is None:
            self._streams.answered += 1
            if not data.startswith(b"HTTP/1.1 2"):
                raise RuntimeError(f"a call was refused: {data[:1000]!r}")
        whole, _, self._rest = ((self._rest or b"") + data).rpartition(b"\n")
        self._streams.note(whole)
