"""Whose fault an engine's errors are. The loop's clock jumps, so an hour costs no time."""

import asyncio
import random
import selectors
from collections import Counter

import pytest

from tests.scripted_worker import TOKENIZER, scripted_model
from tokenspool.errors import StartError
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Offer
from tokenspool.workers.engine.results import Failure, Interruption
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.outside.engines.interface import Served, Status
from tokenspool.workers.outside.errors import (
    EngineAwayError,
    UnavailableError,
    error_for,
)
from tokenspool.workers.outside.health import Health
from tokenspool.workers.outside.source import AttachedSource
from tokenspool.workers.serving.source import Sink

VOCABULARY = Vocabulary(TOKENIZER)
TIMEOUT, STRIKES = 4, 3
PROBE, POISON, SOUND = 0, 1, 2
CLOSED = UnavailableError("it closed the connection")


class JumpingLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def __init__(self):
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


class Stage:
    """An engine whose `rule` gets each request's first token, and the store's part in retries."""

    name, follows_grammars = "scripted", False

    def __init__(self, rule):
        self.rule, self.served, self.down_until = rule, Served("a"), 0
        health = Health(self, Status(self.served, 100), 4, TIMEOUT)
        self.source = AttachedSource(
            health, scripted_model(), Offer(100, "x"), VOCABULARY, bytes, {}
        )
        self.source._loop.close()
        self.loop = self.source._loop = JumpingLoop()
        self.ends, self.strikes, self.waiting, self.capacity = {}, Counter(), [], 4

    async def status(self, quick=False):
        if self.loop.now < self.down_until:
            raise EngineAwayError("cannot connect")
        return Status(self.served, 100)

    async def generate(self, request, reader):
        await self.status()
        await asyncio.sleep(0.01)
        if isinstance(outcome := self.rule(request.spec.prompt[0]), Exception):
            raise outcome
        await asyncio.sleep(outcome or 0)
        reader.is_heard = True
        reader.take(5, None)

    def dies(self, error):
        self.down_until = self.loop.now + 3
        return error

    def run(self, *jobs, seconds=600):
        """Return how each job ended, once all have or `seconds` have passed."""
        self.waiting += jobs

        async def claim():
            while len(self.ends) < len(jobs) and self.loop.now < seconds:
                while self.waiting and self.capacity:
                    job = self.waiting.pop(0)
                    self.source.add(self.source.prepare(job, JobSpec([job], 1), [], 1))
                await asyncio.sleep(0.25)
            self._cancel_all()

        self.loop.create_task(claim())
        try:
            self.source.run(Sink(self._deliver, lambda slots: setattr(self, "capacity", slots)))
        except asyncio.CancelledError:
            return self.ends
        finally:
            if left := self._cancel_all():
                self.loop.run_until_complete(asyncio.wait(left))
            self.loop.close()

    def _cancel_all(self):
        return [task for task in asyncio.all_tasks(self.loop) if task.cancel()]

    def _deliver(self, results):
        for result in results:
            job = result.key
            if not isinstance(result, Interruption):
                self.ends[job] = result.message if isinstance(result, Failure) else "completed"
                continue
            self.strikes[job] += result.is_suspect
            if self.strikes[job] == STRIKES:
                self.ends[job] = "too_many_attempts"
            else:
                self.waiting.append(job)


def errors(*statuses):
    return [error_for(status, "No") for status in statuses]


@pytest.mark.parametrize(
    "error", [*errors(403, 429, 502, 503, 504), error_for(503, "Loading"), CLOSED], ids=str
)
def test_a_job_that_alone_is_always_turned_away_fails_with_the_answer(error):
    stage = Stage(lambda job: error if job == POISON else None)
    refusal = f"x refused it: {error}, 12 times in a row, while it took other requests"
    assert stage.run(POISON, SOUND) == {POISON: refusal, SOUND: "completed"}
    assert (stage.source.trouble, stage.strikes) == (None, {})


@pytest.mark.parametrize("error", [*errors(500, 502, 503), CLOSED], ids=str)
def test_a_job_that_kills_the_engine_each_time_fails(error):
    stage = Stage(lambda job: stage.dies(error) if job == POISON else None)
    assert stage.run(POISON, SOUND) == {POISON: "too_many_attempts", SOUND: "completed"}


def test_a_job_that_the_engine_never_answers_fails():
    stage = Stage(lambda job: 10**6 if job == POISON else None)
    assert stage.run(POISON, SOUND) == {POISON: "too_many_attempts", SOUND: "completed"}


def test_a_prompt_that_takes_seven_timeouts_gets_through():
    stage = Stage(lambda job: 7 * TIMEOUT if job == SOUND else None)
    assert stage.run(SOUND) == {SOUND: "completed"}


@pytest.mark.parametrize(
    "fault",
    [*errors(401, 429, 500, 502, 503), error_for(503, "Loading"), CLOSED, 10**6],
    ids=str,
)
def test_an_engine_that_fails_everyone_costs_a_job_nothing(fault):
    troubles = set()

    def rule(job):
        troubles.add(stage.source.trouble and stage.source.trouble.cause)
        return fault if stage.loop.now < 100 else None

    stage = Stage(rule)
    assert stage.run(2, 3) == {2: "completed", 3: "completed"}
    assert (+stage.strikes, stage.source.trouble) == ({}, None)
    assert "its engine, scripted, takes no jobs" in troubles


@pytest.mark.parametrize("error", errors(429, 502), ids=str)
@pytest.mark.parametrize("share", [0.3, 0.8])
def test_an_engine_that_fails_at_random_costs_no_job_its_life(error, share):
    draw = random.Random(1)
    stage = Stage(lambda job: error if draw.random() < share else None)
    assert Counter(stage.run(*range(2, 22), seconds=3600).values()) == {"completed": 20}


def test_jobs_that_wait_for_room_which_others_get_in_turn_do_not_fail():
    taken_at = [0]

    def one_job_each_three_seconds(job):
        if job != PROBE:
            if stage.loop.now < taken_at[-1] + 3:
                return error_for(429, "Too many tokens a minute")
            taken_at.append(stage.loop.now)
        return None

    stage = Stage(one_job_each_three_seconds)
    assert Counter(stage.run(*range(2, 12)).values()) == {"completed": 10}


def test_no_job_gets_a_token_of_a_model_that_was_swapped_in_between_two_checks():
    stage = Stage(lambda job: None)
    stage.served = Served("b")
    with pytest.raises(StartError, match="now serves"):
        stage.run(SOUND)
    assert (stage.ends, stage.waiting, +stage.strikes) == ({}, [SOUND], {})
