"""A joined machine's end of the link: pinned TLS, a greeting, and then Redis's protocol."""

import functools
import socket
import ssl
from typing import Any

import redis

from tokenspool import __version__
from tokenspool.errors import escape_controls, first_line
from tokenspool.tasks.redis.library import build_library
from tokenspool.tasks.sharing.address import JoinAddress, pin_of

WELCOME = b"welcome\n"
MAX_GREETING_BYTES = 1024
CONNECT_SECONDS = 3


class NotAdmittedError(redis.ConnectionError):
    """One machine does not accept the other, so trying again is of no use."""


@functools.cache
def release() -> str:
    """Name this release and its functions. A joined machine calls them, and cannot load its own."""
    return f"{__version__}+{build_library().name.rpartition('_')[2]}"


class JoinedConnection(redis.Connection):
    def __init__(self, address: JoinAddress, **options: Any):
        own = {"host": address.place.host, "port": address.place.port, "driver_info": None}
        super().__init__(**options | own | {"socket_connect_timeout": CONNECT_SECONDS})  # type: ignore[no-untyped-call]
        self._address = address

    def _connect(self) -> socket.socket:
        try:
            plain = super()._connect()  # type: ignore[no-untyped-call]
        except OSError as error:
            raise redis.ConnectionError(_explain(error)) from error
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # No authority has signed the certificate. Its pin is checked before anything is sent.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        link = context.wrap_socket(plain, do_handshake_on_connect=False)
        try:
            self._greet(link)
        except BaseException:
            link.close()
            raise
        return link

    def _greet(self, link: ssl.SSLSocket) -> None:
        address = self._address
        try:
            link.do_handshake()
        except OSError as error:
            raise redis.ConnectionError(
                f"what listens there does not answer with TLS ({first_line(error)}); is that the"
                " port of --share?"
            ) from error
        if pin_of(link.getpeercert(binary_form=True) or b"") != address.pin:
            raise NotAdmittedError(
                "its certificate is not the one that the address pins, so it is another server or"
                " has a new data folder; get the address again from the first machine"
            )
        link.sendall(f"{address.name} {address.secret} {release()}\n".encode())
        if not (answer := link.recv(MAX_GREETING_BYTES)):
            raise redis.ConnectionError("it closed the connection")
        if answer != WELCOME:
            raise NotAdmittedError(escape_controls(answer.decode(errors="replace").strip()))


def _explain(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "no host has that name"
    if isinstance(error, ConnectionRefusedError):
        return "its port is closed; is `tokenspool up --share` running there?"
    cause = (
        f"no answer in {CONNECT_SECONDS} s" if isinstance(error, TimeoutError) else error.strerror
    )
    return f"{cause}; check the host, and that no firewall blocks the port"
