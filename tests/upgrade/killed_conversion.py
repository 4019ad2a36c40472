"""Convert the store at a URL, with `kill -9` after each slice that a process can get to.

It prints how many processes were killed.
"""

import os
import signal
import sys

from tokenspool.tasks.conversions import steps
from tokenspool.tasks.conversions.convert import STORE, convert_store
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.client import RedisClient, key


class Doomed(RedisClient):
    calls_left = 0

    def run(self, verb, *arguments):
        answer = super().run(verb, *arguments)
        self.calls_left -= 1
        if not self.calls_left:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer


def convert_for(url, calls):
    """Return whether the process came to the conversion's end."""
    if not (child := os.fork()):
        redis = Doomed.to(RedisAddress.parse(url))
        redis.calls_left = calls
        convert_store(redis)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return not status


def main(url):
    steps.JOBS_PER_SLICE = 7
    redis, kills, calls, reached = RedisClient.to(RedisAddress.parse(url)), 0, 2, None
    while not convert_for(url, calls):
        before, reached = reached, redis.call("HGET", STORE, "conversion")
        kills, calls = kills + 1, calls + 1 if reached == before else 2
        if kills > 1:  # One process waits for the dead one's lock to lapse.
            redis.call("DEL", key("conversion_lock"))
    print(kills)


if __name__ == "__main__":
    main(sys.argv[1])
