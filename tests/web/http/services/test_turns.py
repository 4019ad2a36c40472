import gevent
import pytest
from gevent.event import Event

from tokenspool.web.http.services.turns import Turns


class Work:
    """Pieces of work that end when they are told to. A piece's key is its name's first letter."""

    def __init__(self, places):
        self.turns, self.begun, self._ends, self.greenlets = Turns(places), [], {}, {}

    def _run(self, name):
        with self.turns.take(name[0]):
            self.begun.append(name)
            self._ends[name].wait()

    def add(self, *names):
        for name in names:
            self._ends[name], self.greenlets[name] = Event(), gevent.spawn(self._run, name)
        gevent.idle()

    def end(self, *names):
        for name in names:
            self._ends[name].set()
            gevent.idle()


@pytest.fixture
def work(request):
    yield (made := Work(getattr(request, "param", 1)))
    gevent.killall(list(made.greenlets.values()))


def test_keys_go_in_turn_and_each_key_s_work_in_order(work):
    work.add("a1", "a2", "a3", "b1", "b2", "c1")
    for _ in range(6):
        work.end(work.begun[-1])
    assert work.begun == ["a1", "b1", "c1", "a2", "b2", "a3"]


@pytest.mark.parametrize("work", [3], indirect=True)
def test_a_key_alone_gets_every_place_and_then_the_key_that_holds_fewest_goes_next(work):
    work.add("a1", "a2", "a3", "a4", "b1", "b2")
    assert work.begun == ["a1", "a2", "a3"]
    work.end("a1", "b1")
    assert work.begun[3:] == ["b1", "b2"]


def test_work_that_is_killed_as_it_waits_or_runs_leaves_its_place(work):
    work.add("a1", "b1", "c1")
    for name in ("b1", "a1"):
        work.greenlets[name].kill()
    gevent.idle()
    assert work.begun == ["a1", "c1"]
