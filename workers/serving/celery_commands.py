"""A worker's answers to Celery's remote commands. It has only those that change nothing."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kombu import Exchange, Producer
from kombu.pidbox import Mailbox, Node

from tokenspool.tasks.redis.broker import TASK, queue_of
from tokenspool.tasks.redis.library import PREFIX
from tokenspool.workers.serving.attempt import Attempt

log = logging.getLogger(__name__)

REFUSAL = (
    "A tokenspool worker only answers questions. To end a job, use `tokenspool cancel`;"
    " to stop the worker, send it SIGTERM."
)


@dataclass
class WorkerState:
    """What Celery's tools are told of a worker. Each attempt is a task, with its job's id."""

    name: str
    model: str
    slots: int
    worker: str
    redis: str  # without the password
    started_at: float = field(default_factory=time.time)
    running: dict[Attempt, float] = field(default_factory=dict)  # with when each started
    total: int = 0

    @property
    def queue(self) -> str:
        """The list's whole key, by which Flower looks up its length."""
        return PREFIX + queue_of(self.worker).name

    def active(self) -> list[dict[str, Any]]:
        return [
            {
                "id": attempt.claim.job_id,
                "name": TASK,
                "type": TASK,
                "args": [attempt.claim.job_id],
                "kwargs": {"model": self.model, "attempt": attempt.claim.attempt},
                "hostname": self.name,
                "time_start": started_at,
                "acknowledged": True,
                "delivery_info": {"exchange": "", "routing_key": self.queue},
                "worker_pid": os.getpid(),
            }
            for attempt, started_at in self.running.copy().items()
        ]

    def stats(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "uptime": round(time.time() - self.started_at),
            "total": {TASK: self.total},
            "pool": {"implementation": "tokenspool", "max-concurrency": self.slots},
            "prefetch_count": self.slots,
            "broker": {"transport": "redis", "hostname": self.redis},
        }


ANSWERS: dict[str, Callable[[WorkerState, dict[str, Any]], object]] = {
    "ping": lambda *_: {"ok": "pong"},
    "active": lambda state, _: state.active(),
    "query_task": lambda state, arguments: {
        task["id"]: ["active", task] for task in state.active() if task["id"] in arguments["ids"]
    },
    "stats": lambda state, _: state.stats(),
    "conf": lambda state, _: {"model": state.model, "worker_concurrency": state.slots},
    "registered": lambda *_: [TASK],
    "active_queues": lambda state, _: [
        {"name": state.queue, "routing_key": state.queue, "exchange": {"name": ""}}
        | {"exclusive": False, "durable": True, "no_ack": False, "auto_delete": False}
        | dict.fromkeys(("alias", "queue_arguments", "binding_arguments"))
    ],
    # Jobs wait in the store, never in a worker.
    "reserved": lambda *_: [],
    "scheduled": lambda *_: [],
    "revoked": lambda *_: [],
    # Flower sends it every few seconds.
    "enable_events": lambda *_: {"ok": "task events already enabled"},
}


class ReadOnlyNode(Node):
    """A member of Celery's control mailbox that has no way to reach the consumer or the pool."""

    def __init__(self, state: WorkerState, channel: Any, clock: Any):
        mailbox = Mailbox("celery", type="fanout", clock=clock, accept=["json"])
        super().__init__(state.name, channel=channel, mailbox=mailbox)
        self._state, self._channel, self._clock = state, channel, clock

    def handle(self, method: str, arguments: dict[str, Any] | None = None) -> Any:
        if answer := ANSWERS.get(method):
            return answer(self._state, arguments or {})
        # Not a warning: an app that shares this Redis broadcasts each revoke of its own.
        log.debug("Celery's command %.100r was refused", method)
        return {"error": REFUSAL}

    def reply(self, data: Any, exchange: Any, routing_key: str, ticket: Any, **_: Any) -> None:
        """Reply once. Kombu's retry would reconnect, and leave the subscription behind."""
        target = Exchange(exchange, type="direct", durable=False)
        headers = {"ticket": ticket, "clock": self._clock.forward()}
        Producer(self._channel, target).publish(data, routing_key, headers=headers)
