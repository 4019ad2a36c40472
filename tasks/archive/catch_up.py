"""A process that moves in an API process's place, for as long as much is waiting.

A busy event loop gives its mover no more time than any one request, which is too little.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

from tokenspool.tasks.config.settings import ApiSettings

# It ends when it has not been behind for this long.
IDLE_SECONDS = 30


def start(settings: ApiSettings, archive_id: str) -> subprocess.Popen[bytes]:
    names = ("redis_url", "database_url", "archive_after", "log_level", "log_format")
    given = {name: getattr(settings, name) for name in names}
    # Not on the command line, which would show the passwords.
    told = json.dumps([os.getpid(), archive_id, given]).encode()
    process = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE)
    assert process.stdin
    with suppress(OSError), process.stdin:
        process.stdin.write(told)
    return process


def main() -> None:
    from gevent import monkey

    monkey.patch_all()  # The limit on PostgreSQL's silence needs it.
    from tokenspool.tasks.archive.database import Database
    from tokenspool.tasks.archive.mover import Mover
    from tokenspool.tasks.config.logs import configure_logging
    from tokenspool.tasks.errors import RedisAwayError
    from tokenspool.tasks.redis.address import RedisAddress
    from tokenspool.tasks.redis.client import RedisClient

    parent, archive_id, given = json.load(sys.stdin)
    settings = ApiSettings(**given)
    configure_logging("mover", settings.log_level, settings.log_format)
    redis = RedisClient.to(RedisAddress.parse(settings.redis_url))
    mover = Mover(redis, Database(settings.database_url, archive_id), settings.archive_after)
    behind_at = time.monotonic()
    # The API process reports an outage, and goes on after it.
    with suppress(RedisAwayError, KeyboardInterrupt):
        while os.getppid() == parent and time.monotonic() < behind_at + IDLE_SECONDS:
            if mover.round():
                behind_at = time.monotonic()
            else:
                time.sleep(1)


if __name__ == "__main__":
    main()
