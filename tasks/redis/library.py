"""The store's Lua files, joined into one library of Redis functions.

Each file is a function, named SUBJECT/VERB, except the shared ones. A function may write even when
Redis is at its memory limit, unless its file has a line `-- flags: ...` that says otherwise.
"""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

PREFIX = "tokenspool:"
FORMAT = 3
BUCKETS_MS = (5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 120_000, 600_000)
SUBJECTS = Path(__file__).parent.parent
# What every function can use, in this order.
SHARED = (
    "redis/prelude",
    "archive/prelude",
    "models/offers",
    "models/supervisors",
    "keys/storage",
    "keys/usage",
    "images/holders",
    "jobs/lanes",
    "jobs/affinity",
    "jobs/dispatch",
    "jobs/transitions",
    "jobs/calls",
    "batches/prelude",
    "monitoring/prelude",
    "webhooks/prelude",
)
FLAGS = re.compile(r"^-- flags:(.*)", re.MULTILINE)
# While Redis loads a library, not even `string` is there. So the first call builds the functions.
LIBRARY = """#!lua name=%(name)s
local run
local function build()
%(body)s
return call_verb
end
local function register(verb, name, flags)
  redis.register_function{function_name = name, flags = flags, callback = function(_, arguments)
    run = run or build()
    return run(verb, arguments)
  end}
end
%(registrations)s
"""


class Library(NamedTuple):
    name: str  # It has a digest of the code, so that two releases can share a Redis.
    code: str

    def function(self, verb: str) -> str:
        return _function(self.name, verb)


def build_library(clock: str = "redis.call('TIME')") -> Library:
    files = {f"{each.parts[-3]}/{each.stem}": each for each in SUBJECTS.glob("*/lua/*.lua")}
    shared = [files.pop(name).read_text() for name in SHARED]
    verbs = {verb: files[verb].read_text() for verb in sorted(files)}
    buckets = ", ".join(map(str, BUCKETS_MS))
    parts = [
        f"local PREFIX, FORMAT, BUCKETS_MS = '{PREFIX}', {FORMAT}, {{{buckets}}}",
        f"local function read_clock() return {clock} end",
        *shared,
        *(f"verbs['{verb}'] = function()\n{code}end" for verb, code in verbs.items()),
    ]
    body = "\n".join(parts)
    name = f"tokenspool_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    registrations = "\n".join(
        f"register('{verb}', '{_function(name, verb)}', {{{_flags(code)}}})"
        for verb, code in verbs.items()
    )
    return Library(name, LIBRARY % {"name": name, "body": body, "registrations": registrations})


def _function(library: str, verb: str) -> str:
    return f"{library}_{verb.replace('/', '_')}"


def _flags(code: str) -> str:
    named = found[1].split() if (found := FLAGS.search(code)) else ["allow-oom"]
    return ", ".join(f"'{flag}'" for flag in named if flag != "none")
