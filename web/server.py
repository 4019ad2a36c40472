"""Serving the application with gunicorn and gevent."""

import gc
import logging
import os
import re
import socket
import time
from typing import Any

import gevent
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from gunicorn.glogging import Logger
from gunicorn.workers.ggevent import GeventWorker

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.open_files import allow_files

log = logging.getLogger(__name__)

# Beyond the readers' own, so that a full process still answers, if only with a 429.
SPARE_CONNECTIONS = 2000
# gunicorn's parent looks at its child each second. After a longer gap, it was frozen itself.
MAX_SECONDS_BETWEEN_LOOKS = 5
# The garbage collector's first threshold, which is above the objects of a few hundred open
# requests. With Python's 700, it would walk those again and again.
YOUNG = 20_000
_, MIDDLE, DEFAULT_FULL = gc.get_threshold()
READERS_PER_COLLECTION = 10
# What a stopping process spends on dropping erased text from the archive. The next does the rest.
ERASING_SECONDS = 1


class OurLogger(Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        """Send gunicorn's lines through our handler.

        There is no access log, as URLs may hold tokens.
        """
        self.error_log.propagate = True
        self.error_log.addFilter(_is_server_fault)
        self.error_log.addFilter(_leave_out_secrets)

    def access(self, *arguments: Any) -> None:
        pass


class Worker(GeventWorker):  # type: ignore[misc]
    """Stops as soon as its requests are done. gunicorn's own also waits for idle connections."""

    requests = 0

    def handle_request(self, *arguments: Any) -> None:
        self.requests += 1
        try:
            super().handle_request(*arguments)
        finally:
            self.requests -= 1

    def handle_exit(self, *arguments: Any) -> None:
        super().handle_exit(*arguments)
        gevent.get_hub().loop.run_callback_threadsafe(gevent.spawn, self._stop)

    def _stop(self) -> None:
        if application := getattr(self, "wsgi", None):
            services = application.extensions["tokenspool"]
            services.relay.close()
            deadline = time.monotonic() + services.settings.grace
            while self.requests and time.monotonic() < deadline:
                gevent.sleep(0.02)
            if services.tracer:
                services.tracer.flush()
            if services.mover:
                gevent.spawn(services.mover.finish).join(ERASING_SECONDS)
        os._exit(0)


class Parent(Arbiter):  # type: ignore[misc]
    """Kills a child that hangs, but not one that was frozen with it, as in a paused container."""

    _looked_at = _woke_at = 0.0

    def murder_workers(self) -> None:
        now = time.monotonic()
        if now - self._looked_at > MAX_SECONDS_BETWEEN_LOOKS:
            self._woke_at = now
        self._looked_at = now
        if now - self._woke_at > self.timeout:
            super().murder_workers()


class Server(BaseApplication):  # type: ignore[misc]
    def __init__(
        self, settings: ApiSettings, archive_id: str, listener: socket.socket, after_fork: Any
    ):
        self._settings, self._archive_id = settings, archive_id
        self._options = {
            "bind": f"fd://{listener.detach()}",
            "workers": settings.api_processes or 1,
            "worker_class": Worker,
            "logger_class": OurLogger,
            "worker_connections": settings.max_readers + SPARE_CONNECTIONS,
            # Longer than proxies and clients keep an idle connection, so they close it first.
            "keepalive": 75,
            "graceful_timeout": int(settings.grace) + 2,
            "control_socket_disable": True,
            "post_fork": lambda arbiter, worker: after_fork(),
        }
        super().__init__()

    def run(self) -> None:
        Parent(self).run()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        """Start the services and build the application, in gunicorn's child.

        Importing here keeps the parent small.
        """
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from tokenspool.tasks.periodic import repeat
        from tokenspool.web.app import create_app
        from tokenspool.web.batches.feeder import Feeder
        from tokenspool.web.http.services import Services
        from tokenspool.web.relay.webhooks.sender import WebhookSender

        services = Services(self._settings, self._archive_id)
        services.start()
        Feeder(services).start()
        WebhookSender(services.redis, self._settings).start()
        application = create_app(services)
        # What was imported stays for good. A full collection over it would stall every stream.
        gc.freeze()
        repeat(lambda: space_collections(services.relay.readers), every=1)
        return application


def allow_open_files(settings: ApiSettings) -> None:
    if (limit := allow_files(settings.max_readers + 2 * SPARE_CONNECTIONS)) < settings.max_readers:
        log.warning("Only %d files may be open, fewer than --max-readers; raise ulimit -n", limit)


def space_collections(readers: int) -> None:
    """Make full garbage collections rarer as the number of readers grows.

    A full one walks every stream's objects, which takes 0.3 s for 5,000, and finds few to free. The
    garbage that can gather meanwhile stays in proportion to the streams' own memory.
    """
    gc.set_threshold(YOUNG, MIDDLE, max(DEFAULT_FULL, readers // READERS_PER_COLLECTION))


def _is_server_fault(record: logging.LogRecord) -> bool:
    """Drop the record of a client that went silent, which is no fault of the server."""
    return not (record.exc_info and isinstance(record.exc_info[1], TimeoutError))


def _leave_out_secrets(record: logging.LogRecord) -> bool:
    """Cut a record off before a query or a quoted request, which may hold a token or a key."""
    if "request" in (message := record.getMessage()):
        record.msg, record.args = re.split("[?'\"]", message)[0], ()
    return True
