"""Serving only the server's own user and root, where there is no key."""

import os
import socket
import struct
from contextlib import suppress
from weakref import WeakSet

from tokenspool.web.http.request.errors import ApiError

# From Linux's sock_diag.h and inet_diag.h.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, REQUEST, ANY = 4, 20, 1, 0xFFFFFFFF
HEADER = struct.Struct("=IHHII")
QUERY = struct.Struct("=BBxxI4s16s16sIII")
ANSWER = struct.Struct("=4x4s56xII")

OTHER_USER = (
    "This server has no API key, so it serves only the user who started it, and root. Its operator"
    " can make you a key with `tokenspool keys create NAME`, or pass --allow-no-key."
)

_allowed: WeakSet[socket.socket] = WeakSet()  # so that a connection is asked about once


def refuse_other_users(client: socket.socket) -> None:
    if client not in _allowed:
        if not is_own_user(client):
            raise ApiError(403, "user_not_allowed", OTHER_USER)
        _allowed.add(client)


def is_own_user(client: socket.socket) -> bool:
    return user_of(client) in (0, os.geteuid())


def user_of(client: socket.socket) -> int | None:
    """Ask Linux who owns the other end of a connection. It knows only for this host's own."""
    with suppress(OSError, AttributeError):
        (source, source_port), (target, target_port) = (
            each[:2] for each in (client.getpeername(), client.getsockname())
        )
        ports = struct.pack("!HH", source_port, target_port)
        ends = (socket.inet_pton(client.family, each) for each in (source, target))
        query = QUERY.pack(client.family, socket.IPPROTO_TCP, ANY, ports, *ends, 0, ANY, ANY)
        header = HEADER.pack(HEADER.size + QUERY.size, SOCK_DIAG_BY_FAMILY, REQUEST, 0, 0)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            reply = kernel.recv(4096)
        if HEADER.unpack_from(reply)[1] == SOCK_DIAG_BY_FAMILY:
            found_ports, user, inode = ANSWER.unpack_from(reply, HEADER.size)
            # For an unknown connection Linux offers a listener, and it calls a closed one root's.
            return int(user) if found_ports == ports and inode else None
    return None
