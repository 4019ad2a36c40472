"""A shortcut on a real pair of sockets."""

import gevent
import pytest
from gevent import socket
from gevent.event import Event as Signal

from tests.web.relay.test_cursor import Reader
from tokenspool.tasks.jobs.events import Token
from tokenspool.web.relay.shortcut import Shortcut


class Line:
    """A reader's greenlet asleep behind its shortcut, and the client's end."""

    def __init__(self, is_chunked=False):
        self.server, self.client = socket.socketpair()
        self.shortcut = Shortcut(self.server, is_chunked, self._show)
        self.sleeper = gevent.spawn(self._sleep)
        while not self.shortcut.is_open:
            gevent.sleep(0)

    def _sleep(self):
        try:
            self.shortcut.wait(Signal())
        except OSError as error:
            return error

    @staticmethod
    def _show(index, tokens):
        return "".join(token.text for token in tokens)

    def send(self, text):
        self.shortcut.send(0, [Token(1, 1, text, 0)])

    def close(self):
        self.sleeper.kill()
        self.server.close()
        self.client.close()


@pytest.fixture
def line(request):
    fresh = Line(getattr(request, "param", False))
    yield fresh
    fresh.close()


@pytest.mark.parametrize(("line", "sent"), [(True, "2\r\né\r\n"), (False, "é")], indirect=["line"])
def test_tokens_are_framed_as_the_response_is_and_no_text_ends_no_body(line, sent):
    line.send("")
    line.send("é")
    assert (line.client.recv(100).decode(), line.shortcut.is_open) == (sent, True)


def test_what_a_slow_client_leaves_is_sent_by_its_own_greenlet(line):
    line.send(text := "0123456789" * 200_000)
    assert not line.shortcut.is_open
    with line.client.makefile() as received:
        assert received.read(len(text)) == text


def test_a_failed_write_is_raised_in_the_readers_greenlet(line):
    line.client.close()
    line.send("word")
    assert isinstance(line.sleeper.get(), BrokenPipeError)


def test_only_tokens_that_follow_on_from_those_given_take_it(line):
    reader = Reader()
    reader.cursor._shortcut = line.shortcut
    reader.write(0, [1])
    reader.receive(1)
    assert reader.take() == [[1]]
    reader.write(1, [2, 3, 4, 5], finish_reason="stop")
    reader.receive(2, 4, 3, 5, 6)
    assert line.client.recv(100) == b"<2>"
    tokens, end = reader.take()
    assert (tokens, end.id) == ([3, 4, 5], 6)
