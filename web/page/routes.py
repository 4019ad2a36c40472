"""Serving the page's files as they are. They hold no data, so they need no key."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Annotated

from flask import Blueprint, Response, send_from_directory

from tokenspool.web.http.access.gate import public

routes = Blueprint("page", __name__)

FILES = Path(__file__).with_name("static")
# Named here, because a system's own table may be wrong, and a browser then runs no module.
TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
KEPT = f"public, max-age={365 * 86400}, immutable"
POLICY = "; ".join(
    [
        "default-src 'none'",
        *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
        "img-src 'self' blob:",  # The user's own images are shown from the browser's memory.
        *(f"{what} 'none'" for what in ("base-uri", "form-action", "frame-ancestors")),
        # The browser then refuses to turn any string into markup.
        "require-trusted-types-for 'script'",
    ]
)


@routes.get("/")
@public
def index() -> Annotated[Response, "text/html"]:
    """The page."""
    text = (FILES / "index.html").read_text("utf-8").replace('"page/', f'"page@{_version()}/')
    return Response(text, headers={"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"})


@routes.get("/client.js")
@public
def client() -> Annotated[Response, "text/javascript"]:
    """A browser client that reconnects."""
    return part("client.js")


@routes.get("/page/<path:name>")
@public
def part(name: str) -> Annotated[Response, *TYPES.values()]:
    """One of the page's files."""
    response = send_from_directory(FILES, name, mimetype=TYPES.get(Path(name).suffix))
    response.headers["Content-Security-Policy"] = POLICY
    return response


@routes.get("/page@<version>/<path:name>")
@public
def kept_part(version: str, name: str) -> Annotated[Response, *TYPES.values()]:
    """One of the page's files, which a browser may keep without asking if it has changed."""
    response = part(name)
    # During an upgrade, the page may have come from an API that has other files.
    if version == _version():
        response.headers["Cache-Control"] = KEPT
    return response


@cache
def _version() -> str:
    content = b"".join(each.read_bytes() for each in sorted(FILES.rglob("*.*")))
    return hashlib.sha256(content).hexdigest()[:16]
