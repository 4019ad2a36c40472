import itertools
from types import SimpleNamespace

import gevent
import pytest

from tokenspool.web.http.request import time_slices
from tokenspool.web.http.request.time_slices import SLICE_SECONDS, TimeSlices


@pytest.fixture
def pace(monkeypatch):
    """Each look at its clock takes 0.4 slices."""
    clock = itertools.count(step=0.4 * SLICE_SECONDS)
    monkeypatch.setattr(time_slices, "time", SimpleNamespace(monotonic=clock.__next__))
    return TimeSlices()


def test_others_run_once_a_slice_is_over_and_not_before(pace):
    other = gevent.spawn(lambda: None)
    for _ in range(3):
        pace()
    assert not other.ready()
    pace()
    assert other.ready()


def test_a_wait_begins_a_new_slice(pace):
    for _ in range(3):
        pace()
    gevent.sleep(0)
    other = gevent.spawn(lambda: None)
    pace()
    assert not other.ready()
    other.join()
