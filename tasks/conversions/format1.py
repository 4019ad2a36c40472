"""From format 1, which has a card where format 2 has a model and an offer.

A store of format 2 can still have cards, if it was stopped while both releases ran.
"""

import json
from collections.abc import Iterator
from functools import partial

from tokenspool.tasks.conversions.steps import Slice, Step, job_ids, read_hashes, read_large, scores
from tokenspool.tasks.jobs.job import OPEN
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.tasks.redis.client import Command, RedisClient, key


def heartbeats(redis: RedisClient) -> dict[str, float]:
    """Return when each of its workers last beat."""
    cards = scores(redis, key("cards"))
    crews = [scores(redis, key("crew", card)) for card in cards]
    return {f"the worker {worker}": at for crew in crews for worker, at in crew.items()}


def _make_models(redis: RedisClient, after: str) -> Iterator[Slice]:
    """Give each card a queue. Of the cards that share one, the last that was served counts."""
    used = scores(redis, key("cards"))
    cards = zip(used, read_hashes(redis, "card", [*used], "seen", "order"), strict=True)
    for card, (seen, order) in sorted(cards, key=lambda pair: int(pair[1][0] or 0)):
        [(stored, tokenizer)] = read_hashes(redis, "card", [card], "facts", "tokenizer")
        if not stored:
            continue
        facts = json.loads(stored)
        model = Model(
            Name(facts["name"], facts["chat_template"], facts["special_tokens"], facts["defaults"]),
            Identity(facts["revision"], facts["vocabulary_size"], facts["eos_ids"], tokenizer),
        )
        queue, context = model.queue, facts["context_length"]
        changes: list[Command] = [("HSET", key("card", card), "queue", queue, "context", context)]
        if not redis.call("HEXISTS", key("model", queue), "joined"):
            fields = ("seen", seen, "order", order or 0, *model.stored_fields())
            changes += [
                ("HSET", key("model", queue), *fields),
                ("ZADD", key("models"), "GT", int(used[card]), queue),
                ("DEL", key("offers", queue)),
                ("ZADD", key("offers", queue), seen, str(Offer(context))),
            ]
        yield changes, ""


def _move_jobs(status: str, redis: RedisClient, after: str) -> Iterator[Slice]:
    cards = list(scores(redis, key("cards")))
    known = dict(zip(cards, read_hashes(redis, "card", cards, "queue", "context"), strict=True))
    for ids in job_ids(redis, status, after) if cards else ():
        changes: list[Command] = []
        for job_id, (card, stored) in read_large(redis, ids, "card", "spec"):
            queue, context = known.get(card, ("", 0))
            if queue:
                spec = JobSpec.loads(stored)
                needed = len(spec.prompt) + spec.max_tokens
                # One that asks for the rest of its card's context is taken to have had no limit.
                if needed == int(context):
                    needed = len(spec.prompt) + max(1, spec.min_tokens)
                changes.append(("HSET", key("job", job_id), "card", queue, "context", needed))
        yield changes, ids[-1]


def _drop_cards(redis: RedisClient, after: str) -> Iterator[Slice]:
    kinds = ("card", "crew", "waiting", "queue", "also_waiting")
    names = [key(kind, card) for card in scores(redis, key("cards")) for kind in kinds]
    yield [("UNLINK", key("cards"), key("leases"), *names)], ""


STEPS: list[Step] = [_make_models, *(partial(_move_jobs, each) for each in OPEN), _drop_cards]
