"""What `up --share`, `gateway` and `machines` have in common."""

import contextlib
import ipaddress
import socket
import ssl
import sys
from collections.abc import Iterator

from tokenspool.commands.server.processes import listen
from tokenspool.errors import StartError, first_line
from tokenspool.tasks.sharing.address import JoinAddress, Place
from tokenspool.tasks.sharing.machines import Machines

# The credentials that a folder gets when it is first shared, unless `machines add` came before.
FIRST_MACHINE = "default"
EVERY_INTERFACE = ("0.0.0.0", "::")


def open_share(place: Place, machines: Machines) -> socket.socket:
    """Listen for other machines, with a certificate that stays the same from start to start."""
    with contextlib.ExitStack() as stack, explained(machines):
        listener = stack.enter_context(listen(place.host, place.port, "--share"))
        if machines.share_at(reachable(place)):
            machines.add(FIRST_MACHINE)
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(machines.key_file)
        stack.pop_all()
    return listener


def reachable(place: Place) -> Place:
    """Replace the address of every interface by one that another machine can use."""
    if place.host not in EVERY_INTERFACE:
        return place
    import psutil

    family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    for name, addresses in psutil.net_if_addrs().items():
        for each in (ipaddress.ip_address(a.address) for a in addresses if a.family == family):
            if name in running and not (each.is_loopback or each.is_link_local):
                return place._replace(host=str(each))
    return place._replace(host=socket.gethostname())


def invitation(machines: Machines, is_new: bool) -> str:
    """Say how to join. Output that may be a log has the secret only at the start that made it."""
    if not (address := machines.address(FIRST_MACHINE)):
        return "To let another machine join, run `tokenspool machines add NAME` here.\n"
    if not (is_new or sys.stdout.isatty()):
        return f"`tokenspool machines show {FIRST_MACHINE}` prints the command that joins this.\n"
    return f"To add another machine's GPUs, run this there:\n\n  {join_command(address)}\n"


def join_command(address: JoinAddress) -> str:
    # A shell would take the brackets of an IPv6 address for a pattern.
    return f"tokenspool worker --join {repr(address.url) if '[' in address.url else address.url}"


@contextlib.contextmanager
def explained(machines: Machines) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise StartError(
            f"{machines.key_file} is damaged; restore it, or delete {machines.folder} and have"
            " every machine join again"
        ) from error
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise StartError(f"cannot use {machines.folder} ({cause}); set --data-dir") from error
