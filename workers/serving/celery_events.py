"""The thread of `--celery-events`: it sends Celery's events, and takes its remote commands.

It has its own connection and shares nothing with the consumer, so no command or failure of it
can stop a job.
"""

import logging
import platform
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from celery import Celery

from tokenspool import __version__
from tokenspool.errors import first_line
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.leases import Leases
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.broker import TASK, celery_url, create_celery
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.celery_commands import ReadOnlyNode, WorkerState
from tokenspool.workers.serving.slots import Slots
from tokenspool.workers.serving.source import TokenSource

log = logging.getLogger(__name__)

HEARTBEAT_EVERY = 2.0
SEND_EVERY = 0.1
RECONNECT_EVERY = 1.0
# Beyond this many in an outage, the oldest are dropped.
MAX_UNSENT_CHANGES = 10_000


class Change(NamedTuple):
    """An attempt's start, or its end after `runtime` seconds."""

    job_id: str
    attempt: int
    runtime: float | None = None


class CeleryEvents:
    def __init__(self, app: Celery, store: Store, state: WorkerState):
        self._app: Any = app
        self._store = store
        self._state = state
        self._unsent: deque[Change] = deque(maxlen=MAX_UNSENT_CHANGES)
        self._is_failing = False

    def started(self, attempt: Attempt) -> None:
        self._state.running[attempt] = time.time()
        self._state.total += 1
        self._unsent.append(Change(attempt.claim.job_id, attempt.claim.attempt))

    def ended(self, attempt: Attempt) -> None:
        runtime = time.time() - self._state.running.pop(attempt)
        self._unsent.append(Change(attempt.claim.job_id, attempt.claim.attempt, runtime))

    def run(self) -> None:
        while True:
            # Without our key prefix, which Celery's tools cannot be given on a command line.
            connection = self._app.connection_for_write(transport_options={"global_keyprefix": ""})
            try:
                self._serve(connection)
            except Exception as error:
                if not self._is_failing:
                    log.warning("Celery's tools cannot see this worker: %s", first_line(error))
                self._is_failing = True
            with suppress(Exception):
                connection.release()
            time.sleep(RECONNECT_EVERY)

    def _serve(self, connection: Any) -> None:
        channel = connection.default_channel
        ReadOnlyNode(self._state, channel, self._app.clock).listen()
        events = self._app.events.Dispatcher(
            connection, self._state.name, channel=channel, buffer_while_offline=False
        )
        kind, beat_at = "worker-online", 0.0
        while True:
            with suppress(TimeoutError):
                connection.drain_events(timeout=SEND_EVERY)
            if time.monotonic() >= beat_at:
                # A ping on the subscription, whose loss nothing else would show.
                connection.transport.cycle.maybe_check_subclient_health()
                events.send(kind, **self._vitals())
                kind, beat_at = "worker-heartbeat", time.monotonic() + HEARTBEAT_EVERY
                if self._is_failing:
                    log.info("Celery's tools can see this worker again")
                    self._is_failing = False
            for _ in range(len(self._unsent)):
                self._send(events, self._unsent[0])
                self._unsent.popleft()

    def _vitals(self) -> dict[str, Any]:
        return {
            "freq": HEARTBEAT_EVERY,
            "active": len(self._state.running),
            "processed": self._state.total,
            "loadavg": [round(load, 2) for load in psutil.getloadavg()],
            "sw_ident": "tokenspool",
            "sw_ver": __version__,
            "sw_sys": platform.system(),
        }

    def _send(self, events: Any, change: Change) -> None:
        job_id = change.job_id
        if change.runtime is None:
            shown = {"args": repr([job_id]), "kwargs": repr({"model": self._state.model})}
            events.send(
                "task-received", uuid=job_id, name=TASK, retries=change.attempt - 1, **shown
            )
            events.send("task-started", uuid=job_id)
            return
        # The store knows the end: a slot learns only that its lease is gone. Of a job that
        # already runs again, its new worker tells.
        [progress] = self._store.progress([job_id])
        match progress.status if progress else "cancelled":
            case "completed":
                events.send("task-succeeded", uuid=job_id, result=None, runtime=change.runtime)
            case "failed":
                why = f"See `tokenspool status {job_id}`."
                events.send("task-failed", uuid=job_id, exception=why, traceback="")
            case "cancelled":
                events.send("task-revoked", uuid=job_id, terminated=True, expired=False)
            case "queued":
                why = "The job went back to the queue, and goes on from its log."
                events.send("task-retried", uuid=job_id, exception=why, traceback="")


def start_celery_events(
    settings: WorkerSettings, source: TokenSource, slots: Slots, store: Store, leases: Leases
) -> None:
    address = RedisAddress.parse(settings.redis_url)
    name = f"tokenspool@{leases.worker}"
    state = WorkerState(name, source.model.name.id, source.slots, leases.worker, address.shown)
    events = CeleryEvents(create_celery(address), store, state)
    slots.on_start, slots.on_end = events.started, events.ended
    threading.Thread(target=events.run, name="celery events", daemon=True).start()
    log.info("Celery's tools see this worker as %s, on the broker %s", name, celery_url(address))
