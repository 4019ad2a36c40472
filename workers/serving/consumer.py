"""Running Celery's worker inside this process. Its one task fills the slots that are idle."""

import logging
import time
from collections.abc import Callable
from typing import Any

from celery import Celery

from tokenspool.errors import first_line
from tokenspool.tasks.redis.broker import TASK, queue_of

log = logging.getLogger(__name__)

RESTART_EVERY = 1.0


def consume(app: Celery, worker: str, fill: Callable[[int], None]) -> None:
    """Take this worker's messages for ever. While none come, its heartbeats find the jobs."""

    @app.task(name=TASK, shared=False)
    def generate(count: int) -> None:
        fill(count)

    app.set_current()  # for this thread, in which Celery looks the task up
    app.conf.task_queues = [queue_of(worker)]
    app.conf.task_default_queue = queue_of(worker).name
    controller: Any = app.WorkController
    alone = dict.fromkeys(("without_gossip", "without_heartbeat", "without_mingle"), True)
    while True:
        # Celery waits out an outage by itself, but stops at a refusal, as for a full disk.
        try:
            controller(hostname=worker, pool_cls="solo", **alone).start()
        except Exception as error:
            log.debug("Celery's worker has stopped: %s", first_line(error))
        time.sleep(RESTART_EVERY)
