"""Whether this worker can take jobs, told to its log and to Redis with the cause."""

import logging
from collections.abc import Callable

from tokenspool.errors import StartError
from tokenspool.tasks.monitoring.readiness import Trouble, TroubleReporter
from tokenspool.tasks.redis.client import RedisClient

log = logging.getLogger(__name__)

JOB_VERBS = ("jobs/claim", "jobs/stage", "jobs/append", "jobs/add_vectors")
# A call that failed is tried again within this time, unless its job is gone.
MAX_RETRY_SECONDS = 5
MAX_FAILING_SECONDS = 10
MAX_HOLDING_SECONDS = 60


class WorkerReadiness:
    """Notices claims and appends that keep failing while the heartbeat gets through."""

    def __init__(
        self,
        redis: RedisClient,
        engine_trouble: Callable[[], Trouble | None],
        reporter: TroubleReporter,
    ):
        """An outside engine's source gives up its slots, and logs why, by itself."""
        self._redis, self._engine_trouble, self._reporter = redis, engine_trouble, reporter
        self._failing = 0.0
        self.is_ready = True

    def look(self, seconds: float) -> None:
        """Count the `seconds` since the last heartbeat, so that an outage or a freeze does not.

        Raise in the end, so that the jobs go to a worker that can write their tokens.
        """
        errors = (self._redis.recent_failure(each, MAX_RETRY_SECONDS) for each in JOB_VERBS)
        error = next(filter(None, errors), "")
        self._failing = self._failing + seconds if error else 0.0
        if self._failing >= MAX_HOLDING_SECONDS:
            raise StartError(f"its writes have failed for {MAX_HOLDING_SECONDS} s: {error}")
        was_ready, self.is_ready = self.is_ready, self._failing < MAX_FAILING_SECONDS
        trouble = None if self.is_ready else Trouble("its writes to Redis fail", error)
        if trouble and was_ready:
            log.warning("Not ready, since %s: %s", *trouble)
        elif self.is_ready and not was_ready:
            log.info("Ready again")
        self._reporter.report(trouble or self._engine_trouble())
