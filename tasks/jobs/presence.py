"""A process's idle subscription, by which the reaper sees at once that a worker has ended.

The kernel closes a dead process's sockets, and Redis can count a channel's subscribers. An API
process has one too, as a witness that Redis has not closed them all. Nothing is ever published
here. A heartbeat learns from the store when the subscription is gone.
"""

import logging
from contextlib import suppress
from typing import Any

from redis import RedisError, ResponseError

from tokenspool.errors import first_line
from tokenspool.tasks.redis.client import RedisClient, key

log = logging.getLogger(__name__)


class Presence:
    def __init__(self, redis: RedisClient, process: str):
        self._pool = redis.pool
        self._channel = key("present", process)
        self._connection: Any = None
        self._was_refused = False

    def open(self) -> None:
        """Subscribe on a new connection. It never raises, since a lease lapses without it too."""
        self.close()
        with suppress(RedisError):
            self._connection = self._pool.get_connection()
            self._connection.send_command("SUBSCRIBE", self._channel)
            try:
                self._connection.read_response()
            except ResponseError as error:
                self._refused(error)

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.disconnect()
            self._pool.release(connection)

    def _refused(self, error: ResponseError) -> None:
        """Give the connection back as it is, so that asking at every beat opens no new one."""
        self._pool.release(self._connection)
        self._connection = None
        if not self._was_refused:
            log.warning(
                "A dead worker's jobs may wait for --lease, since this process cannot subscribe"
                " to %s: %s",
                self._channel,
                first_line(error),
            )
        self._was_refused = True
