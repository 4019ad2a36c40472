"""An outside engine that a supervisor keeps running, on a private socket with a private key."""

import contextlib
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from tokenspool.commands.server.up.child import Backoff, describe_ending
from tokenspool.commands.server.up.memory import devices_of
from tokenspool.errors import StartError, escape_controls
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.adapters import check_adapters
from tokenspool.workers.outside.launching.interface import Launcher
from tokenspool.workers.outside.launching.run import EngineRun

# A socket's path has about a hundred bytes, and vLLM puts names of 36 into the folder.
MAX_TEMPORARY_PATH_BYTES = 40


class Engine:
    def __init__(self, settings: WorkerSettings, earlier: Sequence[Self]):
        """Prepare an engine, which `keep_running` starts.

        It loads after those of `earlier` that share a GPU with it, since an engine sizes itself by
        the memory that it sees come and go.
        """
        self.name = f"The {settings.engine} of {settings.served_name} on {settings.device}"
        self._settings, self._launcher = settings, launcher_for(settings)
        self._gpus = {number for number in devices_of(settings) if number >= 0}
        self._neighbours = [each for each in earlier if each._gpus & self._gpus]
        is_short = len(tempfile.gettempdir().encode()) <= MAX_TEMPORARY_PATH_BYTES
        folder = tempfile.mkdtemp(prefix="tokenspool-", dir=None if is_short else "/tmp")
        self._socket, self._key = Path(folder, "engine.sock"), secrets.token_hex(24)
        self._run: EngineRun | None = None
        self._backoff, self._has_been_ready = Backoff(), False

    def for_attaching(self) -> WorkerSettings:
        return replace(
            self._settings,
            model=self._launcher.model,
            name=self._settings.served_name,
            engine_url=f"unix://{self._socket}",
            engine_key=self._key,
            engine_args="",
        )

    def keep_running(self) -> None:
        """Start or restart it, without waiting. Raise StartError if its first run cannot load."""
        if not (run := self._run):
            if all(each._has_been_ready for each in self._neighbours):
                self._start()
            return
        self._has_been_ready |= run.is_ready.is_set()
        if self._backoff.is_due:
            self._start()
        elif self._backoff.restart_at is None and run.process.poll() is not None:
            run.kill()
            ending = describe_ending(run.process.returncode)
            if run.has_hung:
                ending = f"made no step for {self._settings.step_timeout:g} s (--step-timeout)"
            if not self._has_been_ready:
                reason = escape_controls(run.output.reason()) or "it gave no reason"
                raise StartError(f"{self.name} {ending} before it was ready: {reason}")
            self._backoff.ended(f"{self.name} {ending}")

    def _start(self) -> None:
        self._run = EngineRun(self._launcher, self._settings, self._socket, self._key)
        self._backoff.started()


def stop_engines(engines: Sequence[Engine], timeout: float) -> None:
    """Terminate the engines, and kill what is left of them after `timeout` seconds."""
    runs = [each._run for each in engines if each._run]
    for run in runs:
        run.terminate()
    deadline = time.monotonic() + timeout
    for run in runs:
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.process.wait(max(0, deadline - time.monotonic()))
        run.kill()
    for each in engines:
        shutil.rmtree(each._socket.parent, ignore_errors=True)


def check_engine(settings: WorkerSettings) -> None:
    """Refuse what cannot start, and download a GGUF model, while Ctrl-C still interrupts."""
    if settings.engine_args and not settings.starts_engine:
        raise StartError("--engine-args needs --engine vllm or llama-server, and no --engine-url")
    check_adapters(settings)
    if settings.starts_engine:
        launcher_for(settings)


def launcher_for(settings: WorkerSettings) -> Launcher:
    # Imported here, since `up` with the built-in engine needs no engine's client.
    from tokenspool.workers.outside.engines.registry import ENGINES

    return ENGINES[settings.engine].launcher(settings)
