"""What a hundred workers with 10,000 running jobs cost Redis, apart from their tokens.

The workers are simulated: each makes a real one's calls to the store at a real one's pace, but has
no engine, and one thread plays them all. A job's own submit, Celery message and appends are the
cost of the job, so they are left out.
"""

import heapq
import itertools
import random
import time
from collections.abc import Callable
from functools import partial

import psutil

from benchmarks.rig import Rig
from benchmarks.serving.free_worker import MODEL, OFFER
from benchmarks.serving.stage import Stage, cpu_seconds, report
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.leases import Leases, Room
from tokenspool.tasks.jobs.presence import Presence
from tokenspool.tasks.jobs.reaper import Reaper
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.start import connect

WORKERS, SLOTS, KEYS = 100, 100, 4
# 100,000 tokens a second, in jobs of 1,000.
CLAIMS_PER_SECOND = 100
SECONDS = 10
# About as long as the built-in engine's.
REPORT = {"model": MODEL.name.id, "concurrency": SLOTS, "rest": "x" * 500}


class Member:
    """One simulated worker."""

    def __init__(self, redis: RedisClient, name: str):
        self.name = name
        self._leases = Leases(redis, MODEL.queue, OFFER, name)
        self._reaper = Reaper(redis, lambda messages: None)
        self._numbers = itertools.count()
        self.presence = Presence(redis, name)
        self.held: set[str] = set()
        self.lost = 0
        self.is_alive = True
        self.presence.open()

    def claim(self) -> None:
        if not self._take(Room(1)):
            raise RuntimeError("no job was waiting for a claim")

    def _take(self, room: Room, may_preempt: bool = False) -> int:
        prefix = f"{next(self._numbers):012}"
        claims, made_way, *_ = self._leases.claim(prefix, room, room.slots, may_preempt)
        self.held ^= {*made_way, *(each.lease for each in claims)}
        return len(claims)

    def beat(self, slots: int) -> float:
        beat = self._leases.beat(slots, 0, REPORT, self.held)
        self.held -= set(beat.lost)
        self.lost += len(beat.lost)
        if beat.may_claim:
            self._take(Room(0), may_preempt=True)
        return beat.pause

    def offer_to_reap(self) -> float:
        self._reaper.offer()
        return self._reaper.worker_pause()


class Fleet:
    def __init__(self, stage: Stage, workers: int):
        self._stage = stage
        self.members = [Member(connect(stage.rig.redis_url), f"worker-{n}") for n in range(workers)]

    def run(
        self, is_over: Callable[[], bool], claims_per_second: float = 0, free: int = 0
    ) -> float:
        """Play the live workers, which say that they have `free` slots.

        Return how many seconds they are behind at the end.
        """
        alive, began = [m for m in self.members if m.is_alive], time.monotonic()
        turns = itertools.cycle(alive)

        def beat(member: Member) -> float:
            return member.beat(len(member.held) + free)

        def claim() -> float:
            next(turns).claim()
            return 1 / claims_per_second

        def ask_status() -> float:
            self._stage.call("GET", "/v1/status")["running"]
            return 1

        tasks: list[Callable[[], float]] = [ask_status, *[claim] * bool(claims_per_second)]
        tasks += [task for m in alive for task in (partial(beat, m), m.offer_to_reap)]
        plan = sorted((began + random.uniform(0, 0.5), n) for n in range(len(tasks)))
        while not is_over():
            due, number = plan[0]
            time.sleep(max(0, due - time.monotonic()))
            heapq.heapreplace(plan, (due + tasks[number](), number))
        return time.monotonic() - plan[0][0]


def _after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def fleet(rig: Rig, scale: float) -> None:
    stage, workers, seconds = Stage(rig), max(2, int(WORKERS * scale)), max(2, SECONDS * scale)
    client, claims_per_second = stage.redis.client, CLAIMS_PER_SECOND * workers / WORKERS
    _submit(stage, int(2 * workers * SLOTS + claims_per_second * (seconds + 1)))
    simulated = Fleet(stage, workers)
    for _ in range(SLOTS):
        for member in simulated.members:
            member.claim()
    simulated.run(_after(1))
    client.config_set("slowlog-log-slower-than", 1000)
    client.config_set("slowlog-max-len", 100_000)

    redis = psutil.Process(stage.redis.popen.pid)

    def longest_call() -> str:
        entries = client.slowlog_get(100_000)
        client.slowlog_reset()
        longest = max((each["duration"] for each in entries), default=0)
        return f"{longest / 1000:.1f} ms" if longest else "under 1 ms"

    what = f"{workers} workers, {workers * SLOTS:,} jobs running and as many waiting"
    for claims in (0, claims_per_second):
        before = cpu_seconds(redis)
        if (late := simulated.run(_after(seconds), claims)) > 0.05 * seconds:
            raise RuntimeError(f"the workers fell {late:.1f} s behind, so the load was too light")
        share = (cpu_seconds(redis) - before) / seconds
        report(f"Redis with {what}, {claims:.0f} claims/s", f"{share:.1%} of a core", "10%")
    report("Its longest call", longest_call(), "20 ms")

    doomed, survivors = (
        simulated.members[workers // 10 + 1 :],
        simulated.members[: workers // 10 + 1],
    )
    for member in doomed:
        member.is_alive = False
        member.presence.close()
    began, names = time.monotonic(), [key("running", each.name) for each in doomed]
    simulated.run(lambda: not client.exists(*names), free=SLOTS)
    took, jobs = time.monotonic() - began, sum(len(each.held) for each in doomed)
    report(f"{len(doomed)} workers die: their {jobs:,} jobs are requeued in", f"{took:.1f} s")
    report("Its longest call", longest_call(), "20 ms")
    report("Jobs that the other workers lost", str(sum(each.lost for each in survivors)), "0")


def _submit(stage: Stage, count: int) -> None:
    """Store jobs of several keys in turn, so that each key has its share of the slots."""
    store = Store(stage.redis_client)
    for turn in range(count // 20 + KEYS):
        jobs = [NewJob(JobSpec([0] * 100, 1000), 3600) for _ in range(20)]
        store.submit(MODEL.queue, jobs, Admission(f"key_{turn % KEYS}"))
