"""A state machine drives every transition, with stale attempts and repeated calls."""

from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

from tests.store_bench import Bench
from tokenspool.tasks.errors import QueueFullError
from tokenspool.tasks.jobs.events import End
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.spec import PRIORITIES
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.redis.client import key

MAX_QUEUED = 4
WORKERS = st.sampled_from(["w1", "w2"])
TWICE = st.sampled_from([1, 2])


@dataclass
class Known:
    """What a reader has seen of a job."""

    priority: str
    events: list = field(default_factory=list)
    deleted: bool = False


class Promises(RuleBasedStateMachine):
    jobs = Bundle("jobs")
    attempts = Bundle("attempts")

    def __init__(self, redis):
        super().__init__()
        with redis.commands() as client:
            client.flushall()
        redis.advance(0)
        self.bench, self.store = (bench := Bench(redis)), bench.store
        self.known, self.leases = {}, {"w1": [], "w2": []}
        bench.wait(1)

    def owns(self, claim):
        job = self.store.get(claim.job_id)
        return bool(job) and job.status == "running" and job.attempts == claim.attempt

    def waiting(self):
        queued = [i for i in self.known if (job := self.store.get(i)) and job.status == "queued"]
        return sorted(queued, key=lambda i: PRIORITIES.index(self.known[i].priority))

    @initialize(target=attempts)
    def begin_with_a_running_job(self):
        self.submit("low", None, 1)
        return self.claim("w1")

    @rule(
        target=jobs,
        priority=st.sampled_from(PRIORITIES),
        timeout=st.sampled_from([None, None, 8]),
        times=TWICE,
    )
    def submit(self, priority, timeout, times):
        is_full, job = (
            len(self.waiting()) >= MAX_QUEUED,
            self.bench.new_job(priority=priority, timeout=timeout),
        )
        try:
            for _ in range(times):
                self.store.submit(self.bench.model.queue, [job], Admission(max_queued=MAX_QUEUED))
        except QueueFullError:
            assert is_full
            return multiple()
        assert not is_full
        self.known[job.id] = Known(priority)
        return job.id

    @rule(target=attempts, worker=WORKERS, slots=st.integers(0, 2))
    def claim(self, worker, slots=1):
        waiting, claims = self.waiting(), self.bench.claim_all(worker, slots, True).claims
        for claim in claims:
            assert claim.job_id in waiting
            assert claim.tokens == len(self.known[claim.job_id].events)
            self.leases[worker].append(claim.lease)
        return multiple(*((worker, claim) for claim in claims))

    @rule(
        attempt=attempts,
        offset=st.sampled_from([0, 0, 0, -1, 1]),
        count=st.integers(0, 3),
        reason=st.sampled_from([None] * 6 + ["stop", "error"]),
        times=TWICE,
    )
    def append(self, attempt, offset, count, reason, times):
        _, claim = attempt
        before, owned = self.bench.token_ids(claim.job_id), self.owns(claim)
        after = max(0, len(before) + offset)
        # Each attempt would write other tokens, so one that got past the fence would show.
        tokens = [claim.attempt * 100 + after + i for i in range(count)]
        error = {"code": "x", "message": "y"} if reason == "error" else None
        for _ in range(times):
            answer = self.bench.append(claim, after, tokens, finish_reason=reason, error=error)
        accepted = tokens if owned and after == len(before) else []
        assert self.bench.token_ids(claim.job_id) == before + accepted
        assert answer == (len(before + accepted) if self.owns(claim) else None)

    @rule(attempt=attempts, why=st.sampled_from(["released", "worker_failed"]))
    def release(self, attempt, why):
        worker, claim = attempt
        owned = self.owns(claim)
        assert [self.bench.worker(worker).release([claim.lease], why) for _ in "12"] == [owned, 0]

    @rule(worker=WORKERS)
    def beat(self, worker):
        self.bench.beat(worker, 1, self.leases[worker])

    @rule(seconds=st.sampled_from([1, 3, 6]))
    def time_passes(self, seconds):
        self.bench.wait(seconds)

    @rule()
    def redis_is_away(self):
        self.bench.redis.advance(20)

    @rule(job_id=jobs, times=TWICE)
    def cancel(self, job_id, times):
        for _ in range(times):
            self.store.cancel(job_id)
        assert self.known[job_id].deleted or not self.store.get(job_id).is_open

    @rule(job_id=jobs)
    def delete(self, job_id):
        assert self.store.delete(job_id) != self.known[job_id].deleted
        self.known[job_id].deleted = True

    @invariant()
    def logs_only_grow_and_have_one_end(self):
        for job_id, known in self.known.items():
            job, events = self.store.get(job_id), list(self.store.events(job_id))
            if known.deleted:
                assert (job, events) == (None, [])
                continue
            assert events[: len(known.events)] == known.events
            ends = [event for event in events if isinstance(event, End)]
            assert [(e.id, e.status) for e in ends] == [(len(events), job.status)] * (
                not job.is_open
            )
            assert (job.last_event_id, job.text) == (len(events), "".join(e.text for e in events))
            assert sum(attempt.tokens for attempt in job.history) == job.completion_tokens
            assert sum(not attempt.outcome for attempt in job.history) == (job.status == "running")
            known.events = events

    @invariant()
    def positions_are_true_and_only_running_jobs_hold_slots(self):
        waiting = self.waiting()
        positions = [self.store.get(i).queue_position for i in waiting]
        # A suspect goes first, which the positions of others do not allow for.
        if not self.bench.redis.call("EXISTS", key("suspected", self.bench.model.queue)):
            assert positions == [*range(1, len(waiting) + 1)]
        running = {i for i in self.known if (job := self.store.get(i)) and job.status == "running"}
        assert set(self.store.newest(JobFilter(statuses=["running"]))) == running
        with self.bench.redis.commands() as client:
            holders = {self.store.get(each).worker for each in running}
            assert holders <= set(client.zrange(key("leaseholders"), 0, -1))
            held = [i for worker in self.leases for i in client.hvals(key("running", worker))]
            slots = client.hvals(key("lane_slots", self.bench.model.queue))
        assert sorted(entry.split()[0] for entry in held) == sorted(running)
        assert sum(map(int, slots)) == len(running)

    def teardown(self):
        """Whatever happened, one healthy worker brings every job to its end."""
        self.bench.wait(10)
        while claim := self.bench.claim("healthy"):
            self.bench.append(claim, claim.tokens, [1], finish_reason="stop")
        assert not [i for i, k in self.known.items() if not k.deleted and self.store.get(i).is_open]


def test_the_promises_hold_after_any_sequence_of_calls(real_bench):
    effort = settings(max_examples=60, stateful_step_count=40)
    run_state_machine_as_test(lambda: Promises(real_bench.redis), settings=effort)
