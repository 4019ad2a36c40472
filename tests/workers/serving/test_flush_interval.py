import pytest

from tokenspool.workers.serving.flush_interval import FlushInterval


def seconds_for(jobs, rate):
    interval = FlushInterval()
    interval.adapt(0, jobs)
    interval.count(jobs * rate)
    interval.adapt(1, jobs)
    return interval.seconds


@pytest.mark.parametrize(("jobs", "rate"), [(1, 5), (1, 90), (2, 60), (16, 15), (256, 5)])
def test_on_a_quiet_worker_or_for_a_slow_job_a_flush_comes_before_the_next_token(jobs, rate):
    assert seconds_for(jobs, rate) < 1 / rate


@pytest.mark.parametrize(("jobs", "rate"), [(1, 250), (16, 60), (256, 40), (1, 5000), (999, 999)])
def test_a_busy_worker_s_tokens_share_an_entry_and_wait_120_ms_at_most(jobs, rate):
    assert 3 / rate < seconds_for(jobs, rate) <= 0.12
