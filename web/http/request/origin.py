"""A request's id, which its answer and its jobs carry, and its place in a trace."""

import re
import secrets

from flask import Response, g, request

from tokenspool.tasks.jobs.traces import Origin

HEADER = "X-Request-Id"
SANE = re.compile(r"[!-~]{1,128}")


def request_id() -> str:
    """Return the client's own id if it is fit for a header and a log, or else one that we make."""
    if "request_id" not in g:
        given = request.environ.get("HTTP_X_REQUEST_ID", "")
        g.request_id = given if SANE.fullmatch(given) else f"req_{secrets.token_hex(12)}"
    return str(g.request_id)


def origin() -> Origin:
    return Origin(request_id(), g.get("trace_context", {}))


def add_request_id(response: Response) -> Response:
    response.headers[HEADER] = request_id()
    return response
