from collections import deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenspool.workers.engine.results import Failure
from tokenspool.workers.pooling.batcher import Batcher, Embedding


class Encoder:
    """An input's vector is its first token and its length."""

    def __init__(self, room=1000):
        self.steps, self._room = [], room

    def __call__(self, inputs):
        if sum(map(len, inputs)) > self._room:
            raise MemoryError
        self.steps.append(list(map(len, inputs)))
        return np.array([[each[0], len(each)] for each in inputs], np.float32)


def job(key, lengths, priority=0, scope=""):
    return Embedding(key, deque([key] * length for length in lengths), priority, scope)


def drain(batcher, *jobs):
    for each in jobs:
        batcher.add(each)
    results = []
    while batcher.busy:
        results += batcher.step()
    return results


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(1, 40), min_size=1), min_size=1, max_size=5))
def test_each_job_gets_its_vectors_in_order_from_steps_within_the_bounds(jobs):
    encoder, jobs = Encoder(), [sorted(each, reverse=True) for each in jobs]
    results = drain(Batcher(encoder, 32, 3), *(job(*each) for each in enumerate(jobs)))
    for key, lengths in enumerate(jobs):
        own = [each for each in results if each.key == key]
        vectors = [np.frombuffer(v, "<f4").tolist() for each in own for v in each.vectors]
        assert vectors == [[key, length] for length in lengths]
        assert [each.is_last for each in own] == [False] * (len(own) - 1) + [True]
    for step in encoder.steps:
        assert len(step) == 1 or len(step) * max(step) <= 32
        assert len(step) * max(step) - sum(step) <= 3


def test_small_jobs_share_a_step():
    drain(Batcher(encoder := Encoder(), 32, 3), job(0, [5]), job(1, [4]), job(2, [5]))
    assert encoder.steps == [[5, 4, 5]]


def test_a_short_job_waits_one_step_for_a_long_one_and_none_for_a_less_urgent_one():
    jobs = job(0, [20] * 3, priority=2), job(1, [30] * 3), job(2, [2])
    assert [each.key for each in drain(Batcher(Encoder(), 32, 0), *jobs)] == [1, 2, 1, 1, 0, 0, 0]


def test_a_key_s_query_waits_one_step_for_all_of_another_s_jobs():
    many = [job(key, [30] * 2, scope="ann") for key in range(3)]
    results = drain(Batcher(Encoder(), 32, 0), *many, job(9, [2], scope="bob"))
    assert [each.key for each in results] == [0, 9, 1, 2, 0, 1, 2]


def test_a_key_that_another_s_urgent_job_outranks_leads_every_fourth_step():
    jobs = job(0, [30] * 9, 0, "ann"), job(1, [2], 1, "bob"), job(2, [20] * 2, 2, "eve")
    leaders = [each.key for each in drain(Batcher(Encoder(), 32, 0), *jobs)]
    assert leaders == [0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 2]


def test_steps_shrink_until_they_fit_the_memory_and_only_an_input_too_large_alone_fails():
    results = drain(Batcher(Encoder(room=10), 32, 0), job(0, [4] * 8), job(1, [11]))
    assert sum(len(each.vectors) for each in results if each.key == 0) == 8
    assert Failure(1, "memory ran out for an input of 11 tokens") in results
