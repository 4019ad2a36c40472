"""The store with a clock that tests move, and short ways to drive it."""

import secrets
import time

from tokenspool.tasks.jobs.events import Token, check_after, next_check, pack_tokens, store_token
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.leases import Append, Leases, Room
from tokenspool.tasks.jobs.reaper import Reaper
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.library import build_library

OFFER = Offer(1000)


def model_of(name="model", weights="1", **more):
    return Model(Name(name), Identity(weights, 500, [], "{}", **more))


MODEL = model_of()
STEPPED = build_library("{redis.call('GET', 'clock'), 0}")


class SteppedClient(RedisClient):
    """Its functions read the time from a key. It starts tomorrow, so that no key expires."""

    def __init__(self, pool, **options):
        super().__init__(pool, **options)
        self.now = int(time.time()) + 86400
        self.advance(0)

    @property
    def library(self):
        return STEPPED

    def advance(self, seconds):
        self.now += seconds
        with self.commands() as client:
            client.set("clock", self.now)


def reap(redis):
    """Offer to reap, and return the Celery messages that are to be sent."""
    messages = []
    Reaper(redis, messages.extend).offer()
    return dict(messages)


def stored_tokens(token_ids, check=0):
    """Their number, their entry and their text."""
    texts = [f"<{each}>" for each in token_ids]
    if len(texts) == 1:
        return 1, store_token(token_ids[0], texts[0], next_check(check, token_ids[0])), texts[0]
    return len(texts), pack_tokens(check, list(token_ids), texts, ()), "".join(texts)


class Bench:
    def __init__(self, redis, model=MODEL, offer=OFFER):
        self.redis, self.model, self.offer = redis, model, offer
        self.messages = []
        self.store = Store(redis, lambda some: self.messages.extend(map(tuple, some)))
        self.registry = Registry(redis)
        redis.prepare()
        self.registry.publish(model, offer)

    def worker(self, name="w1"):
        return Leases(self.redis, self.model.queue, self.offer, name)

    def new_job(self, retention=3600, spec=None, **fields):
        return NewJob(spec or JobSpec([1, 2, 3], 100), retention, **fields)

    def submit(self, admission=None, **fields):
        jobs = [self.new_job(**fields)]
        return self.store.submit(self.model.queue, jobs, admission or Admission()).ids[0]

    def claim(self, worker="w1", **room):
        claims = self.claim_all(worker, 1, **room).claims
        return claims[0] if claims else None

    def claim_all(self, worker="w1", slots=0, may_preempt=False, **room):
        return self.worker(worker).claim(
            secrets.token_hex(8), Room(slots, **room), slots, may_preempt
        )

    def beat(self, worker="w1", slots=1, leases=()):
        return self.worker(worker).beat(slots, max(0, slots - len(leases)), {}, leases)

    def preempt(self, worker="w1", **room):
        """Claim with no slot free. Return the leases that made way, and the jobs that came."""
        claimed = self.claim_all(worker, may_preempt=True, **room)
        return claimed.made_way, [each.job_id for each in claimed.claims]

    def append(self, claim, after, token_ids, **more):
        check = check_after(0, self.store.token_ids(claim.job_id)[:after]) if after < 100 else 0
        append = Append(claim.job_id, claim.lease, after, *stored_tokens(token_ids, check), **more)
        return self.worker().append([append]).lengths[0]

    def token_ids(self, job_id):
        return [each.token_id for each in self.store.events(job_id) if isinstance(each, Token)]

    def wait(self, seconds, beating=()):
        """Time passes, with a reaper at work. `beating` are (worker, slots, leases)."""
        messages = {}
        for step in [2] * (seconds // 2) + [1] * (seconds % 2):
            self.redis.advance(step)
            for each in beating:
                self.beat(*each)
            messages |= reap(self.redis)
        return messages

    def key_names(self):
        """Without those of usage, which outlive the jobs."""
        with self.redis.commands() as client:
            return set(client.keys(key("*"))) - set(client.keys(key("*usage*")))
