"""A Redis and an API for one measurement, and the ways to act on them."""

import http.client
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import psutil

from benchmarks.rig import Rig, Worker, free_port, wait_for
from benchmarks.serving.free_worker import MODEL, OFFER
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect

FREE_WORKER = (sys.executable, "-m", "benchmarks.serving.free_worker")


class Stage:
    def __init__(self, rig: Rig, *api_options: str):
        self.rig, self.redis, self.port = rig, rig.redis(), free_port()
        self.api = rig.api(*api_options, port=self.port)
        self.redis_client = connect(rig.redis_url)
        Registry(self.redis_client).publish(MODEL, OFFER)
        self._connection = http.client.HTTPConnection("127.0.0.1", self.port)
        self.api.says("Listening")
        self.call("GET", "/health")

    @property
    def api_process(self) -> psutil.Process:
        return self.api.family()[1]

    def worker(self, *options: str, program: Sequence[str] | None = FREE_WORKER) -> Worker:
        """Start a worker, a real one if `program` is None, and wait until it takes jobs."""
        worker = self.rig.worker(*options, program=program)
        self._connection.close()  # The API may have dropped it as idle. The next call opens one.
        wait_for(lambda: worker.id in str(self.call("GET", "/v1/workers")), seconds=600)
        time.sleep(0.5)  # Its consumer starts beside its heartbeat.
        return worker

    def call(self, method: str, path: str, body: object = None) -> Any:
        self._connection.request(method, path, None if body is None else json.dumps(body))
        return json.load(self._connection.getresponse())

    def stream(self, **fields: object) -> Iterator[dict[str, Any]]:
        """Submit a job and give its tokens."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            body = json.dumps({"prompt": "word", "stream": True, **fields})
            connection.request("POST", "/v1/jobs?format=ndjson", body)
            yield from (e for e in map(json.loads, connection.getresponse()) if "token_id" in e)

    def store_jobs(self, count: int, tokens: int = 999_000) -> list[str]:
        """Straight into the store, with no Celery message."""
        jobs = [NewJob(JobSpec([0], tokens), 86400) for _ in range(count)]
        for start in range(0, count, 200):
            Store(self.redis_client).submit(MODEL.queue, jobs[start : start + 200], Admission())
        return [job.id for job in jobs]


def report(what: str, figure: str, target: str = "") -> None:
    print(f"| {what} | {figure} | {target} |", flush=True)


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))
