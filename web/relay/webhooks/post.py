"""One request to a caller's URL. It connects to the address that was checked, and no further."""

import base64
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from http.client import HTTPConnection, HTTPResponse
from ipaddress import ip_address
from typing import Any
from urllib.parse import quote, unquote

from gevent import monkey
from gevent.threadpool import ThreadPool

from tokenspool.tasks.webhooks.webhook import split_url
from tokenspool.web.relay.webhooks.guard import ADVICE, Address

MAX_CONNECT_SECONDS = 4
MAX_LOOKUP_THREADS = 16
URL_SIGNS = "%/?:@!$&'()*+,;=[]"


class ForbiddenTargetError(Exception):
    """The URL's host has no address that a request may go to."""


def post(url: str, headers: dict[str, str], body: bytes, permits: Callable[[Address], bool]) -> int:
    """POST the body, and return the answer's status. The answer's body is never read."""
    with exchange("POST", url, headers, body, permits) as response:
        return response.status


@contextmanager
def exchange(
    method: str,
    url: str,
    headers: dict[str, str],
    body: bytes | None,
    permits: Callable[[Address], bool],
) -> Iterator[HTTPResponse]:
    parts = split_url(url)
    host, is_tls = (parts.hostname or "").encode("idna").decode(), parts.scheme == "https"
    connection = HTTPConnection(host, parts.port or (443 if is_tls else 80))
    connection.default_port = 443 if is_tls else 80
    if parts.username is not None:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers = headers | {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
    target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), URL_SIGNS)
    try:
        connection.sock = _connect(host, connection.port, permits)
        if is_tls:
            connection.sock = _tls().wrap_socket(connection.sock, server_hostname=host)
        connection.request(method, target, body, headers)
        with connection.getresponse() as response:
            yield response
    finally:
        connection.close()


def _connect(host: str, port: int, permits: Callable[[Address], bool]) -> socket.socket:
    found = _lookups().apply(_look_up, (host, port))
    if isinstance(found, OSError):
        raise found
    failure: Exception = ForbiddenTargetError(f"{host} is not a public address. {ADVICE}")
    for family, kind, protocol, _, address in found:
        if permits(ip_address(address[0])):
            try:
                return _open(socket.socket(family, kind, protocol), address)
            except OSError as error:
                failure = error
    raise failure


def _open(line: socket.socket, address: Any) -> socket.socket:
    try:
        line.settimeout(MAX_CONNECT_SECONDS)
        line.connect(address)
    except BaseException:
        line.close()
        raise
    line.settimeout(None)
    return line


def _look_up(host: str, port: int) -> Any:
    """Resolve a host. An error is returned, since gevent prints one that a thread raises."""
    try:
        return monkey.get_original("socket", "getaddrinfo")(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        return error


@cache
def _lookups() -> ThreadPool:
    """Return the threads for DNS lookups.

    In gevent's own pool, a slow name server would hold up the tokenizer.
    """
    return ThreadPool(MAX_LOOKUP_THREADS)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
