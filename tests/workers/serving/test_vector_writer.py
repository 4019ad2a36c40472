from types import SimpleNamespace

import pytest

from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.leases import Claim
from tokenspool.workers.engine.results import Interruption, Vectors
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.vector_writer import VectorWriter
from tokenspool.workers.serving.writer import MAX_BYTES_PER_WRITE

SIZE = 4096


class Store:
    def __init__(self):
        self.writes, self.is_away, self.is_full = [], False, False

    def add(self, writes):
        if self.is_away:
            raise RedisAwayError("as scripted")
        if self.is_full:
            return ["no_room"] * len(writes)
        self.writes += writes
        return ["over" if each.finish_reason else "stored" for each in writes]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_backlog_goes_in_bounded_writes_before_its_attempt_ends(is_interrupted):
    store, over = Store(), []
    writer = VectorWriter(SimpleNamespace(vectors=store), None, over.extend)
    attempt = Attempt(Claim("job", "lease", 1, 1, 0, False, ""), None)
    vectors = [bytes([number]) * SIZE for number in range(100)]
    writer.deliver([Vectors(attempt, vectors[:50], is_last=False)])
    store.is_away = True
    with pytest.raises(RedisAwayError):
        writer.write()
    store.is_away, store.is_full = False, True
    assert not writer.write()
    store.is_full = False
    writer.deliver([Vectors(attempt, vectors[50:], is_last=not is_interrupted)])
    writer.deliver([Interruption(attempt)] * is_interrupted)
    for _ in range(4):
        assert not over
        writer.write()
    assert over == [attempt]
    assert [vector for each in store.writes for vector in each.vectors] == vectors
    assert all(each.vectors[0] == vectors[each.after] for each in store.writes)
    assert max(len(each.vectors) for each in store.writes) * SIZE <= MAX_BYTES_PER_WRITE + SIZE
    ending = None if is_interrupted else "stop"
    assert [each.finish_reason for each in store.writes] == [None, None, None, ending]
