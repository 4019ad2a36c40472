"""The first machine's end of the link. It admits machines, and passes on what their rights allow.

Redis itself stays off the network. Each connection has a thread here, and its own to Redis.
"""

import contextlib
import functools
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import redis

from tokenspool.errors import escape_controls, first_line
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.client import call_with_library
from tokenspool.tasks.redis.library import build_library
from tokenspool.tasks.sharing.connection import MAX_GREETING_BYTES, WELCOME, release
from tokenspool.tasks.sharing.machines import Machines
from tokenspool.tasks.sharing.protocol import ProtocolError, pack_answer, pack_error, read_command
from tokenspool.tasks.sharing.rights import Rights

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
# Of connections that are not admitted yet. The oldest makes way, so strangers cannot fill them.
MAX_STRANGERS = 128
GREETING_SECONDS = 5
REDIS_SECONDS = 30
LOOK_EVERY = 0.2
# A connection whose machine has gone without a word is closed after about a minute.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


@dataclass(eq=False)
class Link:
    socket: ssl.SSLSocket
    host: str
    opened_at: float = field(default_factory=time.monotonic)
    login: tuple[str, str] | None = None  # the machine's name and secret, once it is admitted

    def cut(self) -> None:
        """End it from another thread. The TLS socket's method would turn encryption off first."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


class Gateway:
    def __init__(self, address: RedisAddress, machines: Machines):
        self._pool = address.pool(socket_timeout=REDIS_SECONDS, max_connections=MAX_CONNECTIONS)
        self._machines, self._library = machines, build_library()
        self._rights = Rights(self._library)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.minimum_version, self._tls.num_tickets = ssl.TLSVersion.TLSv1_3, 0
        self._tls.load_cert_chain(machines.key_file)
        self._links: set[Link] = set()

    def serve(self, listener: socket.socket, should_stop: Callable[[], bool]) -> None:
        listener.settimeout(LOOK_EVERY)
        look_at = 0.0
        while not should_stop():
            try:
                self._accept(listener)
            except (TimeoutError, ConnectionError):
                pass
            except OSError as error:
                _log_once(logging.WARNING, f"Cannot take a connection: {first_line(error)}")
                time.sleep(LOOK_EVERY)
            if time.monotonic() >= look_at:
                look_at = time.monotonic() + LOOK_EVERY
                with contextlib.suppress(OSError):  # No more files may be open.
                    self._cut_unwelcome()
        for link in self._links.copy():
            link.cut()

    def _accept(self, listener: socket.socket) -> None:
        plain, (host, *_) = listener.accept()
        with plain:
            if len(self._links) >= MAX_CONNECTIONS:
                raise OSError(f"{MAX_CONNECTIONS:,} are open, which is the limit")
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(functools.partial(hasattr, socket), KEEPALIVE):
                plain.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), KEEPALIVE[name])
            link = Link(self._tls.wrap_socket(plain, True, do_handshake_on_connect=False), host)
        strangers = [each for each in self._links.copy() if not each.login]
        for oldest in sorted(strangers, key=lambda each: -each.opened_at)[MAX_STRANGERS - 1 :]:
            oldest.cut()
        self._links.add(link)
        threading.Thread(target=self._attend, args=[link], daemon=True).start()

    def _cut_unwelcome(self) -> None:
        """Cut off revoked machines, even where they are silent, and strangers who are slow."""
        links = self._links.copy()
        logins = {link: link.login for link in links}
        admitted = {each for each in set(logins.values()) if each and self._machines.admits(*each)}
        for name, _ in admitted:
            self._machines.note_seen(name)
        for link, login in logins.items():
            is_late = time.monotonic() > link.opened_at + GREETING_SECONDS
            if login not in admitted and (login or is_late):
                link.cut()

    def _attend(self, link: Link) -> None:
        try:
            link.socket.do_handshake()
            with link.socket.makefile("rb") as stream:
                if login := self._admit(link, stream.readline(MAX_GREETING_BYTES)):
                    self._relay(link, stream, login)
        except ProtocolError as error:
            _log_once(logging.WARNING, f"Closed a connection from {link.host}: {error}")
        except (OSError, EOFError, redis.RedisError) as error:
            log.debug("A connection from %s has ended: %s", link.host, first_line(error))
        finally:
            self._links.discard(link)
            link.socket.close()

    def _admit(self, link: Link, greeting: bytes) -> tuple[str, str] | None:
        name, secret, theirs, *_ = [*greeting.decode(errors="replace").split(), "", "", ""]
        if not self._machines.admits(name, secret):
            refusal = (
                "these credentials are revoked or wrong; `tokenspool machines add NAME` on the"
                " first machine makes new ones"
            )
        elif theirs != release():
            refusal = (
                f"the first machine runs tokenspool {release()}, and the joining one"
                f" {theirs[:100]}; install the same release on both"
            )
        else:
            _log_once(logging.INFO, f"The machine {name} has joined from {link.host}")
            link.login = name, secret
            link.socket.sendall(WELCOME)
            return link.login
        _log_once(logging.WARNING, f"Refused {link.host}: {refusal}")
        link.socket.sendall(f"{refusal}\n".encode())
        return None

    def _relay(self, link: Link, stream: Any, login: tuple[str, str]) -> None:
        connection = self._pool.get_connection()
        try:
            while (command := read_command(stream)) and self._machines.admits(*login):
                if refusal := self._rights.refusal(command):
                    _log_once(logging.WARNING, f"Refused a call of {login[0]}: {refusal[1]}")
                    answer = pack_error(*refusal)
                else:
                    answer = pack_answer(self._ask(connection, command))
                link.socket.sendall(answer)
        finally:
            connection.disconnect()  # That ends its subscription, by which a dead worker is seen.
            self._pool.release(connection)

    def _ask(self, connection: Any, command: list[bytes]) -> Any:
        try:
            return call_with_library(connection, tuple(command), self._library)
        except redis.ResponseError as error:
            return error


@functools.lru_cache(1024)
def _log_once(level: int, message: str) -> None:
    """A worker has many connections, and tries again."""
    log.log(level, "%s", escape_controls(message))
