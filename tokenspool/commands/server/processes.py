"""What the commands that serve need from the operating system."""

import ctypes
import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tokenspool.errors import StartError
from tokenspool.options import ENVIRONMENT_PREFIX

PR_SET_PDEATHSIG = 1
BACKLOG = 4096
# Looked up now: between fork and exec it is not safe to load a library.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Get a signal when the parent ends, even by `kill -9`. Only Linux can do this."""
    if _prctl:
        _prctl(PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def start_process(command: Sequence[str], **how: Any) -> subprocess.Popen[bytes]:
    """Start a child that cannot outlive this process, passing `how` on to Popen."""
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        # Ctrl-C must reach only the supervisor, which stops Redis last.
        process_group=0,
        preexec_fn=partial(die_with_parent, signal.SIGTERM),
        **how,
    )


def command_line(command: str) -> list[str]:
    # -P keeps the current folder off the path, where a file of the user's could hide a library.
    return [sys.executable, "-P", "-m", "tokenspool", command]


def own_environment() -> dict[str, str]:
    """Return this process's variables without its settings, since a child gets its own."""
    return {k: v for k, v in os.environ.items() if not k.startswith(ENVIRONMENT_PREFIX)}


def catch_stop_signals() -> Callable[[], bool]:
    """Catch the signals that ask a supervisor to stop, and return a test of whether one came."""
    caught: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # nohup's choice to ignore a hang-up stands.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: caught.append(number))
    return lambda: bool(caught)


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(
                f"port {port} is in use on {host}; choose another with {option}"
            ) from error
        reason = (error.strerror or str(error)).partition(" (while")[0]
        if error.errno == errno.EADDRNOTAVAIL:
            reason += "; give an address of this machine, or 0.0.0.0 for all"
        raise StartError(f"cannot listen on {host}:{port}: {reason}") from error


def url_of(listener: socket.socket) -> str:
    """Return an address at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
