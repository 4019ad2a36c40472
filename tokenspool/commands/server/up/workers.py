"""The processes of one replica: a worker for each of its names, and an engine if it starts one."""

import contextlib
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial

from tokenspool.commands.server.up.child import STOP_TIMEOUT, Backoff, Child, CrashError
from tokenspool.commands.server.up.engine import Engine
from tokenspool.commands.server.up.fork_server import Forked, ForkServer, Tell
from tokenspool.errors import StartError
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.errors import RedisAwayError, RedisFullError
from tokenspool.tasks.models.registry import Registry, WorkerRecord
from tokenspool.units import show_seconds
from tokenspool.workers.checkpoints.adapters import one_for_each_name
from tokenspool.workers.choice import Choice

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.1
# A longer pause between two looks was an outage of Redis or a freeze, and is no loading time.
MAX_LOOK_PAUSE = 1.0


class OtherEngineError(StartError):
    """With the weights in hand, `--engine auto` has chosen an outside engine after all."""

    def __init__(self, choice: Choice):
        super().__init__(str(choice))
        self.choice = choice


class LoadTimeoutError(StartError):
    """A load has taken so long that it counts as hung."""


class Workers:
    """They are restarted only within calls of `keep_running`, and no call waits."""

    def __init__(self, settings: WorkerSettings, server: ForkServer, registry: Registry):
        self._registry = registry
        self._engine = Engine(settings) if settings.starts_engine else None
        self.children = [
            Child(
                f"The worker of {each.served_name} on {each.device}",
                partial(server.fork, _work, each),
            )
            for each in one_for_each_name(
                self._engine.for_attaching() if self._engine else settings
            )
        ]
        self._names = settings.served_names
        self.live: list[WorkerRecord] = []
        self._have_served: set[Forked] = set()
        self._kill_at: float | None = None
        self._settings, self._loading_seconds, self._looked_at = settings, 0.0, time.monotonic()

    @property
    def are_serving(self) -> bool:
        return len(self.live) == len(self.children)

    def keep_running(self, records: Iterable[WorkerRecord]) -> None:
        """Restart what has died while it served. Raise StartError if one ends or hangs before."""
        host = socket.gethostname()
        # A container that restarts has the same name and pids as the workers that died with it.
        by_pid = {
            r.report.get("pid"): r for r in records if r.is_live and r.report.get("host") == host
        }
        self.live = []
        if self._engine:
            self._engine.keep_running()
        for child in self.children:
            process, has_ended = child.process, child.has_ended
            if record := by_pid.get(process.pid):
                self._have_served.add(process)
                self.live += [record] * (not has_ended)
            if has_ended and process not in self._have_served:
                if isinstance(process.news, Choice):
                    raise OtherEngineError(process.news)
                if process.refusal:
                    raise StartError(process.refusal)
                raise CrashError(f"{child.name} {child.ending} before it was ready")
            child.keep_running()
        self._have_served &= {child.process for child in self.children}
        self._limit_loading()

    def _limit_loading(self) -> None:
        is_loading = len(self._have_served) < len(self.children)
        if self._engine:
            is_loading = self._engine.is_loading or (is_loading and self._engine.has_its_turn)
        elif self._settings.engine_url:
            is_loading = False  # It waits for an engine that somebody else starts.
        before, self._looked_at = self._looked_at, time.monotonic()
        pause = min(self._looked_at - before, MAX_LOOK_PAUSE)
        self._loading_seconds = self._loading_seconds + pause if is_loading else 0.0
        if self._loading_seconds > (limit := self._settings.load_timeout):
            late = f"has not loaded after {show_seconds(limit)} (--load-timeout)"
            raise LoadTimeoutError(f"{self.children[0].name} {late}")

    def stop(self) -> bool:
        """Go on with stopping them, and tell whether all have gone, so that the memory is free.

        The workers go first, and hand their jobs back.
        """
        self.live = []
        if self._kill_at is None:
            self._kill_at = time.monotonic() + STOP_TIMEOUT
            self._signal(signal.SIGTERM)
        elif time.monotonic() > self._kill_at:
            self._signal(signal.SIGKILL)
        if not all(child.has_ended for child in self.children):
            return False
        # One that ended while it loaded has left its mark.
        while self.children:
            child, name = self.children.pop(), self._names.pop()
            with contextlib.suppress(RedisAwayError):
                self._registry.mark_loading(name, 0, child.process.pid)
        return not self._engine or self._engine.stop()

    def _signal(self, number: int) -> None:
        for child in self.children:
            child.process.send_signal(number)


def run_for_good(
    settings: WorkerSettings,
    registry: Registry,
    should_stop: Callable[[], bool],
    on_ready: Callable[[], None],
) -> None:
    """Keep one outside engine's replica running. Raise StartError if it cannot start at all."""
    backoff, has_served = Backoff(), False
    with contextlib.closing(ForkServer(with_torch=False)) as server:
        while not should_stop():
            workers = Workers(settings, server, registry)
            backoff.started()
            try:
                while not should_stop():
                    with contextlib.suppress(RedisAwayError):
                        workers.keep_running(registry.workers())
                    if workers.are_serving and not has_served:
                        has_served = True
                        on_ready()
                    time.sleep(POLL_INTERVAL)
            except StartError as error:
                if not has_served:
                    raise
                backoff.ended(str(error))
            finally:
                while not workers.stop():
                    time.sleep(POLL_INTERVAL)
            while not (backoff.is_due or should_stop()):
                time.sleep(POLL_INTERVAL)


def _work(_: Tell, settings: WorkerSettings) -> Choice:
    from tokenspool.workers.main import run_worker

    configure_logging("worker", settings.log_level, settings.log_format)
    while True:
        try:
            return run_worker(settings, is_chosen=True)
        except StartError as error:
            # That is no fault of the model's, for which its jobs would fail.
            if not isinstance(error.__cause__, RedisAwayError | RedisFullError):
                raise
            log.warning("Waiting for Redis: %s", error)
            time.sleep(1)
