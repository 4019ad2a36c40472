"""What finding a job's prefix costs Redis, in a deep queue of conversations."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.rig import RedisServer, Rig
from benchmarks.serving.free_worker import MODEL, OFFER
from benchmarks.serving.stage import report
from tokenspool.tasks.jobs.events import store_token
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.leases import Append, Leases, Room
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Name
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect

PROMPT_TOKENS, CONVERSATIONS, JOBS = 1500, 200, 2000


class Queue:
    """Simulated workers take turns to run a job, whose conversation then sends its next."""

    def __init__(self, server: RedisServer, workers: int):
        self._server, redis, self._dice = server, connect(server.url), random.Random(0)
        self._model, self._store = replace(MODEL, name=Name(f"of-{workers}")), Store(redis)
        Registry(redis).publish(self._model, OFFER)
        self._workers = [
            Leases(redis, self._model.queue, OFFER, f"{n}-of-{workers}") for n in range(workers)
        ]
        self._prompts: dict[str, list[int]] = {}
        self.microseconds: dict[str, list[int]] = defaultdict(list)
        for _ in range(CONVERSATIONS):
            self._submit(self._dice.choices(range(1000), k=PROMPT_TOKENS))

    def beat(self) -> None:
        for worker in self._workers:
            worker.beat(1, 0, {}, [])

    def run_a_job(self) -> None:
        worker = self._dice.choice(self._workers)
        [claim] = self._timed("claim", partial(worker.claim, "lease", Room(1), 1)).claims
        last = Append(claim.job_id, claim.lease, 0, 1, store_token(1, "", 0), "")
        self._timed("end", partial(worker.append, [last._replace(finish_reason="stop")]))
        self._submit(self._prompts.pop(claim.job_id) + [1] * 40)

    def _submit(self, prompt: list[int]) -> None:
        job = NewJob(JobSpec(prompt, 1), 60)
        self._prompts[job.id] = prompt
        self._timed("submit", partial(self._store.submit, self._model.queue, [job], Admission()))

    def _timed(self, step: str, call: Callable[[], Any]) -> Any:
        self._server.client.config_resetstat()
        answer = call()
        statistics: Any = self._server.client.info("commandstats")
        self.microseconds[step].append(statistics["cmdstat_fcall"]["usec"])
        return answer


def affinity_costs(rig: Rig, scale: float) -> None:
    """A lone worker's jobs have no hints, so the others are compared with it, turn by turn."""
    server = rig.redis("--appendonly", "no")
    queues = {workers: Queue(server, workers) for workers in (1, 4, 100)}
    for turn in range(2 * CONVERSATIONS + int(JOBS * scale)):
        for queue in queues.values():
            if turn % 100 == 0:
                queue.beat()
            if turn == 2 * CONVERSATIONS:  # By now the jobs that wait have homes.
                queue.microseconds.clear()
            queue.run_a_job()

    def cost(workers: int, *steps: str) -> float:
        return sum(statistics.median(queues[workers].microseconds[step]) for step in steps)

    for what, steps, target in (
        ("A claim", ["claim"], "1.2x"),
        ("A job's submit, claim and end", ["submit", "claim", "end"], ""),
    ):
        for workers in (4, 100):
            alone, hinted = cost(1, *steps), cost(workers, *steps)
            figure = f"{alone:.0f} µs, {hinted:.0f} µs: {hinted / alone:.2f}x"
            report(f"{what} in Redis, with 1 and {workers} workers", figure, target)
