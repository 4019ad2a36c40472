"""What a joined machine may ask of the store: a worker's functions, and a few reads.

It writes no key itself. The functions run with the gateway's rights, so they may use any key, and
each makes only its own change. Redis's ACL cannot do that: a function has its caller's rights.
"""

from collections.abc import Sequence

from tokenspool.tasks.config.settings import MAX_LEASE
from tokenspool.tasks.redis.library import PREFIX, Library
from tokenspool.tasks.sharing import forms

FUNCTIONS = {
    "jobs/add_vectors": forms.add_vectors,
    "jobs/append": forms.append,
    "jobs/beat": forms.beat,
    "jobs/claim": forms.claim,
    "jobs/leave": forms.leave,
    "jobs/prompt_progress": forms.prompt_progress,
    "jobs/release": forms.release,
    "jobs/stage": forms.stage,
    "models/catalog": forms.nothing,
    "models/loading": forms.loading,
    "models/publish": forms.publish,
    "models/workers": forms.nothing,
    "monitoring/readiness": forms.nothing,
    "monitoring/trouble": forms.trouble,
}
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
        self._verbs = {library.function(verb).encode(): verb for verb in FUNCTIONS}
        self._commands = [each.encode().split() for each in COMMANDS]

    def refusal(self, command: Sequence[bytes]) -> tuple[str, str] | None:
        """Return the code and message of the error, unless the command may reach Redis."""
        match command:
            # A longer lease would keep jobs from others after the machine is revoked.
            case [b"FCALL", function, b"0", lease_ms, *arguments] if (
                function in self._verbs
                and lease_ms.isdigit()
                and float(lease_ms) <= 1000 * MAX_LEASE
            ):
                return _check_form(self._verbs[function], forms.Arguments(arguments))
        for words in self._commands:
            if len(words) == len(command) and all(map(_matches, words, command)):
                return None
        what = " ".join(word[:80].decode(errors="replace") for word in command[:2])
        return "NOPERM", f"a joined machine may not run {what}"


def _check_form(verb: str, given: forms.Arguments) -> tuple[str, str] | None:
    try:
        FUNCTIONS[verb](given)
    except Exception:  # Whatever would fail a reader of the record.
        return "ERR", f"argument {given.taken} of {verb} is missing or malformed"
    return ("ERR", f"{verb} takes only {given.taken} arguments") if given.has_more else None


def _matches(word: bytes, given: bytes) -> bool:
    return given.startswith(word[:-1]) if word.endswith(b"*") else given == word
