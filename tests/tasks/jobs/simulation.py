"""Workers and keys on the real store, in simulated time, so that a run is always the same."""

import random
from collections import Counter
from dataclasses import dataclass

from tests.store_bench import Bench, stored_tokens
from tokenspool.tasks.jobs.leases import Append, Claim
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Offer

STEP = 0.25
TOKENS_PER_STEP = 8


@dataclass
class Running:
    claim: Claim
    tokens: int
    idle_steps: int


class Simulation:
    def __init__(self, bench, *slots, resume_steps=1):
        """Have a worker for each of `slots`. A job that is taken up again idles `resume_steps`."""
        self.bench = Bench(bench.redis, offer=Offer(10**6))
        self.resume_steps, self.dice = resume_steps, random.Random(1)
        self.workers = {self.bench.worker(f"w{n}"): (size, {}) for n, size in enumerate(slots)}
        self.jobs = {}  # the owner and length of each unfinished one
        self.loads = {}
        self.time = 0.0
        self.tokens, self.resumed = Counter(), 0
        self.first_token_at = {}

    def submit(self, owner, tokens, count=1, priority="normal"):
        jobs = [self.bench.new_job(spec=JobSpec([1], 1), priority=priority) for _ in range(count)]
        self.bench.store.submit(self.bench.model.queue, jobs, Admission(owner))
        for job in jobs:
            self.jobs[job.id] = owner, self.dice.randint(tokens // 2 + 1, tokens)
        return jobs[-1].id if jobs else None

    def keep_busy(self, owner, count, tokens, priority="normal"):
        """Let a key have `count` unfinished jobs from now on."""
        self.loads[owner] = count, tokens, priority

    def held(self):
        running = [each for _, attempts in self.workers.values() for each in attempts.values()]
        return Counter(self.jobs[each.claim.job_id][0] for each in running)

    def run(self, seconds):
        """Let time pass, and return the tokens that each key got meanwhile."""
        before = self.tokens.copy()
        for _ in range(int(seconds / STEP)):
            self.time += STEP
            self.bench.redis.advance(STEP)
            unfinished = Counter(owner for owner, _ in self.jobs.values())
            for owner, (count, tokens, priority) in self.loads.items():
                if count > unfinished[owner]:
                    self.submit(owner, tokens, count - unfinished[owner], priority)
            for worker, (_, attempts) in self.workers.items():
                self._generate(worker, attempts)
            for may_preempt in (False, True):
                for worker, (slots, attempts) in self.workers.items():
                    worker.beat(slots, slots - len(attempts), {}, attempts)
                    self._claim(worker, slots - len(attempts), attempts, may_preempt)
        return self.tokens - before

    def wait_for_first_token(self, job_id, most=200):
        start = self.time
        while job_id not in self.first_token_at and self.time - start < most:
            self.run(STEP)
        return self.time - start

    def _claim(self, worker, free, attempts, may_preempt):
        claimed = self.bench.claim_all(worker.worker, free, may_preempt)
        for lease in claimed.made_way:
            del attempts[lease]
        for claim in claimed.claims:
            self.resumed += claim.attempt > 1
            idle_steps = self.resume_steps if claim.attempt > 1 else 0
            attempts[claim.lease] = Running(claim, claim.tokens, idle_steps)

    def _generate(self, worker, attempts):
        appends = []
        for each in list(attempts.values()):
            each.idle_steps -= 1
            if each.idle_steps >= 0:
                continue
            job_id, lease = each.claim.job_id, each.claim.lease
            owner, length = self.jobs[job_id]
            count = min(TOKENS_PER_STEP, length - each.tokens)
            reason = "length" if each.tokens + count == length else None
            tokens = stored_tokens([1] * count)
            appends.append(Append(job_id, lease, each.tokens, *tokens, finish_reason=reason))
            each.tokens += count
            self.tokens[owner] += count
            self.first_token_at.setdefault(job_id, self.time)
            if reason:
                del attempts[lease], self.jobs[job_id]
        worker.append(appends)
