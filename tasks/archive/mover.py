"""Moving what has ended from Redis to the database, in every API process."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import Popen

from tokenspool.tasks.archive import catch_up
from tokenspool.tasks.archive.binding import bind
from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.erasure import erase
from tokenspool.tasks.archive.moves import move_files, move_jobs
from tokenspool.tasks.archive.scrubber import Scrubber
from tokenspool.tasks.archive.usage import move_usage
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.errors import DatabaseAwayError, RedisAwayError
from tokenspool.tasks.redis.client import RedisClient

log = logging.getLogger(__name__)

MOVE_EVERY = 1.0
# From so many jobs that are due, a process of its own moves them.
MANY_JOBS = 50
SECONDS_BETWEEN_OTHERS = 5

# A move does a bounded piece of work, and returns whether more is waiting. It commits in the
# database before it deletes in Redis. It may be killed at any point, and runs in many processes.
# It is given --archive-after, in seconds.
Move = Callable[[RedisClient, Database, float], bool]
MOVES: list[Move] = [move_jobs, move_files, move_usage]


class Mover:
    def __init__(self, redis: RedisClient, database: Database, after: float):
        self._redis, self._database, self._after = redis, database, after
        self._scrubber = Scrubber(database)

    def round(self) -> bool:
        """Do each move once, and return whether more is waiting."""
        bind(self._redis, self._database)
        # These come first, since they work where a full disk or a full Redis stops a move.
        are_behind = [erase(self._redis, self._database), self._scrubber.look()]
        are_behind += [move(self._redis, self._database, self._after) for move in MOVES]
        return any(are_behind)

    def finish(self) -> None:
        """Leave no erased text behind, before the process stops."""
        with suppress(RedisAwayError):
            while erase(self._redis, self._database) or self._scrubber.look(at_once=True):
                pass


class ApiMover(Mover):
    """Does its rounds between an API process's requests, or has another process do them."""

    def __init__(self, redis: RedisClient, database: Database, settings: ApiSettings):
        super().__init__(redis, database, settings.archive_after)
        self._settings = settings
        self._other: Popen[bytes] | None = None
        self._other_at = 0.0  # when another may be started
        self._is_behind = self._is_away = self._has_begun = False

    def pause(self) -> float:
        return 0.001 if self._is_behind else MOVE_EVERY

    def look(self) -> None:
        """Do a round, and log each change in whether the database answers."""
        # A process does not wait for the database to start serving.
        has_begun, self._has_begun, self._is_behind = self._has_begun, True, False
        if not has_begun or self._is_left_to_another():
            return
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

    def finish(self) -> None:
        if self._other:
            self._other.kill()
        super().finish()

    def _is_left_to_another(self) -> bool:
        if self._other and self._other.poll() is None:
            return True
        if self._other:  # It may have failed, so the rounds are done here for a while.
            self._other, self._other_at = None, time.monotonic() + SECONDS_BETWEEN_OTHERS
        if self._is_away or time.monotonic() < self._other_at:
            return False
        if self._redis.run("archive/waiting", round(self._after * 1000)) >= MANY_JOBS:
            self._other = catch_up.start(self._settings, self._database.id)
        return bool(self._other)
