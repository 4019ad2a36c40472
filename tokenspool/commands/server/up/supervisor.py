"""Keeping a whole deployment running: Redis, the workers and the API, started in that order."""

import contextlib
import http.client
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenspool.commands.server.keyless import check_keys, with_kept_key
from tokenspool.commands.server.processes import listen, url_of
from tokenspool.commands.server.up.storage import OwnRedis, own_redis
from tokenspool.commands.server.up.workers import WorkerSupervisor
from tokenspool.tasks.config.settings import ApiSettings, WorkerSettings

log = logging.getLogger(__name__)


class Supervisor(WorkerSupervisor):
    """Also runs the API and, if `api` names no Redis, one in `data_dir`."""

    url: str  # of the API
    needs_key: bool

    def __init__(
        self,
        api: ApiSettings,
        workers: Sequence[WorkerSettings],
        data_dir: Path,
        *,
        redis_memory: int | None = None,
        output: int | None = None,
    ):
        super().__init__(workers, output=output)
        self._api_settings, self._data_dir, self._redis_memory = api, data_dir, redis_memory
        self._storage: OwnRedis | None = None

    def keep_running(self) -> None:
        if self._storage:
            self._storage.keep_running()
        super().keep_running()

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
                redis_disk=api.redis_disk or str(folder),
                locked_file=api.locked_file or str(self._data_dir / "locked"),
            )
        self.needs_key = check_keys(api, self._connect(api))
        if self._storage:
            log.info("Redis is at %s", api.redis_url)
        self._start_workers(api.redis_url)
        # Its workers stop with it, so there is little for the API to wait for.
        self._spawn("The API", "api", replace(api, grace=0.5), listener)

    def _is_ready(self) -> bool:
        return super()._is_ready() and self._api_is_ready()

    def _api_is_ready(self) -> bool:
        api = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=1)
        with contextlib.closing(api), contextlib.suppress(OSError, http.client.HTTPException):
            api.request("GET", "/ready")
            answer = api.getresponse()
            # A full store has started too: it serves results, and the API's log says what to do.
            return answer.status == 200 or b'"redis_full"' in answer.read()
        return False
