"""Every process offers to reap, and the store lets one do each round."""

from collections.abc import Callable

from tokenspool.tasks.periodic import repeat
from tokenspool.tasks.redis.broker import Dispatcher, Messages
from tokenspool.tasks.redis.client import RedisClient

OFFER_EVERY = 0.25
# All workers together offer to reap at most this often. API processes are few, and not slowed.
WORKER_OFFERS_PER_SECOND = 20
MAX_PAUSE = 5.0
# A call moves few jobs, so that Redis serves others in between. The next round does the rest.
MAX_CALLS_PER_STEP = 40


class Reaper:
    def __init__(self, redis: RedisClient, send: Callable[[Messages], None]):
        self._redis = redis
        self._send = send
        self._rivals, self._until_lapse = 0, OFFER_EVERY

    def api_pause(self) -> float:
        return min(OFFER_EVERY, self._until_lapse)

    def worker_pause(self) -> float:
        usual = max(OFFER_EVERY, self._rivals / WORKER_OFFERS_PER_SECOND)
        return min(MAX_PAUSE, usual, self._until_lapse)

    def offer(self) -> None:
        """Do the steps of a round that are due, unless another process has just begun one."""
        self._rivals, was_away, due, lapses_in_ms = self._redis.run("jobs/watch")
        self._until_lapse = lapses_in_ms / 1000
        for step in due:
            self._run(step, was_away)

    def _run(self, step: str, was_away: int) -> None:
        for _ in range(MAX_CALLS_PER_STEP):
            messages, has_more = self._redis.run(f"jobs/{step}", was_away)
            self._send(messages)  # Workers start on these while the rest is requeued.
            if not has_more:
                break


def start_reaper(redis: RedisClient, dispatcher: Dispatcher, in_worker: bool = False) -> None:
    """Reap for as long as the process lives."""
    reaper = Reaper(redis, dispatcher.send)
    pause = reaper.worker_pause if in_worker else reaper.api_pause
    repeat(reaper.offer, pause, pause_after_error=1)
