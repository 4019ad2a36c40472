import random
from contextlib import suppress
from datetime import timedelta

import pytest

from tokenspool.tasks.errors import BudgetError
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.keys.budget import read_budget
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.keys.usage import Selection, add_up, read_tallies
from tokenspool.units import DAY


@pytest.fixture
def ann(bench):
    bench.redis.advance(DAY - bench.redis.now % DAY)
    return Keys(bench.redis).create("ann", tokens_per_day=250)[1]


def usage(bench):
    return dict(add_up(read_tallies(bench.redis, Selection())))


def test_every_end_counts_once_and_a_takeover_or_a_repeated_write_adds_nothing(bench, ann):
    done, failed, cancelled, deleted, unstarted = (bench.submit() for _ in range(5))
    bench.append(bench.claim("lost"), 0, [1, 2], cached_tokens=2)
    bench.wait(30)
    claims = {each.job_id: each for each in bench.claim_all(slots=4).claims}
    for _ in range(2):
        bench.append(claims[done], 2, [3], finish_reason="stop")
    bench.append(claims[failed], 0, [1], finish_reason="error", error={"code": "x"})
    bench.append(claims[cancelled], 0, [1, 2])
    bench.append(claims[deleted], 0, [1])
    for job_id in (cancelled, unstarted, done):
        bench.store.cancel(job_id)
    for job_id in (deleted, done):
        bench.store.delete(job_id)
    [(group, counts)] = usage(bench).items()
    assert (group.owner, group.model, counts) == ("", "model", (5, 4 * 3, 2, 3 + 1 + 2 + 1))


def test_jobs_reserve_their_tokens_and_give_back_what_they_leave(bench, ann):
    first, _ = (bench.submit(Admission(ann.id)) for _ in range(2))
    with pytest.raises(BudgetError, match="reserved 206") as refusal:
        bench.submit(Admission(ann.id))
    assert refusal.value.fits_today
    bench.append(bench.claim(), 0, [1] * 7, finish_reason="stop")
    assert bench.store.withdraw([bench.submit(Admission(ann.id))])
    bench.store.delete(first)
    assert read_budget(bench.redis, ann.id)[:3] == (250, 10, 103)


def test_a_new_day_has_a_new_budget_and_a_job_counts_on_the_day_that_it_ends(bench, ann):
    spec = JobSpec([1] * 150, 1)
    bench.submit(Admission(ann.id), spec=spec)
    bench.append(bench.claim(), 0, [1], finish_reason="length")
    with pytest.raises(BudgetError, match="starts again at") as refusal:
        bench.submit(Admission(ann.id), spec=spec)
    assert refusal.value.resets_at == bench.redis.now + DAY
    bench.submit(Admission(ann.id), spec=JobSpec([1], 9))
    overnight = bench.claim()
    bench.redis.advance(DAY)
    bench.submit(Admission(ann.id), spec=spec)
    bench.append(overnight, 0, [1], finish_reason="stop")
    assert read_budget(bench.redis, ann.id)[:3] == (250, 2, 151)
    first, second = usage(bench)
    assert second.day - first.day == timedelta(1)


@pytest.mark.parametrize("seed", range(3))
def test_jobs_that_grow_together_never_pass_the_budget_and_use_nearly_all_of_it(bench, ann, seed):
    chance, spec = random.Random(seed), JobSpec([1, 2], 900, is_open_ended=True)
    with suppress(BudgetError):
        while True:
            bench.submit(Admission(ann.id), spec=spec, budgeted=40)
    running = [(claim, 0) for claim in bench.claim_all(slots=9).claims]
    ids = [claim.job_id for claim, _ in running]
    while running:
        claim, after = running.pop(chance.randrange(len(running)))
        if length := bench.append(claim, after, [1] * chance.randint(1, 5)):
            running.append((claim, length))
    jobs = list(bench.store.get_all(ids))
    assert [job.finish_reason for job in jobs] == ["length"] * 5
    _, used, reserved, _ = read_budget(bench.redis, ann.id)
    assert 245 < used == sum(2 + len(bench.token_ids(each)) for each in ids) <= 250
    assert reserved == 0


def test_a_budget_that_is_added_counts_the_whole_day_and_one_that_is_lifted_leaks_nothing(
    bench, ann
):
    keys, admission = Keys(bench.redis), Admission(ann.id)
    reserving = bench.submit(admission)
    keys.update(ann, tokens_per_day=None)
    free = bench.submit(admission, spec=JobSpec([1], 500))
    claims = {each.job_id: each for each in bench.claim_all(slots=2).claims}
    bench.append(claims[reserving], 0, [1] * 97, finish_reason="stop")
    keys.update(ann, tokens_per_day=120)
    bench.append(claims[free], 0, [1] * 9, finish_reason="stop")
    assert read_budget(bench.redis, ann.id)[:3] == (120, 110, 0)
