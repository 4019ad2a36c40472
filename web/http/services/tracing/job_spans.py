"""An ended job as spans: its waits and its attempts, and each attempt's prompt and generation."""

from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenspool.tasks.jobs.traces import TracedAttempt, TracedJob

W3C = TraceContextTextMapPropagator()
REQUEST_ID = "tokenspool.request.id"
# The names in OpenTelemetry's conventions for GenAI. They have none for reranking.
OPERATIONS = {"generate": "text_completion", "embed": "embeddings", "rerank": "rerank"}
FAULTS = ("worker_lost", "worker_failed", "failed", "timeout")
NS_PER_MS = 10**6


def record_job(tracer: trace.Tracer, job: TracedJob) -> None:
    def record(
        name: str,
        parent: Context,
        times: tuple[int, int],
        attributes: dict[str, Any] | None = None,
        fault: str = "",
        links: tuple[trace.Link, ...] = (),
    ) -> Context:
        start, end = NS_PER_MS * times[0], NS_PER_MS * max(times)
        span = tracer.start_span(name, parent, attributes=attributes, links=links, start_time=start)
        if fault:
            span.set_attribute("error.type", fault)
            span.set_status(trace.StatusCode.ERROR)
        span.end(end)
        return trace.set_span_in_context(span)

    request, links = W3C.extract(job.origin.context), tuple[trace.Link, ...]()
    if job.batch_id:  # No viewer could open one trace of all its lines, so each has its own.
        request, links = (
            Context(),
            (trace.Link(trace.get_current_span(request).get_span_context()),),
        )
    operation = "chat" if job.is_chat else OPERATIONS[job.kind]
    name, attributes = f"{operation} {job.model}", _job_attributes(job, operation)
    whole = record(name, request, (job.created, job.ended), attributes, job.error_code, links)

    waiting_since = job.created
    for each in job.attempts:
        record("wait", whole, (waiting_since, each.started))
        name, waiting_since = "attempt" if each.number == 1 else "takeover", each.ended
        fault = each.outcome if each.outcome in FAULTS else ""
        attempt = record(name, whole, (each.started, each.ended), _attempt_attributes(each), fault)
        is_generating = job.kind == "generate" and each.first_token
        record("prompt", attempt, (each.started, each.first_token if is_generating else each.ended))
        if is_generating:
            record("generation", attempt, (each.first_token, each.ended))
    if not job.attempts or waiting_since < job.ended:
        record("wait", whole, (waiting_since, job.ended))


def _job_attributes(job: TracedJob, operation: str) -> dict[str, Any]:
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "tokenspool",
        "gen_ai.request.model": job.model,
        **{f"gen_ai.request.{name}": value for name, value in job.sampling.items()},
        "gen_ai.response.id": job.id,
        "gen_ai.response.model": job.model,
        "gen_ai.usage.input_tokens": job.prompt_tokens,
        "tokenspool.job.status": job.status,
        REQUEST_ID: job.origin.request_id,
    }
    if job.kind == "generate":
        attributes |= {
            "gen_ai.response.finish_reasons": [job.finish_reason],
            "gen_ai.usage.cache_read.input_tokens": job.cached_tokens,
            "gen_ai.usage.output_tokens": job.completion_tokens,
        }
    if job.batch_id:
        attributes["tokenspool.batch.id"] = job.batch_id
    return attributes


def _attempt_attributes(attempt: TracedAttempt) -> dict[str, Any]:
    names = ("number", "worker", "outcome", "tokens")
    return {f"tokenspool.attempt.{name}": getattr(attempt, name) for name in names}
