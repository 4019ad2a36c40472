"""Writing live tokens to a client from the pub/sub greenlet, while the reader's own sleeps.

Waking a greenlet, and passing through its generators, costs as much as all else in a write.
"""

import os
import time
from collections.abc import Callable
from socket import socket

from gevent.event import Event as Signal

from tokenspool.tasks.jobs.events import Token

# Turns a job's index and its new tokens into the text that the stream sends. It never waits.
ShowTokens = Callable[[int, list[Token]], str]


class Shortcut:
    def __init__(self, client: socket, is_chunked: bool, show: ShowTokens):
        self._client, self._is_chunked, self._show = client, is_chunked, show
        self._descriptor = client.fileno()
        self._wake: Signal
        self._unsent = b""
        self._error: Exception | None = None
        self.is_open = False
        self.sent_at = 0.0

    def wait(self, wake: Signal, seconds: float | None = None) -> None:
        """Sleep as `wake.wait` does, with the shortcut open.

        Afterwards, send any bytes that the client was too slow to take meanwhile.
        """
        self._wake, self.is_open = wake, True
        try:
            wake.wait(seconds)
        finally:
            self.is_open = False
        if self._error:
            raise self._error
        if self._unsent:
            unsent, self._unsent = self._unsent, b""
            self._client.sendall(unsent)

    def send(self, index: int, tokens: list[Token]) -> None:
        """Send tokens. It neither blocks nor raises: both are left to the reader's greenlet."""
        try:
            if not (data := self._show(index, tokens).encode()):
                return
            data = b"%X\r\n%b\r\n" % (len(data), data) if self._is_chunked else data
            self.sent_at = time.monotonic()
            self._unsent = data
            self._unsent = data[os.write(self._descriptor, data) :]
        except BlockingIOError:
            pass
        except Exception as error:
            self._error = error
        if self._unsent or self._error:
            self.is_open = False
            self._wake.set()
