"""The HTTP client for engines. A token costs one read, one parse in C and one callback.

Each call has a connection of its own, since closing it is how both engines are told to stop.
"""

import asyncio
import json
import os
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import httptools
from pydantic_core import from_json

from tokenspool.errors import escape_controls, first_line
from tokenspool.workers.outside.errors import (
    BrokenStreamError,
    EngineAwayError,
    EngineError,
    InternalError,
    MisconfiguredError,
    UnavailableError,
    error_for,
)

MAX_CONNECT_SECONDS = 5
# An event with a long prompt's log probabilities is the largest.
MAX_ANSWER_BYTES = 256 * 2**20
MAX_REASON_CHARACTERS = 500

# Takes one event of a stream, and tells whether to read on.
OnEvent = Callable[[Any], bool]


class HttpClient:
    """For one event loop at a time."""

    def __init__(self, url: str, key: str = ""):
        self.url = url
        self._address = address = urlsplit(url)
        is_unix = address.scheme == "unix"
        # People copy the address that OpenAI's clients are given.
        self._prefix = "" if is_unix else address.path.rstrip("/").removesuffix("/v1")
        self._tls = ssl.create_default_context() if address.scheme == "https" else None
        self._headers = (
            f"Host: {'localhost' if is_unix else address.netloc}\r\nConnection: close\r\n"
            + (f"Authorization: Bearer {key}\r\n" if key else "")
        )
        self._key = key
        self._buffer = memoryview(bytearray(2**16))

    async def text(self, path: str, body: object = None) -> str:
        """GET a path, or POST `body` to it."""
        return (await self._exchange(path, body, None)).decode(errors="replace")

    async def json(self, path: str, body: object = None) -> Any:
        try:
            return json.loads(await self.text(path, body))
        except ValueError:
            raise MisconfiguredError(f"its {path} is not JSON; check --engine-url") from None

    async def stream(self, path: str, body: object, on_event: OnEvent) -> None:
        """Hand over server-sent events until `on_event` wants no more, which it must come to."""
        await self._exchange(path, body, on_event)

    async def _exchange(self, path: str, body: object, on_event: OnEvent | None) -> bytes:
        content = b"" if body is None else json.dumps(body, separators=(",", ":")).encode()
        head = f"{'POST' if content else 'GET'} {self._prefix}{path} HTTP/1.1\r\n{self._headers}"
        if content:
            head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n"
        response = _Response(self._buffer, on_event, self._key)
        try:
            transport = await self._connect(response)
            try:
                transport.write(f"{head}\r\n".encode() + content)
                return await response.done
            finally:
                transport.abort()
        finally:
            response.done.cancel()

    async def _connect(self, response: "_Response") -> asyncio.Transport:
        loop, address = asyncio.get_running_loop(), self._address
        try:
            async with asyncio.timeout(MAX_CONNECT_SECONDS):
                if address.scheme == "unix":
                    return (await loop.create_unix_connection(lambda: response, address.path))[0]
                host, port = address.hostname or "", address.port or (443 if self._tls else 80)
                return (await loop.create_connection(lambda: response, host, port, ssl=self._tls))[
                    0
                ]
        except ssl.SSLError as error:
            raise MisconfiguredError(f"TLS failed: {first_line(error)}") from error
        except OSError as error:
            number = error.errno or 0
            reason = os.strerror(number) if number > 0 else first_line(error)
            raise EngineAwayError(f"cannot connect ({reason})") from error


class _Response(asyncio.BufferedProtocol):
    def __init__(self, buffer: memoryview, on_event: OnEvent | None, key: str):
        self.done: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._buffer = buffer
        self._on_event = on_event
        self._key = key
        self._status = 0
        self._body = bytearray()
        self._has_length = self._is_whole = False
        self.on_body = self._body.extend
        self._parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self._is_whole = True

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.done.done():
            return
        try:
            self._read(self._buffer[:nbytes])
        except httptools.HttpParserError:
            self.done.set_exception(MisconfiguredError("it speaks no HTTP; check --engine-url"))
        except Exception as error:
            self.done.set_exception(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_whole = bool(self._status) and not (self._has_length or exc)
        if not self.done.done():
            self._end()

    def _read(self, data: memoryview) -> None:
        body, searched = self._body, len(self._body)
        self._parser.feed_data(data)
        if self._on_event and self._status == 200 and (end := body.rfind(b"\n", searched) + 1):
            lines = body[:end].splitlines()
            del body[:end]
            for line in lines:
                if line.startswith(b"data:") and line[5:].lstrip().startswith(b"{"):
                    event = from_json(line[5:])
                    if "error" in event:
                        raise _error_in(event, None, self._key)
                    if not self._on_event(event):
                        self.done.set_result(b"")
                        return
        if len(body) > MAX_ANSWER_BYTES:
            raise EngineError(f"its answer is over {MAX_ANSWER_BYTES:,} bytes")
        if self._is_whole:
            self._end()

    def _end(self) -> None:
        if self._status == 200 and self._on_event:
            self.done.set_exception(BrokenStreamError("it broke off a stream"))
        elif self._status == 200 and self._is_whole:
            self.done.set_result(bytes(self._body))
        elif self._status in (0, 200):
            self.done.set_exception(UnavailableError("it closed the connection"))
        else:
            try:
                answer = json.loads(self._body)
            except ValueError:
                answer = ""
            self.done.set_exception(_error_in(answer, self._status, self._key))


def _error_in(answer: Any, status: int | None, key: str) -> EngineError:
    error = answer.get("error", answer) if isinstance(answer, dict) else answer
    if not isinstance(error, dict):
        error = {"message": error}
    code = error["code"] if isinstance(error.get("code"), int) else 500
    message = str(error.get("message") or error.get("detail") or "")
    # A gateway may quote the key, and the message goes to logs and to a job's owner.
    message = message.replace(key, "[key]") if key else message
    found = error_for(status or code, escape_controls(message[:MAX_REASON_CHARACTERS]))
    if isinstance(found, InternalError):
        found.was_running = status is None
    return found
