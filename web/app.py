"""The Flask application."""

from typing import Any

from flask import Flask, Response, g, jsonify, request
from flask.json.provider import DefaultJSONProvider
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import NotFound

from tokenspool.web.admin import keys, models, usage
from tokenspool.web.admin.monitoring import health
from tokenspool.web.admin.monitoring import routes as monitoring
from tokenspool.web.batches import file_routes as files
from tokenspool.web.batches import routes as batches
from tokenspool.web.batches.tables import routes as tables
from tokenspool.web.dialects.anthropic import routes as anthropic
from tokenspool.web.dialects.anthropic.wire import show_error
from tokenspool.web.dialects.cohere import routes as rerank
from tokenspool.web.dialects.cohere.wire import RERANK_PATHS, show_rerank_error
from tokenspool.web.dialects.jobs import routes as jobs
from tokenspool.web.dialects.ollama import model_routes as ollama_models
from tokenspool.web.dialects.ollama import routes as ollama
from tokenspool.web.dialects.openai import routes as openai
from tokenspool.web.dialects.openai import tokens
from tokenspool.web.dialects.openai.embeddings import routes as embeddings
from tokenspool.web.dialects.openai.responses import routes as responses
from tokenspool.web.dialects.triton import routes as triton
from tokenspool.web.http.access import gate, origins
from tokenspool.web.http.openapi import document as openapi
from tokenspool.web.http.request import large_bodies, query
from tokenspool.web.http.request.answers import json_response
from tokenspool.web.http.request.errors import as_api_error, no_such_route
from tokenspool.web.http.request.origin import add_request_id
from tokenspool.web.http.services import Services, services
from tokenspool.web.page import routes as page
from tokenspool.web.submit.foreground import Deferred

# A client that neither sends nor reads for this long is dropped. It can resume.
MAX_SILENCE_SECONDS = 300


class App(Flask):
    def dispatch_request(self) -> ResponseReturnValue:
        if request.query_string and request.endpoint and request.view_args is not None:
            request.view_args |= query.arguments_for(self.view_functions[request.endpoint])
        try:
            answer = super().dispatch_request()
        finally:
            g.pop("body", None)
            large_bodies.release()
        return answer.make() if isinstance(answer, Deferred) else answer


class OrderedJson(DefaultJSONProvider):
    sort_keys = False

    def response(self, *values: Any, **fields: Any) -> Response:
        """Make the answer of `jsonify`, in bounded memory and in time slices."""
        return json_response(self._prepare_response_obj(values, fields))


def create_app(shared: Services) -> Flask:
    app = App("tokenspool", static_folder=None)
    app.json = OrderedJson(app)
    app.url_map.strict_slashes = False
    app.extensions["tokenspool"] = shared
    if shared.tracer:
        app.before_request(shared.tracer.begin_request)
        app.after_request(shared.tracer.end_request)
    app.before_request(_limit_silence)
    app.before_request(gate.admit)
    app.after_request(origins.add_cors_headers)
    app.after_request(add_request_id)
    app.after_request(_forbid_sniffing)
    app.register_error_handler(Exception, _answer_error)
    app.register_blueprint(health.routes)
    app.register_blueprint(jobs.routes)
    app.register_blueprint(files.routes)
    app.register_blueprint(batches.routes)
    app.register_blueprint(tables.routes)
    app.register_blueprint(triton.routes)
    app.register_blueprint(monitoring.routes)
    app.register_blueprint(page.routes)
    app.register_blueprint(openai.routes)
    app.register_blueprint(models.routes)
    app.register_blueprint(keys.routes)
    app.register_blueprint(usage.routes)
    app.register_blueprint(responses.routes)
    app.register_blueprint(tokens.routes)
    app.register_blueprint(anthropic.routes)
    app.register_blueprint(rerank.routes)
    app.register_blueprint(ollama.routes)
    app.register_blueprint(ollama_models.routes)
    app.register_blueprint(embeddings.routes)
    app.register_blueprint(openapi.routes)
    return app


def _answer_error(error: Exception) -> ResponseReturnValue:
    """Count an error, and show it in the shape of its path's dialect, even if there is no route."""
    is_unknown, path = isinstance(error, NotFound) and not request.url_rule, f"{request.path}/"
    failure = no_such_route() if is_unknown else as_api_error(error)
    # A probe that hears "not ready" was not refused anything.
    if not path.endswith("/ready/"):
        services().heartbeat.refused(failure.status, failure.code)
    shown: object = {"error": failure.describe()}
    if path.startswith("/v1/messages/"):
        shown = show_error(failure)
    elif path.startswith(RERANK_PATHS):
        shown = show_rerank_error(failure)
    elif path.startswith("/api/"):
        shown = {"error": ollama.NO_ROUTE if is_unknown else failure.message}
    elif path.startswith("/v2/"):
        shown = {"error": triton.NO_ROUTE if is_unknown else failure.message}
    return jsonify(shown), failure.status, failure.headers


def _limit_silence() -> None:
    request.environ["gunicorn.socket"].settimeout(MAX_SILENCE_SECONDS)


def _forbid_sniffing(response: Response) -> Response:
    """Stop browsers from guessing a type, so that a model's text always stays text."""
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response
