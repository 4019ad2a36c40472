"""What a joined machine may ask of the store: a worker's functions, and a few reads.

It writes no key itself. The functions run with the gateway's rights, so they may use any key, and
each makes only its own change. Redis's ACL cannot do that: a function has its caller's rights.
"""

from collections.abc import Sequence

from tokenspool.tasks.config.settings import MAX_LEASE
from tokenspool.tasks.redis.library import PREFIX, Library

FUNCTIONS = (
    "jobs/add_vectors",
    "jobs/append",
    "jobs/beat",
    "jobs/claim",
    "jobs/leave",
    "jobs/prompt_progress",
    "jobs/release",
    "jobs/stage",
    "models/catalog",
    "models/loading",
    "models/publish",
    "models/workers",
    "monitoring/readiness",
    "monitoring/trouble",
)
# A * ends a word, and stands for any text. Nothing lists keys, so only a claim names a job's.
COMMANDS = (
    "PING",
    f"SUBSCRIBE {PREFIX}present:*",
    f"BRPOP {PREFIX}queue:* *",
    f"HKEYS {PREFIX}running:*",
    f"XRANGE {PREFIX}log:* * + COUNT *",
    f"HGET {PREFIX}job:* vectors",
    f"HGET {PREFIX}model:* facts",
    f"HGET {PREFIX}image:* *",
    f"HMGET {PREFIX}image:* width height size",
)


class Rights:
    def __init__(self, library: Library):
        self._functions = {library.function(verb).encode() for verb in FUNCTIONS}
        self._commands = [each.encode().split() for each in COMMANDS]

    def allow(self, command: Sequence[bytes]) -> bool:
        match command:
            case [b"FCALL", function, b"0", lease_ms, *_]:
                # A longer lease would keep jobs from others after the machine is revoked.
                is_short = lease_ms.isdigit() and float(lease_ms) <= 1000 * MAX_LEASE
                return function in self._functions and is_short
        return any(
            len(words) == len(command) and all(map(_matches, words, command))
            for words in self._commands
        )


def _matches(word: bytes, given: bytes) -> bool:
    return given.startswith(word[:-1]) if word.endswith(b"*") else given == word
