"""Keeping workers and their engines running, and leaving none behind."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, Self

import psutil

from tokenspool.cli import REASON_FD_VARIABLE
from tokenspool.commands.server.up.child import Child, stop
from tokenspool.commands.server.up.engine import Engine, stop_engines
from tokenspool.errors import CANNOT_START, ChildStartError, StartError
from tokenspool.options import ENVIRONMENT_PREFIX, to_environment
from tokenspool.tasks.config.settings import ProcessSettings, ServingSettings, WorkerSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.tasks.start import connect_to_serve
from tokenspool.workers.checkpoints.adapters import one_for_each_name

POLL_INTERVAL = 0.1
MAX_FAILURES_BEFORE_READY = 4
STOP_TIMEOUT = 10


class WorkerSupervisor:
    """Runs workers, and the engines of those that start one, for a `with`.

    Children are restarted only within calls of its methods. Make them from the main thread, since
    a child dies with the thread that started it.
    """

    registry: Registry
    workers: list[Child]  # in the order of their settings, each followed by its adapters'

    def __init__(self, workers: Sequence[WorkerSettings], *, output: int | None = None):
        """Send the children's output to the file descriptor `output`, if given."""
        self._worker_settings, self._output = workers, output
        self._engines: list[Engine] = []
        # Our own commands, each with the file in which it says why it cannot start.
        self._servers: dict[Child, IO[bytes]] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._stack.close()

    def wait_until_ready(self, should_stop: Callable[[], bool] = lambda: False) -> bool:
        """Wait until every child serves; False if told to stop first."""
        while not should_stop():
            self._check_start()
            self.keep_running()
            if self._is_ready():
                return True
            time.sleep(POLL_INTERVAL)
        return False

    def run_until(self, should_stop: Callable[[], bool]) -> None:
        while not should_stop():
            self.keep_running()
            time.sleep(POLL_INTERVAL)

    def keep_running(self) -> None:
        """Restart the children that have died, without waiting."""
        for engine in self._engines:
            engine.keep_running()
        for child in self._servers:
            child.keep_running()

    def _start(self) -> None:
        self._connect(settings := self._worker_settings[0])
        self._start_workers(settings.redis_url)

    def _connect(self, settings: ServingSettings) -> RedisClient:
        redis = connect_to_serve(settings)
        self._stack.callback(redis.pool.disconnect)
        self.registry = Registry(redis)
        return redis

    def _start_workers(self, redis_url: str) -> None:
        # The workers stop first, and hand their jobs back.
        self._stack.callback(stop_engines, self._engines, STOP_TIMEOUT)
        self._stack.callback(lambda: stop(list(self._servers), STOP_TIMEOUT))
        self.workers = []
        for settings in self._worker_settings:
            if settings.starts_engine:
                self._engines.append(engine := Engine(settings))
                settings = engine.for_attaching()
            for each in one_for_each_name(replace(settings, redis_url=redis_url)):
                name = f"The worker of {each.served_name} on {each.device}"
                self.workers.append(self._spawn(name, "worker", each))

    def _spawn(
        self,
        name: str,
        command: str,
        settings: ProcessSettings,
        listener: socket.socket | None = None,
    ) -> Child:
        """Start `tokenspool COMMAND` with exactly these settings, whatever the environment says."""
        reason = self._stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        listeners = [listener.fileno()] if listener else []
        child = Child(
            name,
            command_line(command) + [f"--listen-fd={each}" for each in listeners],
            env=environment_for(settings) | {REASON_FD_VARIABLE: str(reason.fileno())},
            pass_fds=[reason.fileno(), *listeners],
            stdout=self._output,
            stderr=self._output,
        )
        self._servers[child] = reason
        return child

    def _check_start(self) -> None:
        """Raise if a child has refused to start, or keeps dying before it is ready."""
        for child, reason in self._servers.items():
            if child.failures >= MAX_FAILURES_BEFORE_READY:
                raise StartError(f"{child.name} keeps failing before it is ready")
            if child.process.poll() == CANNOT_START:
                reason.seek(0)
                raise ChildStartError(reason.read().decode() or f"{child.name} {child.ending}")

    def _is_ready(self) -> bool:
        try:
            live = [each.report for each in self.registry.workers() if each.is_live]
        except RedisAwayError:
            return False
        pids = {each.get("pid") for each in live if each.get("host") == socket.gethostname()}
        # A worker that has chosen an outside engine serves through a child of its own.
        pids |= set(map(_parent_of, pids))
        return all(worker.process.pid in pids for worker in self.workers)


def _parent_of(pid: int | None) -> int | None:
    with contextlib.suppress(psutil.Error):
        return pid and psutil.Process(pid).ppid()
    return None


def command_line(command: str) -> list[str]:
    # -P keeps the current folder off the path, where a file of the user's could hide a library.
    return [sys.executable, "-P", "-m", "tokenspool", command]


def environment_for(settings: ProcessSettings) -> dict[str, str]:
    """Return this process's variables, with these settings in place of its own."""
    return {
        name: value
        for name, value in os.environ.items()
        if name == REASON_FD_VARIABLE or not name.startswith(ENVIRONMENT_PREFIX)
    } | to_environment(settings)


def catch_stop_signals() -> Callable[[], bool]:
    """Catch the signals that ask a supervisor to stop, and return a test of whether one came."""
    caught: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # nohup's choice to ignore a hang-up stands.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: caught.append(number))
    return lambda: bool(caught)
