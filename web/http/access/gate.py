"""Letting a request in. Every route needs a key, once there is one, unless it is marked here."""

import hmac
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from socket import socket
from typing import Any, TypeVar

from flask import Response, current_app, g, request

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.job import Job
from tokenspool.web.http.access import origins
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.access.peers import refuse_other_users
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.services import services
from tokenspool.web.http.services.keyring import Keyring
from tokenspool.web.http.services.turns import current_owner

View = TypeVar("View", bound=Callable[..., Any])

_PUBLIC: set[Callable[..., Any]] = set()
# The routes that a job's token opens, and the use that the token must be for.
TOKEN_USES: dict[str | None, str] = {"jobs.stream": "stream", "jobs.cancel": "cancel"}


def public(view: View) -> View:
    """Mark a route as needing no key. It goes below the route's own decorator."""
    _PUBLIC.add(view)
    return view


def is_public(view: Callable[..., Any] | None) -> bool:
    return view in _PUBLIC


def job_url(job: Job, use: str) -> str:
    keyring, path = services().keyring, f"/v1/jobs/{job.id}/{use}"
    return f"{path}?token={keyring.sign(use, job.id, job.owner)}" if keyring.is_locked else path


@dataclass(frozen=True)
class Unchecked(Caller):
    """A reader whose key cannot be looked up until Redis is back. Its stream waits for that."""

    identify: Callable[[], Caller] = field(kw_only=True)

    def sees(self, owner: str) -> bool:
        """Raise while the key still cannot be looked up, which says nothing of the job."""
        with suppress(ApiError):
            return self.identify().sees(owner)
        return False


def admit() -> Response | None:
    shared, endpoint, client = services(), request.endpoint, request.environ["gunicorn.socket"]
    shared.keyring.note_client(client, "")  # A proxy's connection carries many callers' requests.
    with suppress(RedisAwayError):
        if not shared.keyring.is_locked:
            origins.refuse_strangers(shared.settings)
    if preflight := origins.answer_preflight(shared.settings):
        return preflight
    if is_public(current_app.view_functions.get(endpoint or "")):
        return None
    if request.blueprint == "monitoring" and _is_sent(shared.settings.metrics_key):
        g.caller = Caller(sees_all=False)
        return None
    identify = partial(_identify, shared.keyring, client, _secret())
    if (use := TOKEN_USES.get(endpoint)) and (token := request.args.get("token")):
        identify = partial(identify, (token, use, (request.view_args or {})["job_id"]))
    try:
        g.caller = identify()
        current_owner.set(g.caller.owner)
    except RedisAwayError:
        if use != "stream":
            raise
        g.caller = Unchecked(sees_all=False, identify=identify)
    return None


def _secret() -> str:
    """Return the API key: the bearer token, else the header that Anthropic's clients send."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    is_bearer = scheme.lower() == "bearer" and bearer.strip()
    return (bearer if is_bearer else request.headers.get("X-Api-Key", "")).strip()


def _is_sent(key: str) -> bool:
    return bool(key) and hmac.compare_digest(_secret().encode(), key.encode())


def _identify(
    keyring: Keyring, client: socket, secret: str, token: tuple[str, str, str] | None = None
) -> Caller:
    if secret and (key := keyring.find(secret)):
        keyring.note_client(client, key.id)
        return Caller.of(key)
    if not keyring.is_locked:
        if not keyring.is_for_all_users:
            refuse_other_users(client)
        return Caller()
    if token and (owner := keyring.owner_of(*token)) is not None:
        keyring.note_client(client, owner)
        return Caller(owner, sees_all=False, by_token=True)
    if secret:
        code, message = "invalid_api_key", "This API key is not known, has expired or was revoked."
    elif token:
        code, message = "invalid_token", "The token is for another job or route, or was revoked."
    else:
        code, message = "missing_api_key", "Send an API key, as 'Authorization: Bearer KEY'."
    raise ApiError(401, code, message, headers={"WWW-Authenticate": "Bearer"})
