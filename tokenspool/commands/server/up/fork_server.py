"""Forking workers from a process that has imported their libraries and has not touched a device."""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from tokenspool.commands.server.processes import die_with_parent, own_environment, start_process
from tokenspool.errors import CANNOT_START, StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.engine.loading.snapshot_files import may_have_snapshot
from tokenspool.workers.hardware import has_gpu_driver

Tell = Callable[[object], None]

FOR_ANY_WORKER = (
    "tokenspool.commands.server.up.preparation",
    "tokenspool.workers.serving.service",
    # Celery imports these only as its worker starts.
    "celery.app.amqp",
    "celery.app.trace",
    "celery.concurrency.solo",
    "celery.worker.consumer",
    "kombu.transport.redis",
)
WITH_TORCH = ("tokenspool.workers.engine.source", "tokenspool.workers.pooling.loading")
# These take a third of a start, and a worker that has a snapshot needs none. So they can wait.
FOR_A_FIRST_LOAD = ("transformers.modeling_utils", "transformers.models.auto.tokenization_auto")
QUIET_SECONDS = 5
WITHOUT_TORCH = ("tokenspool.workers.outside.start",)
CUDA_NOT_INITIALIZED = 3


class Started(NamedTuple):
    pid: int


class Refused(NamedTuple):
    reason: str


class Ended(NamedTuple):
    code: int


class Forked:
    """A function that runs in a process of its own. To a supervisor it looks like a `Popen`."""

    def __init__(self, connection: Connection):
        self._connection = connection
        self.pid = 0  # until it has been forked
        self.returncode: int | None = None
        self.refusal: str | None = None  # the message of a StartError that it raised
        self.news: Any = None  # the last that it told, or else returned

    def poll(self) -> int | None:
        while self.returncode is None and self._connection.poll():
            try:
                message = self._connection.recv()
            except (EOFError, OSError):
                message = Ended(-signal.SIGTERM)  # The fork died with its fork server.
            match message:
                case Started(pid):
                    self.pid = pid
                case Refused(reason):
                    self.refusal = reason
                case Ended(code):
                    self._end(code)
                case _:
                    self.news = message
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is not None:
            return
        if not self.pid:
            self._end(-number)  # It ends as soon as it finds that nobody listens.
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def _end(self, code: int) -> None:
        self.returncode = code
        self._connection.close()


class ForkServer:
    def __init__(self, with_torch: bool, output: int | None = None):
        """Send the output of its forks to the file descriptor `output`, if given."""
        self._with_torch, self._output = with_torch, output
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self, has_snapshots: bool = False) -> socket.socket:
        """Have it import, unless it runs already. Nothing here waits for that."""
        if not self._running or self._running[0].poll() is not None:
            self.close()
            ours, theirs = socket.socketpair()
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            with theirs:
                process = start_process(
                    command + ["torch"] * self._with_torch + ["snapshots"] * has_snapshots,
                    env=own_environment(),
                    pass_fds=[theirs.fileno()],
                    stdout=self._output,
                    stderr=self._output,
                )
            self._running = process, ours
        return self._running[1]

    def fork(self, function: Callable[..., object], *arguments: object) -> Forked:
        """Call `function(tell, *arguments)` in a fork. What it tells or returns is its `news`."""
        ours, theirs = Pipe()
        # If the server has died just now, the fork is seen to end.
        with theirs, contextlib.suppress(BrokenPipeError, ConnectionResetError):
            socket.send_fds(self.start(), [b"f"], [theirs.fileno()])
            ours.send((function, arguments))
        return Forked(ours)

    def close(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()


@contextlib.contextmanager
def fork_servers(
    workers: Collection[WorkerSettings], output: int | None = None
) -> Iterator[dict[bool, ForkServer]]:
    """Give the servers by whether they have torch, and start those that the workers need.

    Their imports take longer than all else in a start, so enter it first.
    """
    with contextlib.ExitStack() as stack:
        servers = {each: ForkServer(each, output) for each in (True, False)}
        for server in servers.values():
            stack.callback(server.close)
        has_snapshots = not has_gpu_driver() and all(map(may_have_snapshot, workers))
        for each in workers:
            servers[not each.is_outside].start(has_snapshots)
        yield servers


def _serve(control: socket.socket, with_torch: bool, has_snapshots: bool) -> None:
    from tokenspool.workers.main import prepare_imports

    prepare_imports(with_torch)
    later = FOR_A_FIRST_LOAD if with_torch and has_snapshots else ()
    own = (*WITH_TORCH, *FOR_A_FIRST_LOAD) if with_torch else WITHOUT_TORCH
    _import_libraries(name for name in (*own, *FOR_ANY_WORKER) if name not in later)
    # Neither macOS's libraries nor a started CUDA survive a fork. There, each imports for itself.
    may_fork = sys.platform == "linux" and not _has_touched_gpu()
    context: Any = multiprocessing.get_context("fork" if may_fork else "spawn")
    forks: dict[int, tuple[BaseProcess, Connection]] = {}
    while True:
        if not (news := wait([control, *forks], QUIET_SECONDS if later else None)):
            _import_libraries(later)
            later = ()
        for ready in news:
            if isinstance(ready, int):
                process, connection = forks.pop(ready)
                process.join()
                with connection, contextlib.suppress(OSError):
                    connection.send(Ended(process.exitcode or 0))
            elif descriptors := socket.recv_fds(control, 1, 1)[1]:
                os.set_inheritable(descriptors[0], False)
                connection, others = Connection(descriptors[0]), [c for _, c in forks.values()]
                inherited = [control, *others] if may_fork else []
                process = context.Process(target=_run, args=(connection, inherited))
                process.start()
                forks[process.sentinel] = process, connection
            else:
                os._exit(0)


def _import_libraries(names: Iterable[str]) -> None:
    # Collections would slow the imports, and later copy the pages that forks share.
    gc.disable()
    for name in names:
        with contextlib.suppress(Exception):  # The fork that needs it says what is wrong.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _has_touched_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_NOT_INITIALIZED)


def _run(connection: Connection, inherited: list[Connection | socket.socket]) -> None:
    die_with_parent(signal.SIGTERM)
    for each in inherited:
        each.close()
    try:
        function, arguments = connection.recv()
        connection.send(Started(os.getpid()))
    except (EOFError, OSError):
        return
    threading.Thread(target=_end_with, args=[connection], name="parent", daemon=True).start()
    try:
        connection.send(function(connection.send, *arguments))
    except StartError as error:
        connection.send(Refused(" ".join(str(error).splitlines())))
        os._exit(CANNOT_START)
    os._exit(0)


def _end_with(connection: Connection) -> None:
    """Stop once the supervisor has closed its end, however that came about."""
    connection.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    # Under its own name, so that the supervisor can unpickle its messages.
    from tokenspool.commands.server.up import fork_server

    fork_server._serve(
        socket.socket(fileno=int(sys.argv[1])), "torch" in sys.argv, "snapshots" in sys.argv
    )
