"""An outside engine that a supervisor keeps running, on a private socket with a private key."""

import logging
import secrets
import shutil
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tokenspool.commands.server.up.child import STOP_TIMEOUT, Backoff, CrashError, describe_ending
from tokenspool.errors import StartError, escape_controls
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.adapters import check_adapters
from tokenspool.workers.choice import choose_by_options
from tokenspool.workers.outside.launching.gpus import take_turn_to_load
from tokenspool.workers.outside.launching.interface import Launcher
from tokenspool.workers.outside.launching.run import EngineRun

log = logging.getLogger(__name__)

# A socket's path has about a hundred bytes, and vLLM puts names of 36 into the folder.
MAX_TEMPORARY_PATH_BYTES = 40


class Engine:
    def __init__(self, settings: WorkerSettings):
        """Prepare an engine, which `keep_running` starts."""
        self.name = f"The {settings.engine} of {settings.served_name} on {settings.device}"
        self._settings, self._launcher = settings, launcher_for(settings)
        self._turn: ExitStack | None = None
        is_short = len(tempfile.gettempdir().encode()) <= MAX_TEMPORARY_PATH_BYTES
        folder = tempfile.mkdtemp(prefix="tokenspool-", dir=None if is_short else "/tmp")
        self._socket, self._key = Path(folder, "engine.sock"), secrets.token_hex(24)
        self._run: EngineRun | None = None
        self._backoff = Backoff()
        self._kill_at: float | None = None

    @property
    def has_its_turn(self) -> bool:
        """Tell whether it has been started, and so does not wait for another engine's load."""
        return self._run is not None

    @property
    def is_loading(self) -> bool:
        return self._run is not None and not self._run.is_ready.is_set()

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
        """Start or restart it, without waiting. Raise StartError if a run cannot load."""
        if not (run := self._run):
            self._turn = take_turn_to_load(self._settings.device)
            if self._turn:
                self._start()
            return
        if run.is_ready.is_set():
            self._end_turn()
        if self._backoff.is_due:
            self._start()
        elif self._backoff.restart_at is None and run.process.poll() is not None:
            run.kill()
            ending = describe_ending(run.process.returncode)
            if run.has_hung:
                ending = f"made no step for {self._settings.step_timeout:g} s (--step-timeout)"
            if not run.is_ready.is_set():
                reason = escape_controls(run.output.reason()) or "it gave no reason"
                error = StartError if run.process.returncode > 0 else CrashError
                raise error(f"{self.name} {ending} before it was ready: {reason}")
            self._backoff.ended(f"{self.name} {ending}")

    def stop(self) -> bool:
        """Go on with stopping it, and tell whether all its processes have gone."""
        if run := self._run:
            if self._kill_at is None:
                self._kill_at = time.monotonic() + STOP_TIMEOUT
                run.terminate()
            if run.process.poll() is None and time.monotonic() < self._kill_at:
                return False
            run.kill()
        self._end_turn()
        shutil.rmtree(self._socket.parent, ignore_errors=True)
        return True

    def _end_turn(self) -> None:
        if self._turn:
            self._turn.close()

    def _start(self) -> None:
        self._run = EngineRun(self._launcher, self._settings, self._socket, self._key)
        self._backoff.started()


def check_engine(settings: WorkerSettings) -> WorkerSettings:
    """Refuse what cannot start, and download a GGUF model, while Ctrl-C still interrupts.

    Return the settings, with the outside engine in place of `auto` if an option needs one.
    """
    choice = choose_by_options(settings)
    settings = choice.settings if choice else settings
    if settings.engine_args and not settings.starts_engine:
        raise StartError("--engine-args is for an outside engine that is started here")
    check_adapters(settings)
    if settings.starts_engine:
        from tokenspool.workers.outside.description import with_task

        launcher_for(settings)
        with_task(settings)  # A reranker is refused before an engine is installed for it.
    if choice:
        log.info("%s", choice)
    return settings


def install_engine(settings: WorkerSettings) -> None:
    """Install the program of a worker that starts an engine, unless its device has one."""
    if not settings.starts_engine:
        return
    from tokenspool.workers.outside.engines.registry import ENGINES

    if not (launcher := ENGINES[settings.engine].launcher).find(settings.device):
        try:
            launcher.install(settings.device)
        except StartError as error:
            raise StartError(
                f"{settings.served_name} needs {settings.engine}, which is not on PATH, and"
                f" {error}. Install it with {launcher.how_to_install}, or attach to a running one"
                " with --engine-url"
            ) from error


def launcher_for(settings: WorkerSettings) -> Launcher:
    # Imported here, since `up` with the built-in engine needs no engine's client.
    from tokenspool.workers.outside.engines.registry import ENGINES

    return ENGINES[settings.engine].launcher(settings)
