"""Chunked responses, in any dialect."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from flask import Response, request

from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.hangup import Hangup
from tokenspool.web.http.services import services
from tokenspool.web.relay.cursor import Updates
from tokenspool.web.relay.shortcut import Shortcut, ShowTokens

SSE = "text/event-stream; charset=utf-8"
# nginx buffers a response unless told not to.
UNBUFFERED = {"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}
# Beyond --max-readers, for keys that have few, so that no key can shut the others out.
SPARE_READERS = 500
SPARE_READERS_PER_KEY = 25


class Stream(Response):
    """A response that is sent as it is made."""


def admit_reader() -> Hangup:
    """Raise a 429 if the process has its fill of readers, else return the client's Hangup.

    Call it before a job is stored, so that no refusal leaves a job behind.
    """
    limit, relay, owner = services().settings.max_readers, services().relay, caller().owner
    has_few = relay.readers_of[owner] < min(limit / 2, SPARE_READERS_PER_KEY)
    if relay.readers >= limit + (SPARE_READERS if has_few else 0):
        message = f"This API process has {limit} open streams, its limit. Try again later."
        raise ApiError(429, "too_many_readers", message)
    return Hangup(request.environ["gunicorn.socket"], owner)


def shortcut_for(show: ShowTokens) -> Shortcut:
    """Make a shortcut to this request's client, for a stream that shows tokens as `show` does."""
    client = request.environ["gunicorn.socket"]
    return Shortcut(client, request.environ["SERVER_PROTOCOL"] != "HTTP/1.0", show)


def chunked(
    updates: Updates, chunks: Iterable[str], content_type: str, headers: dict[str, str]
) -> Stream:
    """Make an unbuffered response of `chunks`, which show `updates`.

    Both are read after the request's context is gone.
    """

    def encoded() -> Iterator[bytes]:
        with closing(updates):
            yield b""  # It sends the headers, which would otherwise wait for the first event.
            for chunk in chunks:
                yield chunk.encode()

    return Stream(encoded(), headers=UNBUFFERED | headers, content_type=content_type)
