"""The /openapi.json route."""

from flask import Blueprint, Response, current_app, jsonify

from tokenspool.web.http.access.gate import public
from tokenspool.web.http.openapi.document import describe

routes = Blueprint("openapi", __name__)


@routes.get("/openapi.json")
@public
def document() -> Response:
    if "openapi" not in current_app.extensions:
        current_app.extensions["openapi"] = describe(current_app)
    return jsonify(current_app.extensions["openapi"])
