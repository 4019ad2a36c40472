"""Calling an engine over HTTP, and turning whatever goes wrong into an `EngineError`.

Each call has a connection of its own, since closing it is how both engines are told to stop.
"""

import contextlib
import json
import os
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json

from tokenspool.errors import escape_controls, first_line
from tokenspool.workers.outside.errors import EngineError, RefusedError, UnreachableError, error_for

# How long an answer may take is for the caller to say.
TIMEOUT = aiohttp.ClientTimeout(connect=5)
# An answer with a long prompt's log probabilities is the largest.
MAX_ANSWER_BYTES = 256 * 2**20
MAX_REASON_CHARACTERS = 500


class HttpClient:
    def __init__(self, url: str, key: str = ""):
        self.url, self._key = url, key
        address = urlsplit(url)
        self._socket = address.path if address.scheme == "unix" else None
        # People copy the address that OpenAI's clients are given.
        self._base = "http://localhost" if self._socket else url.rstrip("/").removesuffix("/v1")
        self._tls = ssl.create_default_context()
        # A gateway that compresses a stream holds its tokens back.
        self._headers = {"Accept-Encoding": "identity"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    async def text(self, path: str, body: object = None) -> str:
        """GET a path, or POST `body` to it."""
        async with self._request(path, body) as response:
            return await _read(response)

    async def json(self, path: str, body: object = None) -> Any:
        try:
            return json.loads(await self.text(path, body))
        except ValueError:
            raise RefusedError(f"its {path} is not JSON; check --engine-url") from None

    async def stream(self, path: str, body: object, on_event: Callable[[Any], bool]) -> None:
        """Hand over server-sent events until `on_event` wants no more, which it must come to."""
        async with self._request(path, body) as response:
            read_until = response.content.readuntil
            with contextlib.suppress(aiohttp.ClientError):
                while (line := await read_until(max_size=MAX_ANSWER_BYTES)).endswith(b"\n"):
                    if line.startswith(b"data:") and line[5:].lstrip().startswith(b"{"):
                        if "error" in (event := from_json(line[5:])):
                            raise self._error_in(event)
                        if not on_event(event):
                            return
        raise EngineError("it broke off a stream", hits_all=True)

    @contextlib.asynccontextmanager
    async def _request(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        connector = (
            aiohttp.UnixConnector(self._socket, force_close=True)
            if self._socket
            else aiohttp.TCPConnector(ssl=self._tls, force_close=True)
        )
        session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=TIMEOUT)
        send, url = session.get if body is None else session.post, self._base + path
        try:
            async with session, send(url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    answer = ""
                    with contextlib.suppress(ValueError, aiohttp.ClientError):
                        answer = json.loads(await _read(response))
                    raise self._error_in(answer, response.status)
                yield response
        except aiohttp.ClientSSLError as error:
            raise RefusedError(f"TLS failed: {first_line(error.__cause__ or error)}") from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            number = error.errno or 0
            reason = os.strerror(number) if number > 0 else first_line(error)
            raise UnreachableError(f"cannot connect ({reason})") from error
        except aiohttp.ClientResponseError as error:
            raise RefusedError("it speaks no HTTP; check --engine-url") from error
        except aiohttp.ClientError as error:
            raise EngineError("it closed the connection") from error

    def _error_in(self, answer: Any, status: int | None = None) -> EngineError:
        error = answer.get("error", answer) if isinstance(answer, dict) else answer
        if not isinstance(error, dict):
            error = {"message": error}
        code = error["code"] if isinstance(error.get("code"), int) else 500
        message = str(error.get("message") or error.get("detail") or "")
        # A gateway may quote the key, and the message goes to logs and to a job's owner.
        message = message.replace(self._key, "[key]") if self._key else message
        return error_for(status or code, escape_controls(message[:MAX_REASON_CHARACTERS]))


async def _read(response: aiohttp.ClientResponse) -> str:
    content = bytearray()
    async for piece in response.content.iter_any():
        content += piece
        if len(content) > MAX_ANSWER_BYTES:
            raise RefusedError(f"its answer is over {MAX_ANSWER_BYTES:,} bytes")
    return content.decode(errors="replace")
