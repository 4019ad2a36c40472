"""The heartbeat's thread: it renews the leases, and hears of jobs that have gone or that wait."""

import logging
import os
import socket
import time

import psutil

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.leases import Leases
from tokenspool.tasks.jobs.presence import Presence
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.workers.serving.prompts import PromptReporter
from tokenspool.workers.serving.readiness import WorkerReadiness
from tokenspool.workers.serving.slots import Slots
from tokenspool.workers.serving.source import TokenSource

log = logging.getLogger(__name__)

RETRY_EVERY = 0.2


class Heartbeat:
    def __init__(
        self,
        source: TokenSource,
        slots: Slots,
        leases: Leases,
        redis: RedisClient,
        readiness: WorkerReadiness,
    ):
        self._source = source
        self._slots = slots
        self._leases = leases
        self._redis = redis
        self._presence = Presence(redis, leases.worker)
        self._readiness = readiness
        self._prompts = PromptReporter(source, leases)
        self._process = psutil.Process()
        self._constant = {
            "model": source.model.name.id,
            "concurrency": source.slots,
            "context_length": source.offer.context_length,
            "engine": source.offer.engine,
            "abilities": source.offer.abilities,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started_at": round(time.time(), 3),
        }
        self._outage = ""
        self.stopped = False

    def publish(self) -> None:
        """Store the model and this worker's offer: at the start, and if Redis has lost them."""
        Registry(self._redis).publish(self._source.model, self._source.offer)

    def run(self) -> None:
        self._presence.open()
        while True:
            pause = RETRY_EVERY
            try:
                if not self.stopped:
                    pause = self._beat()
                    self._readiness.look(pause)
            except RedisAwayError as error:
                if error.reason != self._outage:
                    log.warning("Jobs go on, and their tokens wait here: %s", error)
                self._outage = error.reason
            time.sleep(pause)

    def _beat(self) -> float:
        """Beat once, and return the pause until the next."""
        attempts = dict(self._slots.attempts)
        capacity = self._slots.capacity if self._readiness.is_ready else 0
        memory = {"memory_bytes": self._process.memory_info().rss}
        report = self._constant | memory | self._source.report()
        beat = self._leases.beat(
            capacity, self._slots.free, report, attempts, self._slots.low_slots
        )
        if self._outage:
            log.info("Redis is back")
            self._outage = ""
        if capacity and not beat.has_model:
            self.publish()
        self._slots.end([attempts[lease] for lease in beat.lost])
        self._slots.release_unknown(beat.unknown)
        if beat.may_claim:
            self._slots.look_for_jobs()
        if not beat.is_present:
            self._presence.open()
        self._prompts.report()
        return beat.pause
