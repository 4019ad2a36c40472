"""Telling a hang from work. The watch's clock is turned by hand, a look at a time."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.scripted_worker import TOKENIZER, scripted_model
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Offer
from tokenspool.workers.engine.results import Interruption, Output
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.outside import source as module
from tokenspool.workers.outside.engines.interface import Served, Status
from tokenspool.workers.outside.health import Health
from tokenspool.workers.serving.source import Sink

LOOKS_PER_TIMEOUT = 4
STATUS = Status(Served("model"), 100)


class Bench:
    """A source on an engine that makes a token only when it is told to."""

    name, follows_grammars = "scripted", False

    def __init__(self, monkeypatch):
        self.results, self.capacities = [], []
        self._answers, self._looks = asyncio.Semaphore(0), asyncio.Semaphore(0)
        monkeypatch.setattr(module, "asyncio", SimpleNamespace(**vars(asyncio)))
        module.asyncio.sleep = lambda seconds: self._looks.acquire()
        health = Health(self, STATUS, 4, LOOKS_PER_TIMEOUT * module.WATCH_EVERY)
        monkeypatch.setattr("tokenspool.workers.outside.health.CHECK_EVERY", 3600)
        monkeypatch.setattr("tokenspool.workers.outside.health.RETRY_EVERY", 3600)
        vocabulary = Vocabulary(TOKENIZER)
        self.source = module.AttachedSource(
            health, scripted_model(), Offer(100), vocabulary, bytes, {}
        )

    async def status(self, quick):
        return STATUS

    async def generate(self, request, reader):
        await self._answers.acquire()
        reader.is_heard = True
        reader.take(5, None)

    def submit(self, key):
        self.source.add(self.source.prepare(key, JobSpec([1], 1), [], 1))

    def answer(self):
        self._answers.release()

    def look(self):
        self._looks.release()

    def play(self, steps):
        """Run the source, and let it come to rest after each step of the generator."""
        loop = self.source._loop

        async def play():
            for _ in steps:
                for _ in range(10):
                    await asyncio.sleep(0)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        player = loop.create_task(play())
        with pytest.raises(asyncio.CancelledError):
            self.source.run(Sink(self.results.extend, self.capacities.append))
        loop.run_until_complete(player)
        loop.close()


def test_jobs_that_end_with_their_first_token_are_no_hang(monkeypatch):
    bench, jobs = Bench(monkeypatch), range(3 * LOOKS_PER_TIMEOUT)

    def steps():
        for key in jobs:
            yield bench.submit(key)
            yield bench.look()
            yield bench.answer()

    bench.play(steps())
    assert [(type(each), each.key) for each in bench.results] == [(Output, key) for key in jobs]
    assert bench.capacities == []


def test_a_hang_is_seen_though_each_job_is_cancelled_before_the_timeout(monkeypatch):
    bench = Bench(monkeypatch)

    def steps():
        for key in range(LOOKS_PER_TIMEOUT):
            yield bench.submit(key)
            yield bench.look()
            yield bench.source.remove(key)
            yield bench.look()

    bench.play(steps())
    assert (bench.results, bench.capacities) == (
        [Interruption(LOOKS_PER_TIMEOUT - 1, is_crash=True)],
        [0],
    )
