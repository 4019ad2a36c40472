"""One run of an outside engine, from its start to the end of all its processes."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
from pathlib import Path

import httpx2

from tokenspool.errors import StartError
from tokenspool.options import ENVIRONMENT_PREFIX
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.outside.launching import gpus
from tokenspool.workers.outside.launching.interface import Launcher
from tokenspool.workers.outside.launching.output import EngineOutput
from tokenspool.workers.outside.launching.process_group import ProcessGroup

log = logging.getLogger(__name__)

LOADING_POLL_SECONDS = 0.1
MAX_SECONDS_BETWEEN_CHECKS = 5.0
# Each check has half of --step-timeout. One alone may fail because the whole machine was asleep.
FAILED_CHECKS_OF_A_HANG = 2


class EngineRun:
    def __init__(self, launcher: Launcher, settings: WorkerSettings, socket: Path, key: str):
        self._launcher, self._settings = launcher, settings
        self.is_ready, self._is_over = threading.Event(), threading.Event()
        self.has_hung = False
        command = launcher.command(socket, key)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ENVIRONMENT_PREFIX)}
        socket.unlink(missing_ok=True)
        log.info("Starting %s for %s on %s", settings.engine, settings.served_name, settings.device)
        self._group = ProcessGroup(socket.parent)
        try:
            self.process = subprocess.Popen(
                command.line,
                env=inherited | gpus.showing_only(settings.device) | command.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Read as text, the carriage return of a progress bar ends a line.
                encoding="utf-8",
                errors="replace",
                process_group=self._group.id,
            )
        except OSError as error:
            self._group.kill()
            raise StartError(f"cannot run {command.line[0]}: {error.strerror}") from error
        assert self.process.stdout
        self.output = EngineOutput(settings.engine, self.process.stdout, self.is_ready)
        threading.Thread(target=self._watch, args=[socket, key], name="watch", daemon=True).start()

    def terminate(self) -> None:
        self._is_over.set()
        self._group.signal(signal.SIGTERM)

    def kill(self) -> None:
        """End every process of the run. After a crash, those that are left still hold the GPU."""
        self._is_over.set()
        self._group.kill()
        self.process.poll()

    def _watch(self, socket: Path, key: str) -> None:
        patience = self._settings.step_timeout / FAILED_CHECKS_OF_A_HANG
        with httpx2.Client(
            base_url="http://engine",
            transport=httpx2.HTTPTransport(uds=str(socket), verify=False),
            headers={"Authorization": f"Bearer {key}", "Connection": "close"},
            timeout=patience,
            trust_env=False,
        ) as engine:
            # Loading has no time limit, since it may include a download.
            while not self._is_over.wait(LOADING_POLL_SECONDS) and not self.is_ready.is_set():
                with contextlib.suppress(httpx2.HTTPError):
                    if engine.get("/health").is_success:
                        self.is_ready.set()
            failures = 0
            while failures < FAILED_CHECKS_OF_A_HANG:
                if self._is_over.wait(min(MAX_SECONDS_BETWEEN_CHECKS, patience / 4)):
                    return
                failures += 1
                with contextlib.suppress(httpx2.HTTPError):
                    failures = 0 if self._launcher.is_stepping(engine) else failures
        self.has_hung = True
        self.process.kill()
