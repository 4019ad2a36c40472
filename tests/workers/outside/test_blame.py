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
from tokenspool.workers.outside.errors import EngineError, UnreachableError, error_for
from tokenspool.workers.outside.health import Health
from tokenspool.workers.outside.source import AttachedSource
from tokenspool.workers.serving.source import Sink

VOCABULARY = Vocabulary(TOKENIZER)
TIMEOUT, MAX_CRASHES = 4, 4
PROBE, POISON, SOUND = 0, 1, 2
CLOSED = EngineError("it closed the connection")
BROKEN = EngineError("it broke off a stream", hits_all=True)
LOADING = error_for(503, "Loading model")
POOL_FULL = error_for(500, "Context size has been exceeded.")
QUEUE_FULL = error_for(503, "Busy. Please try again later or on a different instance.")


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
        self.rule, self.served, self.down_until, self.deaths = rule, Served("a"), 0, 0
        health = Health(self, Status(self.served, 100), 4, TIMEOUT)
        self.source = AttachedSource(
            health, scripted_model(), Offer(100, "x"), VOCABULARY, bytes, {}
        )
        self.source._loop.close()
        self.loop = self.source._loop = JumpingLoop()
        self.ends, self.crashes, self.waiting, self.capacities = {}, Counter(), [], [4]

    async def status(self, quick=False):
        if self.loop.now < self.down_until:
            raise UnreachableError("cannot connect")
        return Status(self.served, 100)

    async def generate(self, request, reader):
        await self.status()
        deaths = self.deaths
        await asyncio.sleep(0.01)
        if isinstance(outcome := self.rule(request.spec.prompt[0]), Exception):
            raise outcome
        await asyncio.sleep(outcome or 0)
        if self.deaths > deaths:
            raise error_for(503, "No healthy upstream")
        reader.is_heard = True
        reader.take(5, None)

    def dies(self, error):
        self.down_until, self.deaths = self.loop.now + 3, self.deaths + 1
        return error

    def run(self, *jobs, seconds=600):
        """Return how each job ended, once all have or `seconds` have passed."""
        self.waiting += jobs

        async def claim():
            while len(self.ends) < len(jobs) and self.loop.now < seconds:
                while self.waiting and self.capacities[-1]:
                    spec = JobSpec([job := self.waiting.pop(0)], 1)
                    self.source.add(self.source.prepare(job, spec, [], 1, self.crashes[job]))
                await asyncio.sleep(0.25)
            self._cancel_all()

        self.loop.create_task(claim())
        try:
            self.source.run(Sink(self._deliver, self.capacities.append))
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
            self.crashes[job] += result.is_crash
            if self.crashes[job] == MAX_CRASHES:
                self.ends[job] = "too_many_attempts"
            else:
                self.waiting.append(job)


def errors(*statuses):
    return [error_for(status, "No") for status in statuses]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        *((each, "refused it") for each in errors(400, 403)),
        *((each, "refused it, 12 times in a row") for each in [*errors(429), LOADING, QUEUE_FULL]),
        *((each, "failed on it, 5 times in a row") for each in [*errors(500, 502, 503), CLOSED]),
    ],
    ids=str,
)
def test_a_job_that_alone_is_always_turned_away_fails_with_the_answer(error, words):
    stage = Stage(lambda job: error if job == POISON else None)
    assert stage.run(POISON, SOUND) == {POISON: f"x {words}: {error}", SOUND: "completed"}
    assert (stage.capacities, stage.crashes) == ([4], {})


@pytest.mark.parametrize("error", [*errors(500, 502, 503), CLOSED, BROKEN], ids=str)
def test_every_job_aboard_an_engine_that_goes_down_is_handed_back_as_a_crash(error):
    def rule(job):
        return stage.dies(error) if job == POISON and not stage.deaths else 1

    stage = Stage(rule)
    assert set(stage.run(2, 3, POISON).values()) == {"completed"}
    assert stage.crashes == {POISON: 1, 2: 1, 3: 1}


@pytest.mark.parametrize("error", [*errors(500, 502, 503), CLOSED, BROKEN], ids=str)
def test_a_job_that_kills_the_engine_each_time_fails(error):
    stage = Stage(lambda job: stage.dies(error) if job == POISON else None)
    assert stage.run(POISON) == {POISON: "too_many_attempts"}
    assert stage.deaths == MAX_CRASHES


def test_an_engine_that_was_down_before_a_job_came_is_no_crash():
    stage = Stage(lambda job: None)
    stage.dies(None)
    assert (stage.run(SOUND), stage.crashes) == ({SOUND: "completed"}, {SOUND: 0})


def test_a_full_pool_halves_the_jobs_though_a_probe_would_fit():
    stage = Stage(lambda job: POOL_FULL if job != PROBE and stage.loop.now < 0.1 else None)
    assert set(stage.run(2, 3, 4, 5).values()) == {"completed"}
    assert (stage.capacities[:3], +stage.crashes) == ([4, 0, 2], {})


def test_a_job_that_the_engine_never_answers_fails():
    stage = Stage(lambda job: 10**6 if job == POISON else None)
    assert stage.run(POISON, SOUND) == {POISON: "too_many_attempts", SOUND: "completed"}


def test_a_prompt_that_takes_seven_timeouts_gets_through():
    stage = Stage(lambda job: 7 * TIMEOUT if job == SOUND else None)
    assert stage.run(SOUND) == {SOUND: "completed"}


@pytest.mark.parametrize(
    ("fault", "crashes"),
    [
        *((each, 0) for each in [*errors(400, 401, 429), LOADING, QUEUE_FULL, POOL_FULL]),
        *((each, 1) for each in [*errors(500, 502, 503), CLOSED, BROKEN, 10**6]),
    ],
    ids=str,
)
def test_an_engine_that_fails_everyone_costs_a_job_nothing(fault, crashes):
    troubles = set()

    def rule(job):
        troubles.add(stage.source.trouble and stage.source.trouble.cause)
        return fault if stage.loop.now < 100 else None

    stage = Stage(rule)
    assert stage.run(2, 3) == {2: "completed", 3: "completed"}
    assert (stage.crashes, stage.source.trouble) == ({2: crashes, 3: crashes}, None)
    assert "its engine, scripted, takes no jobs" in troubles


@pytest.mark.parametrize(
    ("error", "share"), list(zip(errors(429, 429, 502), [0.3, 0.8, 0.3], strict=True)), ids=str
)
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
    assert (stage.ends, stage.waiting, +stage.crashes) == ({}, [SOUND], {})
