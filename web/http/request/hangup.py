"""Noticing that a client has left. Without a watch on its socket, only a second write shows it."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import gevent
from gevent.event import Event as Signal

READABLE = 1


class HungUpError(ConnectionResetError):
    """Breaks off a response: gunicorn drops the connection with the body unfinished."""

    def __init__(self) -> None:
        super().__init__(errno.ECONNRESET, "the stream was broken off")


class Hangup:
    def __init__(self, client: socket.socket, owner: str):
        self._client = client
        self.owner = owner  # of the client's API key
        self.happened = False

    @contextmanager
    def watch(self, wake: Signal) -> Iterator[None]:

        def look() -> None:
            # Data is a pipelined request. It would keep the watcher firing, so either way it stops.
            watcher.stop()
            try:
                self.happened = not self._client.recv(1, socket.MSG_PEEK)
            except OSError:
                self.happened = True
            wake.set()

        watcher = gevent.get_hub().loop.io(self._client.fileno(), READABLE)
        watcher.start(look)
        try:
            yield
        finally:
            watcher.close()
