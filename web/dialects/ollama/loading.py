"""What `keep_alive` and an empty request do to a model, and waiting for it to load."""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from flask import Response, jsonify
from gevent.event import Event as Signal

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.models.catalog import Catalog, ModelChoiceError, ModelFailedError
from tokenspool.tasks.models.status import Status
from tokenspool.web.dialects.ollama.fields import name_ignored
from tokenspool.web.http.access.callers import caller, require_admin
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.hangup import Hangup
from tokenspool.web.http.services import Services, services
from tokenspool.web.submit.foreground import Deferred
from tokenspool.web.submit.intake import refuse_if_at_limit
from tokenspool.web.submit.streams import admit_reader

T = TypeVar("T")


def keep_alive(catalog: Catalog, name: str, seconds: float | None) -> None:
    """Apply a request's `keep_alive` once its jobs are stored, or say that it has no effect."""
    if seconds is None:
        return
    if caller().sees_all and name in catalog.supervised:
        with suppress(RedisAwayError, ModelChoiceError):  # The jobs are accepted all the same.
            services().on_demand.keep_alive(name, seconds)
            return
    name_ignored(["keep_alive"])


def load_or_unload(
    catalog: Catalog, name: str, seconds: float | None, show: Callable[[str], T]
) -> Deferred[T]:
    """Answer a request that has nothing to run. `show` gets the word for what was done."""

    def answer() -> Response:
        if seconds == 0:
            _unload(catalog, name)
            return jsonify(show("unload"))
        shared, hangup = services(), admit_reader()
        for _ in follow(shared, shared.on_demand.load(name), hangup):
            pass
        keep_alive(catalog, name, seconds)
        return jsonify(show("load"))

    if seconds != 0 and not caller().sees_all:
        # A key that is no admin loads only what its job would, so it cannot restart a failed
        # download.
        catalog.find(name)
        refuse_if_at_limit()
    return Deferred(answer)


def follow(shared: Services, name: str, hangup: Hangup) -> Generator[Status, None, None]:
    """Yield a model's statuses until it is ready, and raise if it fails or the client leaves."""
    with shared.relay.reading(Signal(), hangup, resumable=False):
        for status in shared.on_demand.follow(name):
            if hangup.happened:
                raise ApiError(499, "client_left", "The client hung up.")
            if status.state == "failed":
                raise ModelFailedError(f"{name} cannot be loaded: {status.reason}")
            yield status


def _unload(catalog: Catalog, name: str) -> None:
    """Have a model unloaded once it has no job, as Ollama does."""
    require_admin("unload a model")
    if catalog.status(name).state not in ("loaded", "loading"):
        return
    if name in catalog.supervised:
        services().on_demand.keep_alive(name, 0)
    else:
        services().on_demand.unload(name)  # This raises an error that says why it cannot.
