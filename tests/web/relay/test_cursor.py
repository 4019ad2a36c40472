"""A cursor against a real store, with the test as an unreliable pub/sub."""

import fakeredis
import pytest
from gevent.event import Event as Signal

from tests.store_bench import Bench, SteppedClient
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.redis.client import key
from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.access.gate import Unchecked
from tokenspool.web.relay.cursor import GONE, MAX_INBOX_EVENTS, REWRITTEN, Cursor, Status


class Reader:
    def __init__(self, after=0, sees=lambda owner: True):
        self.server = fakeredis.FakeServer()
        self.client = fakeredis.FakeRedis(server=self.server, decode_responses=True, protocol=2)
        self.bench = Bench(SteppedClient(self.client.connection_pool))
        self.job_id, self.claim = self.bench.submit(), self.bench.claim()
        self.cursor = Cursor(self.bench.store, self.job_id, after, Signal(), sees)

    def write(self, after, tokens, **more):
        self.bench.append(self.claim, after, tokens, **more)

    def receive(self, *numbers):
        events = list(self.bench.store.events(self.job_id))
        for number in numbers:
            self.cursor.receive([events[number - 1]])

    def take(self):
        updates = [each for each in self.cursor.take() if not isinstance(each, Status)]
        return [[t.token_id for t in each] if isinstance(each, list) else each for each in updates]

    def lose_all_tokens(self):
        self.client.delete(key("log", self.job_id), key("text", self.job_id))
        self.client.hset(key("job", self.job_id), "tokens", 0)
        self.cursor.read_again()


@pytest.fixture
def reader():
    fresh = Reader()
    fresh.write(0, [1, 2])
    assert fresh.take() == [[1, 2]]
    return fresh


def test_a_message_heard_twice_is_given_once(reader):
    reader.write(2, [3])
    reader.receive(2, 3, 3)
    assert reader.take() == [[3]]
    assert reader.take() == []


def test_a_lost_message_is_made_up_from_the_log(reader):
    reader.write(2, [3, 4, 5])
    reader.receive(3, 5)
    assert reader.take() == [[3, 4, 5]]


def test_a_lost_last_message_is_noticed_by_the_poll(reader):
    reader.write(2, [3], finish_reason="stop")
    assert reader.take() == []
    reader.cursor.compare(reader.bench.store.progress([reader.job_id])[0])
    tokens, end = reader.take()
    assert (tokens, end.id, reader.cursor.is_done) == ([3], 4, True)


def test_a_reader_that_stops_reading_holds_little_and_loses_nothing(reader):
    tokens = list(range(3, 3 * MAX_INBOX_EVENTS))
    reader.write(2, tokens)
    reader.receive(*tokens)
    assert len(reader.cursor._inbox) == MAX_INBOX_EVENTS
    assert reader.take() == [tokens]


def test_an_outage_is_waited_out(reader):
    reader.write(2, [3])
    reader.server.connected = False
    reader.cursor.read_again()
    assert reader.take() == []
    reader.server.connected = True
    reader.cursor.read_again()
    assert reader.take() == [[3]]


def test_a_reader_ahead_of_the_log_goes_on_once_the_same_tokens_are_back(reader):
    reader.lose_all_tokens()
    assert reader.take() == []
    reader.write(0, [1, 2, 3])
    reader.receive(1, 2, 3)
    assert reader.take() == [[3]]


@pytest.mark.parametrize(
    ("tokens", "reason"), [([9, 2, 3], None), ([1, 9], "stop"), ([1], "stop"), ([], "stop")]
)
def test_a_reader_ahead_of_the_log_gets_an_error_and_never_other_text(reader, tokens, reason):
    reader.lose_all_tokens()
    reader.take()
    reader.write(0, tokens, finish_reason=reason)
    reader.receive(*range(1, len(tokens) + 1 + bool(reason)))
    assert reader.take() == [REWRITTEN]


def test_a_job_that_is_gone_or_is_another_s_ends_the_stream(reader):
    reader.bench.store.delete(reader.job_id)
    reader.cursor.compare(None)
    assert reader.take() == Reader(sees=lambda owner: False).take() == [GONE]


def test_a_reader_whose_key_cannot_be_looked_up_yet_waits_and_is_not_told_that_the_job_is_gone():
    def identify():
        if is_away:
            raise RedisAwayError("the disk is full")
        return Caller()

    reader, is_away = Reader(sees=Unchecked(identify=identify).sees), True
    reader.write(0, [1])
    assert reader.take() == []
    is_away = False
    reader.cursor.read_again()
    assert reader.take() == [[1]]


def test_a_message_wakes_a_reader_whose_last_read_failed(reader):
    reader.server.connected = False
    reader.cursor.read_again()
    assert reader.take() == []
    reader.server.connected = True
    reader.write(2, [3])
    reader.receive(3)
    assert reader.take() == [[3]]


def test_an_end_in_the_place_of_a_token_that_the_reader_has_is_an_error():
    reader = Reader(after=2)
    reader.write(0, [1])
    assert reader.take() == []
    reader.bench.store.cancel(reader.job_id)
    reader.receive(2)
    assert reader.take() == [REWRITTEN]
