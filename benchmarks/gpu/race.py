"""Running the rows: servers start in groups, and are then measured one at a time."""

import contextlib
import gc
import random
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from benchmarks.gpu import checkpoints, load
from benchmarks.gpu.rows import Rate, Row, Takeover, name_of
from benchmarks.gpu.servers import Running, Server, in_groups
from benchmarks.gpu.takeover import check_takeover
from benchmarks.rig import Rig, wait_for

# A client that needs more of its core than this may be what limits a rate.
MAX_CLIENT_LOAD = 0.8
REPORT_SECONDS = 5
LOG_LINES = 12

Peers = dict[str, dict[str, str]]  # by the name of a model, each peer's name and URL


@dataclass
class Result:
    row: Row
    rate: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def verdict(self) -> str:
        if self.error:
            return "FAILED"
        is_short = isinstance(self.row, Rate) and (self.rate or 0) < self.row.target
        return "MISSED" if is_short else "met"

    def __str__(self) -> str:
        figure = target = unit = ""
        if isinstance(self.row, Rate):
            figure = "" if self.rate is None else f"{self.rate:,.0f}"
            target = f"{self.row.target:,}"
            unit = "requests/s" if self.row.counts_requests else "tokens/s"
        peers = [f"{name} {rate:,.0f}" for name, rate in self.peers.items()]
        notes = "; ".join([self.error] if self.error else [*peers, *self.notes])
        return f"{name_of(self.row):16}{figure:>8}{target:>8} {unit:11}{self.verdict:7}{notes}"


@dataclass
class Race:
    device: torch.device
    models: Path
    rounds: int
    peers: Peers
    results: list[Result] = field(default_factory=list)
    started_at: float = field(default_factory=time.monotonic)
    # Unseeded, since a peer may have an earlier race's prompts in its cache.
    dice: random.Random = field(default_factory=random.Random)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started_at

    def run(self, rows: list[Row]) -> None:
        by_server: dict[Server, list[Row]] = defaultdict(list)
        for row in rows:
            by_server[row.server].append(row)
        on_gpu = self.device.type == "cuda"
        free = torch.cuda.mem_get_info(self.device)[0] if on_gpu else psutil.virtual_memory().total
        for group in in_groups(by_server, free):
            with Rig() as rig:
                for running in self._start(rig, {server: by_server[server] for server in group}):
                    self._run_rows(running, by_server[running.server])

    def _start(self, rig: Rig, group: dict[Server, list[Row]]) -> list[Running]:
        """Return the servers that start, once none of the group is still loading."""
        where = "cpu" if self.device.type == "cpu" else str(self.device.index)
        loading, ready = [], []
        for server, rows in group.items():
            try:
                folder = checkpoints.write(server.shape, self.models, self.device)
                loading.append(Running(rig, server, folder, where))
                self._say(f"{server.name} has its weights, and is starting")
            except Exception as error:
                self._fail(rows, error)
        for running in loading:
            try:
                checkpoints.flush(self.models / running.server.shape.name)
                self._say(f"{running.server.name} serves {running.describe()}")
                ready.append(running)
            except Exception as error:
                self._fail(group[running.server], error, running)
                running.process.kill()
        gc.freeze()  # A walk over all of torch's objects would stall the clients.
        return ready

    def _run_rows(self, running: Running, rows: list[Row]) -> None:
        for row in rows:
            try:
                if isinstance(row, Takeover):
                    self._record(Result(row, notes=[check_takeover(running, row.tokens)]))
                else:
                    self._record(self._measure(running, row))
            except Exception as error:
                self._fail([row], error, running)
        for line in running.warnings()[:LOG_LINES]:
            self._say(f"{running.server.name} logged: {line}")
        # Now, since after a takeover it would load a new worker while another server is measured.
        running.process.kill()

    def _measure(self, running: Running, row: Rate) -> Result:
        rate, timing = self._rate(running, row, running.url)
        result = Result(row, rate)
        if timing.first_token_ms is not None:
            result.notes.append(f"first token {timing.first_token_ms:,.0f} ms")
        if timing.client_load > MAX_CLIENT_LOAD:
            result.notes.append(f"the clients took {timing.client_load:.0%} of their core")
        if row.server.drafts:
            result.notes.append(_acceptance(running))
        for name, url in {} if row.as_batch else self.peers.get(row.server.name, {}).items():
            try:
                result.peers[name] = self._rate(running, row, url)[0]
            except Exception as error:
                result.notes.append(f"{name} failed: {_reason(error)}")
        return result

    def _rate(self, running: Running, row: Rate, url: str) -> tuple[float, load.Timing]:
        """Return the median rate of the rounds that follow a warm-up, and the last one's timing."""
        rates = []
        for workload in [row.workload.warm_up(), *[row.workload] * self.rounds]:
            requests = workload.draw(row.server.name, row.server.shape.vocabulary, self.dice)
            if row.as_batch:
                timing = load.batch(running.api, requests)
            else:
                timing = load.stream(url, requests, workload.clients)
            tokens = sum(each.body["max_tokens"] for each in requests)
            rates.append((len(requests) if row.counts_requests else tokens) / timing.seconds)
        return statistics.median(rates[1:]), timing

    def _fail(self, rows: list[Row], error: Exception, running: Running | None = None) -> None:
        for row in rows:
            self._record(Result(row, error=_reason(error)))
        for line in running.process.output.splitlines()[-LOG_LINES:] if running else ():
            print(f"       | {line}", flush=True)

    def _record(self, result: Result) -> None:
        self.results.append(result)
        self._say(str(result))

    def _say(self, line: str) -> None:
        print(f"{self.seconds:4.0f} s {line}", flush=True)


def _acceptance(running: Running) -> str:
    # The counts come with a worker's next heartbeat.
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: running.workers()[0].get("draft_tokens"), REPORT_SECONDS)
        worker = running.workers()[0]
        return f"{worker['draft_tokens_accepted'] / worker['draft_tokens']:.0%} of drafts accepted"
    return "nothing was drafted"


def _reason(error: Exception) -> str:
    said = " ".join(str(error).split())[:400]
    return said if isinstance(error, load.RaceError) else f"{type(error).__name__}: {said}"
