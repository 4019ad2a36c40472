"""Clients that each send their next call when the last is answered, at little cost of their own."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any


async def keep_calling(
    port: int, body: Callable[[], dict[str, Any]], clients: int, seconds: float
) -> float:
    """Call /v1/completions for about `seconds`, and return the calls a second."""
    began, calls = time.perf_counter(), 0

    async def client() -> None:
        nonlocal calls
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
        while time.perf_counter() < began + seconds:
            content = json.dumps(body()).encode()
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
            writer.write(head % len(content) + content)
            answer = await reader.readuntil(b"\r\n\r\n")
            assert answer.startswith(b"HTTP/1.1 200"), answer
            if length := answer.partition(b"Content-Length: ")[2].partition(b"\r")[0]:
                await reader.readexactly(int(length))
            else:
                await reader.readuntil(b"\r\n0\r\n\r\n")
            calls += 1
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return calls / (time.perf_counter() - began)
