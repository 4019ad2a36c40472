"""Loading a deployment with streamed jobs, and timing every token."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from tokenspool.commands.server.sweep.deployment import Deployment, TrialError
from tokenspool.commands.server.sweep.results import Measured

SECONDS_PER_SAMPLE = 1.0
# Tokens that arrive closer together than this were sent as one group.
GROUP_SECONDS = 0.0005


@dataclass
class Samples:
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    last_token_at: float = 0.0
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


async def measure(
    deployment: Deployment, bodies: list[dict[str, Any]], clients: int, on_job: Callable[[], object]
) -> Measured:
    """Run the jobs and time them. Each client sends its next job when its last has ended."""
    warm_up = {"prompt": [0], "max_tokens": 2}
    await asyncio.gather(*(_run_job(deployment.url, warm_up, Samples()) for _ in range(clients)))
    samples, peak = Samples(), 0

    async def client(left: Iterator[dict[str, Any]]) -> None:
        for body in left:
            await _run_job(deployment.url, body, samples)
            on_job()

    left, start = iter(bodies), time.perf_counter()
    load = asyncio.gather(*(client(left) for _ in range(clients)))
    try:
        while not load.done():
            await asyncio.wait([load], timeout=SECONDS_PER_SAMPLE)
            deployment.check()
            peak = max(peak, await asyncio.to_thread(deployment.memory))
        load.result()
    finally:
        load.cancel()
        await asyncio.gather(load, return_exceptions=True)
    return Measured(
        clients=clients,
        tokens_per_s=round(samples.tokens / (samples.last_token_at - start), 1),
        first_token_p50_ms=_percentile_ms(samples.first_tokens, 0.5),
        first_token_p95_ms=_percentile_ms(samples.first_tokens, 0.95),
        gap_p50_ms=_percentile_ms(samples.gaps, 0.5),
        gap_p95_ms=_percentile_ms(samples.gaps, 0.95),
        peak_memory_bytes=peak,
        cached_share=round(samples.cached_tokens / samples.prompt_tokens, 3),
    )


async def _run_job(url: str, body: dict[str, Any], samples: Samples) -> None:
    """Stream one job and record its times.

    It uses a bare socket, and HTTP/1.0 for no chunks: a client library would limit a GPU's rate.
    """
    place, content = urlsplit(url), json.dumps(body | {"stream": True}).encode()
    head = f"POST /v1/jobs?format=ndjson HTTP/1.0\r\nHost: {place.netloc}"
    times = [time.perf_counter()]
    reader, writer = await asyncio.open_connection(place.hostname, place.port, limit=2**20)
    try:
        writer.write(f"{head}\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content)
        await reader.readuntil(b"\r\n\r\n")
        last = b'{"error": {"message": "the stream was empty"}}'
        async for last in reader:
            if last.startswith(b'{"event": "token"'):
                times.append(time.perf_counter())
    finally:
        writer.close()
    end = json.loads(last)
    if end.get("status") != "completed":
        raise TrialError((end.get("error") or {}).get("message", "a stream was broken off"))
    samples.first_tokens.append(times[1] - times[0])
    samples.gaps += time_per_token(times[1:])
    samples.last_token_at = max(samples.last_token_at, times[-1])
    samples.tokens += end["usage"]["completion_tokens"]
    samples.prompt_tokens += end["usage"]["prompt_tokens"]
    samples.cached_tokens += end["usage"]["cached_tokens"]


def time_per_token(arrivals: list[float]) -> list[float]:
    """Return how long each token took, but for those that came with the first.

    A busy worker sends its tokens in groups, so the wait for a group is divided among its tokens.
    """
    waits: list[list[float]] = []
    for before, after in pairwise(arrivals):
        if after - before >= GROUP_SECONDS:
            waits.append([])
        if waits:
            waits[-1].append(after - before)
    return [share for group in waits for share in [sum(group) / len(group)] * len(group)]


def _percentile_ms(seconds: list[float], share: float) -> float:
    return round(1000 * sorted(seconds)[int(share * len(seconds))], 1) if seconds else 0.0
