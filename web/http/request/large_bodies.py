"""Limits on the large bodies that one API key has in this process's memory at a time."""

from collections import Counter, defaultdict

from flask import g
from gevent.lock import Semaphore

from tokenspool.web.http.request.errors import ApiError

LARGE_BYTES = 2**20
MAX_BYTES_PER_KEY = 128 * 2**20
MANY_VALUES = 20_000

_held = Counter[str]()
_turns: defaultdict[str, Semaphore] = defaultdict(Semaphore)


def hold(size: int) -> bool:
    """Count this request's body at its size so far, or not at all if that is over the limit."""
    if size <= LARGE_BYTES:
        return True
    release()
    if _held[owner := _owner()] + size > MAX_BYTES_PER_KEY:
        return False
    _held[owner] += size
    g.large_body = owner, size
    return True


def wait_for_turn(raw: bytes) -> None:
    """Let a key have one body of many values parsed at a time: it takes 25 times its size."""
    if raw.count(b",") > MANY_VALUES:
        (turn := _turns[_owner()]).acquire()
        g.large_body_turn = turn


def release() -> None:
    """Stop counting this request's body, once its view has returned."""
    if counted := g.pop("large_body", None):
        _held[counted[0]] -= counted[1]
    if turn := g.pop("large_body_turn", None):
        turn.release()


def _owner() -> str:
    return str(g.caller.owner) if "caller" in g else ""


def refusal() -> ApiError:
    message = (
        f"This API key's open requests of over {LARGE_BYTES:,} bytes may have"
        f" {MAX_BYTES_PER_KEY:,} bytes in all. Try again when some are answered."
    )
    return ApiError(429, "too_many_large_requests", message)
