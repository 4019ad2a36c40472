"""Keeping a whole deployment running: Redis, the API and the models."""

import contextlib
import http.client
import logging
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

from tokenspool.cli import REASON_FD_VARIABLE
from tokenspool.commands.server.keyless import check_keys, with_kept_key
from tokenspool.commands.server.processes import (
    command_line,
    listen,
    own_environment,
    start_process,
    url_of,
)
from tokenspool.commands.server.sharing import open_share
from tokenspool.commands.server.up.child import STOP_TIMEOUT, Child
from tokenspool.commands.server.up.config import ModelList
from tokenspool.commands.server.up.fork_server import ForkServer
from tokenspool.commands.server.up.models import ModelSupervisor
from tokenspool.commands.server.up.storage import OwnRedis, own_redis
from tokenspool.errors import CANNOT_START, ChildStartError, StartError
from tokenspool.options import to_environment
from tokenspool.tasks.archive.address import sqlite_url
from tokenspool.tasks.config.settings import ApiSettings, ProcessSettings
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.sharing.address import Place
from tokenspool.tasks.sharing.machines import Machines
from tokenspool.tasks.start import connect_to_serve

log = logging.getLogger(__name__)

MAX_FAILURES_BEFORE_READY = 4


class Supervisor:
    """Runs the API, the models and, if `api` names no Redis, one in the data folder, for a `with`.

    Children are restarted only within calls of its methods, from the main thread.
    """

    url: str  # of the API
    needs_key: bool
    registry: Registry
    models: ModelSupervisor

    def __init__(
        self,
        api: ApiSettings,
        models: ModelList,
        servers: dict[bool, ForkServer],
        *,
        redis_memory: int | None = None,
        share: Place | None = None,
        output: int | None = None,
    ):
        """Send the API's output to the file descriptor `output`, if given."""
        self._api_settings, self._list, self._servers = api, models, servers
        self._data_dir, self._redis_memory = models.data_dir, redis_memory
        self._output, self._share = output, share
        self._gateway: Child[subprocess.Popen[bytes]] | None = None
        self._storage: OwnRedis | None = None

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
            self._check_api_start()
            self.keep_running()
            if self.models.is_ready and self._api_is_ready():
                return True
            time.sleep(self.models.pause)
        return False

    def run_until(self, should_stop: Callable[[], bool]) -> None:
        while not should_stop():
            self.keep_running()
            time.sleep(self.models.pause)

    def keep_running(self) -> None:
        """Restart the children that have died, and load what is wanted, without waiting."""
        if self._storage:
            self._storage.keep_running()
        self._api.keep_running()
        if self._gateway:
            self._gateway.keep_running()
        self.models.keep_running()

    def _start(self) -> None:
        api = with_kept_key(self._api_settings)
        listener = self._stack.enter_context(listen(api.host, api.port))
        self.url = url_of(listener)
        if not api.redis_url:
            folder = self._data_dir / "redis"
            self._storage = self._stack.enter_context(own_redis(folder, self._redis_memory))
            api = replace(
                api,
                redis_url=self._storage.url,
                database_url=api.database_url or sqlite_url(self._data_dir / "archive/archive.db"),
                redis_disk=api.redis_disk or str(folder),
                locked_file=api.locked_file or str(self._data_dir / "locked"),
            )
        redis = connect_to_serve(api)
        self._stack.callback(redis.pool.disconnect)
        self.registry, self.needs_key = Registry(redis), check_keys(api, redis)
        if self._storage:
            log.info("Redis is at %s", api.redis_url)
        # Its workers stop with it, so there is little for the API to wait for.
        self._start_api(replace(api, grace=0.5), listener)
        if self._share:
            self._start_gateway(api, self._share)
        self.models = ModelSupervisor(self._list.on_redis(api.redis_url), redis, self._servers)
        self._stack.callback(self.models.close)

    def _start_api(self, settings: ApiSettings, listener: socket.socket) -> None:
        # An API that cannot start writes the reason to this file.
        self._reason = self._stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        variables = to_environment(settings) | {REASON_FD_VARIABLE: str(self._reason.fileno())}
        launch = partial(
            start_process,
            [*command_line("api"), f"--listen-fd={listener.fileno()}"],
            env=own_environment() | variables,
            pass_fds=[self._reason.fileno(), listener.fileno()],
            stdout=self._output,
            stderr=self._output,
        )
        self._api = Child("The API", launch)
        self._stack.callback(self._api.stop, STOP_TIMEOUT)

    def _start_gateway(self, api: ApiSettings, place: Place) -> None:
        listener = self._stack.enter_context(open_share(place, Machines(self._data_dir)))
        options = [f"--share={place}", f"--data-dir={self._data_dir}"]
        settings = ProcessSettings(api.redis_url, api.log_level, api.log_format)
        launch = partial(
            start_process,
            [*command_line("gateway"), *options, f"--listen-fd={listener.fileno()}"],
            env=own_environment() | to_environment(settings),
            pass_fds=[listener.fileno()],
        )
        self._gateway = Child("The gateway", launch)
        self._stack.callback(self._gateway.stop, STOP_TIMEOUT)

    def _check_api_start(self) -> None:
        if self._api.failures >= MAX_FAILURES_BEFORE_READY:
            raise StartError("The API keeps failing before it is ready")
        if self._api.process.poll() == CANNOT_START:
            self._reason.seek(0)
            raise ChildStartError(self._reason.read().decode() or f"The API {self._api.ending}")

    def _api_is_ready(self) -> bool:
        api = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=1)
        with contextlib.closing(api), contextlib.suppress(OSError, http.client.HTTPException):
            api.request("GET", "/ready")
            answer = api.getresponse()
            # A full store has started too: it serves results, and the API's log says what to do.
            return answer.status == 200 or b'"redis_full"' in answer.read()
        return False
