"""An overview as Prometheus metrics."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from tokenspool.tasks.jobs.job import OPEN, STATUSES
from tokenspool.tasks.monitoring.overview import Overview
from tokenspool.tasks.redis.library import BUCKETS_MS

Samples = Iterable[tuple[Iterable[str], float | None]]

# The store's name, the metric's name, and its meaning.
COUNTERS = (
    ("jobs_submitted", "jobs_submitted", "Jobs accepted."),
    ("jobs_withdrawn", "jobs_withdrawn", "Jobs that a batch took back, to submit again."),
    ("tokens", "completion_tokens", "Tokens made."),
    ("prompt_tokens", "prompt_tokens", "Prompt tokens of jobs that made a token."),
    ("cached_tokens", "cached_tokens", "Prompt tokens that the prefix cache had."),
)
HISTOGRAMS = (
    ("queue_wait", "From submit to the first claim."),
    ("first_token", "From submit to the first token."),
    ("token_gap", "Between one token of a job and the next."),
)
WORKER_GAUGES = (
    ("concurrency", "worker_slots", "A worker's slots."),
    ("running", "worker_slots_used", "A worker's slots that hold a job."),
    ("kv_tokens", "worker_kv_tokens", "The size of a worker's KV pool."),
    ("kv_tokens_used", "worker_kv_tokens_used", "The part of the KV pool that jobs hold."),
    ("memory_bytes", "worker_memory_bytes", "A worker's resident memory on its host."),
)
WORKER_COUNTERS = (
    ("kv_preemptions", "Times that a job gave its KV pages back, to be recomputed."),
    ("draft_tokens", "Drafted tokens that a step has computed."),
    ("draft_tokens_accepted", "Drafted tokens that were right, and so saved a step each."),
)
TAKEOVERS = ("worker_lost", "worker_failed", "released", "preempted", "outgrown")


class Metrics:
    def __init__(self, overview: Overview):
        self._seen = overview

    def collect(self) -> Iterator[Metric]:
        for group in (self._queues, self._workers, self._jobs, self._latencies, self._servers):
            yield from group()

    def _queues(self) -> Iterator[Metric]:
        queues, labels = self._seen.queues.items(), "model priority"
        depths = ((which, queue.depth) for which, queue in queues)
        yield _gauge("queue_depth", "Jobs waiting.", labels, depths)
        waits = ((which, queue.oldest_wait) for which, queue in queues)
        yield _gauge("queue_oldest_wait_seconds", "The oldest waiting job's age.", labels, waits)
        sizes = (([model], size) for model, size in self._seen.backlog.items())
        yield _gauge("backlog", "Open jobs, and batch lines not yet submitted.", "model", sizes)

    def _workers(self) -> Iterator[Metric]:
        seen, labels = self._seen, "model worker"
        live = (([model], len(seen.workers_of(model))) for model in seen.models)
        yield _gauge("workers", "Live workers.", "model", live)
        gone = [each.report.get("model") for each in seen.missing_workers]
        missing = (([model], gone.count(model)) for model in seen.models)
        yield _gauge("workers_missing", "Workers lost in the last ten minutes.", "model", missing)
        reports = {
            (w.report["model"], w.id): w.report | {"running": w.running} for w in seen.workers
        }
        for field, name, meaning in WORKER_GAUGES:
            yield _gauge(name, meaning, labels, ((w, r.get(field)) for w, r in reports.items()))
        for field, meaning in WORKER_COUNTERS:
            counts = ((worker, report.get(field)) for worker, report in reports.items())
            yield _counter(f"worker_{field}", meaning, labels, counts)

    def _jobs(self) -> Iterator[Metric]:
        models, count = self._seen.models, self._seen.count
        for stored, name, meaning in COUNTERS:
            yield _counter(name, meaning, "model", (([m], count(stored, m)) for m in models))
        ends = [status for status in STATUSES if status not in OPEN]
        ended = (([m, end], count(f"jobs_{end}", m)) for m in models for end in ends)
        yield _counter("jobs_finished", "Jobs that have ended.", "model status", ended)
        moved = (([m, why], count(f"attempts_{why}", m)) for m in models for why in TAKEOVERS)
        yield _counter("takeovers", "Attempts that ended before their job.", "model reason", moved)

    def _latencies(self) -> Iterator[Metric]:
        bounds = {str(ms): str(ms / 1000) for ms in BUCKETS_MS} | {"inf": "+Inf"}
        for name, meaning in HISTOGRAMS:
            family = HistogramMetricFamily(f"tokenspool_{name}_seconds", meaning, labels=["model"])
            for model in self._seen.models:
                counts = accumulate(self._seen.count(f"{name}|{ms}", model) for ms in bounds)
                buckets = list(zip(bounds.values(), counts, strict=True))
                family.add_metric([model], buckets, self._seen.count(name, model) / 1000)
            yield family

    def _servers(self) -> Iterator[Metric]:
        seen = self._seen
        refusals = (
            (what.split(" ", 1), n) for what, n in seen.counters.get("refusals", {}).items()
        )
        yield _counter("refusals", "Requests answered with an error.", "status code", refusals)
        for name, meaning, value in (
            ("api_processes", "Live API processes.", len(seen.readers)),
            ("open_streams", "Open streams and waits, in all API processes.", sum(seen.readers)),
            ("unarchived_jobs", "Ended jobs that are yet to be archived.", seen.unarchived_jobs),
            ("redis_memory_bytes", "The memory that Redis uses.", seen.redis_memory),
            ("redis_memory_limit_bytes", "Redis's maxmemory, if set.", seen.redis_memory_limit),
        ):
            yield _gauge(name, meaning, "", [([], value)])


def _gauge(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _fill(GaugeMetricFamily(f"tokenspool_{name}", meaning, labels=labels.split()), samples)


def _counter(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _fill(CounterMetricFamily(f"tokenspool_{name}", meaning, labels=labels.split()), samples)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        if value is not None:
            family.add_metric(list(labels), value)
    return family
