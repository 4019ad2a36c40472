"""Moving what has ended from Redis to the database, in every API process."""

import logging
from collections.abc import Callable
from contextlib import suppress

from tokenspool.tasks.archive.binding import bind
from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.erasure import erase
from tokenspool.tasks.archive.moves import move_files, move_jobs
from tokenspool.tasks.archive.scrubber import Scrubber
from tokenspool.tasks.archive.usage import move_usage
from tokenspool.tasks.errors import DatabaseAwayError, RedisAwayError
from tokenspool.tasks.redis.client import RedisClient

log = logging.getLogger(__name__)

MOVE_EVERY = 1.0

# A move does a bounded piece of work, and returns whether more is waiting. It commits in the
# database before it deletes in Redis. It may be killed at any point, and runs in many processes.
# It is given --archive-after, in seconds.
Move = Callable[[RedisClient, Database, float], bool]
MOVES: list[Move] = [erase, move_jobs, move_files, move_usage]


class Mover:
    def __init__(self, redis: RedisClient, database: Database, after: float):
        self._redis, self._database, self._after = redis, database, after
        self._scrubber = Scrubber(database)
        self._is_behind = self._is_away = False
        self._has_begun = False

    def pause(self) -> float:
        return 0.001 if self._is_behind else MOVE_EVERY

    def look(self) -> None:
        """Do a round, and log each change in whether the database answers."""
        if not self._has_begun:  # A process does not wait for the database to start serving.
            self._has_begun = True
            return
        self._is_behind = False
        try:
            self._is_behind = self.round()
        except DatabaseAwayError as error:
            if not self._is_away:
                log.warning("Ended jobs stay in Redis for now: %s", error)
            self._is_away = True
        else:
            if self._is_away:
                log.info("The database answers again")
            self._is_away = False

    def round(self) -> bool:
        """Do each move once, and return whether more is waiting."""
        bind(self._redis, self._database)
        are_behind = [move(self._redis, self._database, self._after) for move in MOVES]
        return self._scrubber.look() or any(are_behind)

    def finish(self) -> None:
        """Leave no erased text behind, before the process stops."""
        with suppress(RedisAwayError):
            while erase(self._redis, self._database) or self._scrubber.look(at_once=True):
                pass
