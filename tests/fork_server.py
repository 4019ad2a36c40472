"""Starting the tests' APIs and workers by forking a process that has done their imports.

Imports are nearly all that a start costs: two seconds for an API, ten for a real worker. Each fork
is a process of its own, which runs the real command line and which a test can kill or freeze.
`Deployment.run` starts a program in the usual way.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from functools import cache
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, cast

from benchmarks.rig import TOKENSPOOL, clean_environment, spawn

KINDS = {
    "api": (*TOKENSPOOL, "api"),
    "worker": (*TOKENSPOOL, "worker"),
    "scripted": (sys.executable, "-m", "tests.scripted_worker"),
}
API = (
    "commands.server.api",
    "web.server",
    "web.app",
    "web.batches.feeder",
    "web.relay.webhooks.sender",
)
WORKER = ("commands.server.worker", "workers.serving.service", "workers.engine.source")
IMPORTS = {
    "api": tuple(f"tokenspool.{name}" for name in (*API, "cli")),
    "worker": tuple(f"tokenspool.{name}" for name in (*WORKER, "cli")),
    "scripted": ("tests.scripted_worker",),
}
PARENT = Path(__file__).with_name("fork_parent.py")


def launch(
    command: list[str],
    log: Path,
    env: dict[str, str],
    cwd: Path,
    imports: Mapping[str, tuple[str, ...]] = IMPORTS,
) -> subprocess.Popen[bytes]:
    """Start a command of the code in `cwd`: as a fork if its kind has `imports`, else as usual."""
    for kind, modules in imports.items():
        if tuple(command[: len(KINDS[kind])]) == KINDS[kind]:
            server = _server_of(kind, cwd, modules)
            fork = Fork(server, server.ask("start", command[2:], log, env, cwd), command)
            return cast(subprocess.Popen[bytes], fork)
    return spawn(command, log, env, cwd)


class Fork:
    """It behaves as a `subprocess.Popen`."""

    def __init__(self, server: "ForkServer", pid: int, args: list[str]):
        self._server, self.pid, self.args = server, pid, args
        self._polling = threading.Lock()
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with self._polling:
            if self.returncode is None:
                self.returncode = self._server.ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() > began + timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """It ends when this process closes its connection, and its forks end with it."""

    def __init__(self, kind: str, folder: Path, modules: tuple[str, ...]):
        self._connection, theirs = Pipe()
        self._asking = threading.Lock()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", PARENT, kind, str(theirs.fileno()), *modules],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=clean_environment() | {"PYTHONPATH": str(folder)},
                cwd=folder,
            )
        atexit.register(self._close)

    def ask(self, *request: object) -> Any:
        with self._asking:
            self._connection.send(request)
            return self._connection.recv()

    def _close(self) -> None:
        self._connection.close()
        self._popen.wait()


_server_of = cache(ForkServer)
