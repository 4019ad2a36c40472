"""The /openapi.json route."""

from typing import Any

from flask import Blueprint, current_app

from tokenspool.web.http.access.gate import public
from tokenspool.web.http.openapi.document import describe

routes = Blueprint("openapi", __name__)


@routes.get("/openapi.json")
@public
def document() -> dict[str, Any]:
    """This document."""
    if "openapi" not in current_app.extensions:
        current_app.extensions["openapi"] = describe(current_app)
    return dict(current_app.extensions["openapi"])
