"""The writer against the store, one write at a time."""

import random
import threading
from contextlib import suppress
from itertools import accumulate, count

import fakeredis
import pytest

from benchmarks.rig import wait_for
from tests.store_bench import Bench, SteppedClient
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.events import Token, TokenLogprob, next_check
from tokenspool.tasks.redis.client import key
from tokenspool.workers.engine.results import Failure, Logprobs, Output
from tokenspool.workers.serving import flush_interval
from tokenspool.workers.serving.attempt import MAX_TOKENS_PER_APPEND, Attempt
from tokenspool.workers.serving.writer import MAX_BYTES_PER_WRITE, MAX_UNREAD_FLUSHES, TokenWriter


class Watched(SteppedClient):
    """Notes the size of each call, and can lose an answer."""

    loses_answer = False

    def __init__(self, pool):
        super().__init__(pool)
        self.sizes = []

    def run(self, verb, *arguments):
        self.sizes.append(sum(len(str(each)) for each in arguments))
        answer = super().run(verb, *arguments)
        if self.loses_answer:
            self.loses_answer = False
            raise RedisAwayError("away")
        return answer


class Desk:
    def __init__(self):
        self.client = fakeredis.FakeRedis(
            server=fakeredis.FakeServer(), decode_responses=True, protocol=2
        )
        self.bench = Bench(Watched(self.client.connection_pool))
        self.writer = TokenWriter(self.bench.store, self.bench.worker(), self.end)
        self.clock = count()  # Its writes come seconds apart, so each is a flush.

    def end(self, attempts):
        for attempt in attempts:
            attempt.is_over = True

    def write(self):
        """Flush once. Return whether anything was written."""
        calls = len(self.bench.redis.sizes)
        self.writer.write(next(self.clock))
        return len(self.bench.redis.sizes) > calls

    def attempt(self, prompt=(1, 2, 3)):
        self.bench.submit()
        attempt = Attempt(self.bench.claim(), lambda token: b"%d" % token)
        attempt.continue_from(list(prompt), 0, 0)
        return attempt

    def make(self, attempt, token_ids, reason=None, **more):
        outputs = [Output(attempt, each, f"é{each}", "", 0, None, **more) for each in token_ids]
        self.writer.deliver([*outputs[:-1], outputs[-1]._replace(finish_reason=reason)])

    def write_all(self):
        while any(self.write() for _ in range(MAX_UNREAD_FLUSHES)):
            pass

    def tokens(self, attempt):
        events = self.bench.store.events(attempt.claim.job_id)
        return [event for event in events if isinstance(event, Token)]

    def entries(self, attempt):
        return [id for id, _ in self.client.xrange(key("log", attempt.claim.job_id))]


@pytest.fixture
def desk():
    return Desk()


def as_logged(token_ids):
    _, *checks = accumulate(token_ids, next_check, initial=0)
    numbered = enumerate(zip(token_ids, checks, strict=True), 1)
    return [Token(n, each, f"é{each}", check) for n, (each, check) in numbered]


def test_tokens_that_came_together_are_one_entry(desk):
    attempt = desk.attempt()
    for some in ([5, 6], [7, 8, 9]):
        desk.make(attempt, some)
        desk.write_all()
    assert desk.entries(attempt) == ["0-2", "0-5"]
    assert desk.tokens(attempt) == as_logged([5, 6, 7, 8, 9])


def test_more_tokens_share_an_entry_while_nobody_reads(desk):
    unread, read = desk.attempt(), desk.attempt()
    with desk.client.pubsub() as listener:
        listener.subscribe(key("events", read.claim.job_id))
        for _ in range(40):
            desk.make(unread, [5]), desk.make(read, [5])
            desk.write()
    assert len(desk.entries(read)) == 40
    assert len(desk.entries(unread)) <= 8
    assert len(desk.tokens(unread)) > 40 - MAX_UNREAD_FLUSHES


@pytest.mark.parametrize("seed", range(3))
def test_lost_answers_and_lost_entries_leave_the_log_that_was_made(desk, seed):
    draw, attempt, made = random.Random(seed), desk.attempt(), []
    job_id = attempt.claim.job_id
    for _ in range(15):
        made += (some := draw.choices(range(150_000), k=draw.randint(1, 6)))
        desk.make(attempt, some)
        if draw.random() < 0.3:
            desk.bench.redis.loses_answer = True
            with pytest.raises(RedisAwayError):
                desk.write_all()
            continue
        desk.write_all()
        if draw.random() < 0.2:
            desk.client.delete(key("log", job_id), key("text", job_id))
            desk.client.hset(key("job", job_id), "tokens", 0)
    desk.make(attempt, [1], "length")
    desk.write_all()
    assert desk.tokens(attempt) == as_logged([*made, 1])
    job = desk.bench.store.get(job_id)
    assert (job.status, job.text) == ("completed", "".join(f"é{each}" for each in [*made, 1]))


@pytest.mark.parametrize("seed", range(3))
def test_a_cancelled_job_ends_with_the_text_that_its_last_token_held_back(desk, seed):
    draw, attempt = random.Random(seed), desk.attempt()
    job = key("job", attempt.claim.job_id)
    for _ in range(20):
        held = draw.choice(["", "", "", "a", "b"])
        desk.writer.deliver([Output(attempt, 5, "x", held, 0, None)])
        desk.bench.redis.loses_answer = draw.random() < 0.3
        with suppress(RedisAwayError):
            desk.write_all()
            assert desk.client.hget(job, "held") == f'"{held}"'
    desk.write_all()
    desk.bench.store.cancel(attempt.claim.job_id)
    assert desk.bench.store.get(attempt.claim.job_id).text == "x" * 20 + held


def test_a_job_past_its_deadline_ends_at_its_next_write(desk):
    job_id = desk.bench.submit(timeout=5)
    attempt = Attempt(desk.bench.claim(), bytes)
    for seconds, status in ((0, "running"), (4, "running"), (1, "failed")):
        desk.bench.redis.advance(seconds)
        desk.make(attempt, [5])
        desk.write_all()
        assert desk.bench.store.get(job_id).status == status
    assert attempt.is_over


def test_a_first_token_an_end_or_a_drain_does_not_wait_for_the_flush(desk, monkeypatch):
    monkeypatch.setattr(flush_interval.FlushInterval, "adapt", lambda self, *_: None)
    desk.writer._interval.seconds = 3600
    early, late = desk.attempt(), desk.attempt()

    def run():
        with suppress(AttributeError):
            desk.writer.run()

    (thread := threading.Thread(target=run, daemon=True)).start()
    for logged in (1, 2, 3):
        desk.make(early, [5])
        desk.writer.drain(60)
        assert early.logged == logged
    desk.make(late, [6])
    wait_for(lambda: late.logged)
    desk.make(early, [7], "length")
    wait_for(lambda: early.is_over)
    desk.writer.deliver([Failure(late, "it broke")])
    wait_for(lambda: late.is_over)
    desk.writer.deliver([Failure(None, "no attempt, which ends the thread")])
    thread.join()


def test_a_backlog_goes_in_bounded_writes_and_the_jobs_take_turns(desk):
    attempts, scored = [desk.attempt() for _ in range(12)], Logprobs(-1, [(9999, -1.234567)] * 20)
    for attempt in attempts:
        desk.make(attempt, [5] * MAX_TOKENS_PER_APPEND, "length", logprobs=scored)
    while desk.write():
        counts = [attempt.logged for attempt in attempts if not attempt.is_over]
        assert max(counts, default=0) - min(counts, default=0) <= MAX_TOKENS_PER_APPEND / 4
    assert MAX_BYTES_PER_WRITE / 2 < max(desk.bench.redis.sizes) < 1.5 * MAX_BYTES_PER_WRITE
    last = desk.tokens(attempts[-1])[-1]
    assert (last.id, last.text) == (MAX_TOKENS_PER_APPEND, "é5")
    assert last.logprobs[:2] == [TokenLogprob(5, b"5", -1), TokenLogprob(9999, b"9999", -1.234567)]


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_long_prompts_logprobs_go_in_pieces_between_other_jobs_tokens(desk, is_lost):
    prompt = range(600)
    scored, other = desk.attempt(prompt), desk.attempt()
    rows = [Logprobs(-n, [(9999, -1.234567)] * 20) for n in prompt[1:]]
    desk.make(scored, [5], "length", prompt_logprobs=rows)
    desk.make(other, [6])
    assert desk.write()
    assert (desk.tokens(scored), desk.tokens(other)) == ([], as_logged([6]))
    if is_lost:
        assert desk.client.delete(key("scores", scored.claim.job_id))
    desk.write_all()
    stored = list(desk.bench.store.prompt_logprobs(scored.claim.job_id))
    assert [row[0] for row in stored] == [TokenLogprob(n, b"%d" % n, -n) for n in prompt[1:]]
    assert max(desk.bench.redis.sizes) < MAX_BYTES_PER_WRITE


def test_a_piece_that_arrives_after_the_first_token_changes_nothing(desk):
    attempt = desk.attempt()
    desk.make(attempt, [5], prompt_logprobs=[Logprobs(-1, []), Logprobs(-2, [])])
    desk.write_all()
    desk.bench.worker().stage(attempt.claim, 0, b"[")
    assert len(list(desk.bench.store.prompt_logprobs(attempt.claim.job_id))) == 2
    assert desk.client.ttl(key("scores", attempt.claim.job_id)) == -1
