"""Sending requests to a server, streamed or as a batch, and checking that all were answered.

Bodies are encoded before the clock starts, and answers are parsed after it stops.
"""

import asyncio
import json
import statistics
import time
from typing import NamedTuple

import aiohttp

from benchmarks.gpu.workloads import Request
from tokenspool import Client

MAX_SECONDS = 90
BATCH_POLL_SECONDS = 0.05
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class RaceError(Exception):
    """A row cannot be measured. The others still can."""


class Timing(NamedTuple):
    seconds: float
    first_token_ms: float | None = None  # the median
    client_load: float = 0  # the share of a core that sending and reading took


def stream(url: str, requests: list[Request], clients: int) -> Timing:
    """Stream completions. Each client sends its next when its last has ended, on a new socket."""
    left = enumerate([json.dumps(each.body | STREAMED).encode() for each in requests])
    answers: list[list[bytes]] = [[] for _ in requests]
    first_tokens: dict[int, float] = {}

    async def client(http: aiohttp.ClientSession) -> None:
        for number, body in left:
            asked_at = time.perf_counter()
            async with http.post(f"{url}/v1/completions", data=body) as response:
                if response.status != 200:
                    raise RaceError(f"it answered {response.status}: {await response.text()}")
                async for data in response.content.iter_any():
                    answers[number].append(data)
                    if number not in first_tokens and b'"text"' in data:
                        first_tokens[number] = time.perf_counter() - asked_at

    async def run() -> None:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        headers = {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as http:
            everyone = asyncio.gather(*(client(http) for _ in range(clients)))
            await asyncio.wait_for(everyone, MAX_SECONDS)

    start, work_before = time.perf_counter(), time.thread_time()
    try:
        asyncio.run(run())
    except TimeoutError:
        raise RaceError(f"it took more than {MAX_SECONDS} s") from None
    seconds, work = time.perf_counter() - start, time.thread_time() - work_before
    for request, pieces in zip(requests, answers, strict=True):
        check_stream(request, b"".join(pieces))
    return Timing(seconds, 1000 * statistics.median(first_tokens.values()), work / seconds)


def check_stream(request: Request, answer: bytes) -> None:
    events = [line[5:] for line in answer.splitlines() if line.startswith(b"data: {")]
    last = json.loads(events[-1]) if events else {}
    wanted = request.body["max_tokens"]
    if (last.get("usage") or {}).get("completion_tokens") != wanted:
        raise RaceError(f"a stream of {wanted} tokens ended with {answer[-300:]!r}")
    if request.text is not None:
        choices = (choice for each in events for choice in json.loads(each)["choices"])
        if "".join(choice["text"] for choice in choices) != request.text:
            raise RaceError("the model did not write the answer that its prompt was made for")


def batch(api: Client, requests: list[Request]) -> Timing:
    """Time a batch from the start of its upload to its end."""
    start = time.perf_counter()
    shown = api.submit_batch((each.body for each in requests), endpoint="/v1/completions")
    while not shown.has_ended:
        if time.perf_counter() - start > MAX_SECONDS:
            api.cancel_batch(shown.id)
            raise RaceError(f"it took more than {MAX_SECONDS} s")
        time.sleep(BATCH_POLL_SECONDS)
        shown = api.get_batch(shown.id)
    seconds = time.perf_counter() - start
    if shown.request_counts["completed"] != len(requests):
        raise RaceError(f"the batch is {shown.status}: {shown.errors or shown.request_counts}")
    return Timing(seconds)
