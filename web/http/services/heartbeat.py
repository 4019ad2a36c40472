"""What only this API process knows, told to Redis so that any process can show the total."""

import secrets
from collections import Counter

from tokenspool.tasks.jobs.presence import Presence
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.relay.relay import Relay

REPORT_EVERY = 1.0


class ApiHeartbeat:
    def __init__(self, redis: RedisClient, relay: Relay):
        self._redis = redis
        self._relay = relay
        self.id = secrets.token_hex(8)
        self._presence = Presence(redis, self.id)
        self._refusals: Counter[str] = Counter()

    def refused(self, status: int, code: str) -> None:
        self._refusals[f"{status} {code}"] += 1

    def report(self) -> None:
        refusals = [str(part) for pair in self._refusals.items() for part in pair]
        if not self._redis.run("monitoring/api_heartbeat", self.id, self._relay.readers, *refusals):
            self._presence.open()
            self._redis.run("monitoring/api_heartbeat", self.id, self._relay.readers)
