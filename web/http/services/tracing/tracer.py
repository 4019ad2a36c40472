"""An API process's use of OpenTelemetry's SDK: it sends its requests' spans, and ended jobs'."""

import os

import gevent
from flask import Response, g, request
from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tokenspool import __version__
from tokenspool.tasks.jobs.traces import take_traced_jobs
from tokenspool.tasks.periodic import repeat
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.http.request.origin import request_id
from tokenspool.web.http.services.tracing.job_spans import REQUEST_ID, W3C, record_job

# Making spans and encoding them holds up this process's streams, so it is done a little at a time.
JOBS_PER_TURN, SPANS_PER_EXPORT = 20, 128
BUSY_PAUSE, IDLE_PAUSE = 0.01, 0.25
FLUSH_SECONDS = 1
# Probes and polls would drown the rest, so these begin no trace. They do join a client's.
QUIET_METHODS = ("GET", "HEAD", "OPTIONS")
METHODS = (*QUIET_METHODS, "POST", "PUT", "PATCH", "DELETE")


class Tracer:
    def __init__(self, redis: RedisClient):
        self._redis, self._pause = redis, IDLE_PAUSE
        ours = Resource.create({"service.name": "tokenspool", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        size = None if os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") else SPANS_PER_EXPORT
        processor = BatchSpanProcessor(OTLPSpanExporter(), max_export_batch_size=size)
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("tokenspool", __version__)

    def start(self) -> None:
        repeat(self._record_jobs, lambda: self._pause)

    def flush(self) -> None:
        """Send what is left, unless the collector is slow. The SDK's own flush has no timeout."""
        gevent.spawn(self._provider.force_flush).join(FLUSH_SECONDS)

    def begin_request(self) -> None:
        parent = propagate.extract(request.headers)
        has_parent = trace.get_current_span(parent).get_span_context().is_valid
        if request.method in QUIET_METHODS and not has_parent:
            return
        method = request.method if request.method in METHODS else "_OTHER"
        attributes = {"http.request.method": method, "url.scheme": request.scheme}
        attributes[REQUEST_ID] = request_id()
        name = method
        # The path and the query are left out, since either may hold a key, a token or a prompt.
        if rule := request.url_rule:
            name = f"{method} {rule.rule}"
            attributes["http.route"] = rule.rule
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        if span.get_span_context().trace_flags.sampled:
            g.span, g.trace_context = span, {}
            W3C.inject(g.trace_context, trace.set_span_in_context(span))

    def end_request(self, response: Response) -> Response:
        """End the request's span once its answer is sent, which for a stream is much later."""
        if span := g.get("span"):
            span.set_attribute("http.response.status_code", response.status_code)
            # A retry's job is in the trace of its first try.
            if job_id := response.headers.get("X-Job-Id"):
                span.set_attribute("tokenspool.job.id", job_id)
            if response.status_code >= 500:
                span.set_attribute("error.type", str(response.status_code))
                span.set_status(trace.StatusCode.ERROR)
            if response.direct_passthrough:  # Werkzeug does not close such a response itself.
                span.end()
            else:
                response.call_on_close(span.end)
        return response

    def _record_jobs(self) -> None:
        self._pause = IDLE_PAUSE
        jobs = take_traced_jobs(self._redis, JOBS_PER_TURN)
        for job in jobs:
            record_job(self._tracer, job)
        if len(jobs) == JOBS_PER_TURN:
            self._pause = BUSY_PAUSE
