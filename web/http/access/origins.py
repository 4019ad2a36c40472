"""What web pages may do: CORS by allow-list, and the checks that stand in for a key."""

import socket
from functools import lru_cache

from flask import Response, request

from tokenspool.tasks.config.exposure import address_of, host_name
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.web.http.request.errors import ApiError, quoted
from tokenspool.web.http.services import services

EXPOSED = (
    "Content-Disposition, Location, Retry-After, X-Ignored-Fields, X-Job-Id, X-Schema-Loosened,"
    " X-Request-Id, X-Tools-Left-Out, x-should-retry"
)


def refuse_strangers(settings: ApiSettings) -> None:
    """Refuse a foreign Host or Origin, on a server that has no API key.

    Otherwise any page in the user's browser could post here, or point its own name here.
    """
    host, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
    if host and not _is_own(host, settings.host, settings.allowed_host):
        message = (
            f"This server has no API key, so it does not answer to the name {quoted(host)}."
            " Set --api-key, or add the name with --allowed-host."
        )
        raise ApiError(403, "host_not_allowed", message)
    if origin and not _is_listed(origin, settings):
        # A proxy may rewrite Host, so a page under a name that was allowed is ours too.
        site = origin.partition("://")[2]
        if site != host and not (site and host_name(site) in settings.allowed_host):
            raise _foreign(origin)


def answer_preflight(settings: ApiSettings) -> Response | None:
    """Answer a CORS preflight, which carries no key. Return None for any other request."""
    if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
        return None
    if not _is_listed(origin := request.headers.get("Origin", ""), settings):
        raise _foreign(origin)
    response = Response(status=204)
    response.access_control_allow_methods = ["GET", "POST", "PATCH", "DELETE"]  # type: ignore[assignment]
    response.access_control_allow_headers = request.access_control_request_headers
    response.access_control_max_age = 7200
    return response


def add_cors_headers(response: Response) -> Response:
    """Add the CORS headers for an allowed origin.

    Errors get them too, or a page could not tell a refusal from a dead server.
    """
    settings = services().settings
    if settings.cors_origin:
        response.vary.add("Origin")
        if _is_listed(origin := request.headers.get("Origin", ""), settings):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = EXPOSED
    return response


@lru_cache(maxsize=64)
def _is_own(host: str, listening_on: str, allowed: tuple[str, ...]) -> bool:
    """Tell whether a Host is an address, or a name that no stranger's DNS can point here."""
    name = host_name(host)
    names = ("localhost", socket.gethostname().lower(), listening_on.lower(), *allowed)
    return "*" in allowed or name in names or name.endswith(".localhost") or bool(address_of(name))


def _is_listed(origin: str, settings: ApiSettings) -> bool:
    return bool(origin) and (origin in settings.cors_origin or "*" in settings.cors_origin)


def _foreign(origin: str) -> ApiError:
    message = f"Pages from {quoted(origin)} may not use this server. Add it with --cors-origin."
    return ApiError(403, "origin_not_allowed", message)
