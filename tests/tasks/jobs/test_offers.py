"""The store's contract for workers of one model that differ in what they can run."""

import random
from dataclasses import fields, replace

import pytest

from tests.store_bench import Bench
from tokenspool.tasks.jobs.spec import ABILITIES, BASIC_FIELDS, PRIORITIES, JobSpec
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.models.model import Offer


def with_offer(bench, *offer, **more):
    return Bench(bench.redis, offer=Offer(*offer, **more))


def of_length(tokens, **more):
    return JobSpec([1], tokens - 1, **more)


def reason(bench, job_id):
    return bench.store.get(job_id).waiting_reason


def test_a_short_context_passes_over_a_long_job_which_keeps_its_place(bench):
    small, large = with_offer(bench, 100), with_offer(bench, 101)
    long, short, later = (bench.submit(spec=of_length(n)) for n in (101, 100, 101))
    assert small.claim("small").job_id == short
    assert small.claim("small") is None
    assert [large.claim("large").job_id for _ in range(2)] == [long, later]


def test_every_claim_is_the_first_job_that_a_search_of_the_whole_queue_finds(real_bench):
    bench, dice, waiting = real_bench, random.Random(1), {}
    edges = [n + d for n in (32, 1024, 65536) for d in (-1, 0, 1)]

    abilities = [(), ("logprobs",), ABILITIES]

    def some_length():
        return dice.choice([dice.choice(edges), dice.randint(2, 70_000)])

    claimed = 0
    for order in range(1500):
        if (action := dice.random()) < 0.5:
            uses = dice.choice([{}, {}, {"logprobs": 0}, {"grammar": "g", "logprobs": 1}])
            spec, priority = of_length(some_length(), **uses), dice.randrange(3)
            job_id = bench.submit(spec=spec, priority=PRIORITIES[priority])
            waiting[job_id] = ((priority, order), spec.max_tokens + 1, set(uses))
        elif action < 0.6 and waiting:
            bench.store.cancel(job_id := dice.choice(list(waiting)))
            del waiting[job_id]
        else:
            bench.offer = offer = Offer(dice.choice(edges), abilities=dice.choice(abilities))
            met = [
                (rank, job_id)
                for job_id, (rank, length, needs) in waiting.items()
                if length <= offer.context_length and needs <= set(offer.abilities)
            ]
            claim = bench.claim()
            assert (claim and claim.job_id) == (min(met)[1] if met else None)
            if claim and dice.random() < 0.3:
                bench.worker().release([claim.lease], "released")
            elif claim:
                claimed += 1
                del waiting[claim.job_id]
    assert claimed > 200
    for job_id in waiting:
        bench.store.cancel(job_id)
    assert not [name for name in bench.key_names() if ":lane" in name and "slots" not in name]


def test_a_claim_makes_as_many_calls_however_many_jobs_it_cannot_take(real_bench, server):
    def calls_behind(more):
        # On a busy machine, one call with them all would outlast the client's timeout.
        for _ in range(more // 50):
            jobs = [real_bench.new_job(spec=of_length(1001 + n)) for n in range(50)]
            real_bench.store.submit(real_bench.model.queue, jobs, Admission())
        job_id = real_bench.submit()
        server.client.config_resetstat()
        assert real_bench.claim().job_id == job_id
        assert real_bench.claim() is None
        counts = server.client.info("commandstats")
        return sum(each["calls"] for name, each in counts.items() if "fcall" not in name)

    calls_behind(50)  # A lane's first slot costs a call more.
    assert calls_behind(50) == calls_behind(3000)


def test_a_new_offer_finds_the_jobs_that_waited_before_it_came(real_bench):
    for _ in range(12):
        jobs = [real_bench.new_job(spec=of_length(3000)) for _ in range(100)]
        real_bench.store.submit(real_bench.model.queue, jobs, Admission())
    last = real_bench.submit(spec=of_length(2000))
    assert with_offer(real_bench, 2000).claim().job_id == last


def test_every_field_beyond_the_basic_ones_is_a_need_once_a_job_uses_it():
    assert JobSpec([1], 1, temperature=1, seed=3).needs == []
    assert JobSpec([1], 1, logprobs=0, prompt_logprobs=True).needs == [
        "logprobs",
        "prompt_logprobs",
    ]
    assert {each.name for each in fields(JobSpec)} <= {*Offer(1).abilities, *BASIC_FIELDS, "images"}


def test_a_job_that_no_worker_meets_says_why_and_never_fails_for_it(bench):
    plain = with_offer(bench, 500, abilities=("logprobs",))
    long, strict = bench.submit(spec=of_length(900)), bench.submit(spec=of_length(9, grammar="g"))
    fitting = bench.submit()
    assert reason(bench, fitting)["code"] == "no_worker"
    bench.redis.advance(3600)
    plain.wait(6, beating=[("plain", 1, [])])
    assert reason(bench, fitting) is None
    assert reason(bench, long)["code"] == "context_too_short"
    assert "900 tokens, and the longest on offer is 500" in reason(bench, long)["message"]
    assert "supports grammar" in reason(bench, strict)["message"]
    assert [each.is_unmet for each in bench.store.progress([long, strict, fitting])] == [1, 1, 0]
    assert [bench.claim().job_id for _ in range(2)] == [long, strict]
    assert reason(bench, long) is None


def test_messages_go_only_to_the_offers_that_meet_a_job(bench):
    bench.beat("large", 1), with_offer(bench, 100).beat("small", 4)
    jobs = [bench.new_job(spec=of_length(n)) for n in (100, 101, 101)]
    bench.store.submit(bench.model.queue, jobs, Admission())
    assert bench.messages == [("small", 1), ("large", 1)]


@pytest.mark.parametrize("has_larger", [True, False])
def test_a_job_without_max_tokens_starts_anywhere_and_moves_when_it_fills_a_context(
    bench, has_larger
):
    small = with_offer(bench, 3)
    job_id = bench.submit(spec=of_length(1000, is_open_ended=True))
    claim = small.claim("small")
    if not has_larger:
        bench.redis.advance(1)
        with_offer(bench, 3)  # It starts in the larger one's place.
    assert bench.append(claim, 0, [7, 8], finish_reason="outgrown") is None
    job = bench.store.get(job_id)
    ending = ("queued", None, "outgrown") if has_larger else ("completed", "length", "completed")
    assert (job.status, job.finish_reason, job.history[0].outcome) == ending
    assert small.claim("small") is None
    assert not has_larger or bench.claim("large").tokens == 2


def test_a_job_that_waits_for_a_longer_context_ends_with_its_text_when_that_offer_goes(bench):
    small = with_offer(bench, 3)
    job_id = bench.submit(spec=of_length(1000, is_open_ended=True))
    bench.append(small.claim("small"), 0, [7, 8], held="!", finish_reason="outgrown")
    small.wait(6, beating=[("small", 1, [])])
    assert reason(bench, job_id)["code"] == "context_too_short"
    bench.redis.advance(600)
    small.wait(1, beating=[("small", 1, [])])
    job = bench.store.get(job_id)
    assert (job.status, job.finish_reason, job.text) == ("completed", "length", "<7><8>!")
    assert "tokenspool:outgrown" not in bench.key_names()


def test_min_tokens_counts_towards_the_context_of_a_job_without_max_tokens(bench):
    spec = of_length(1000, is_open_ended=True)
    _, modest = bench.submit(spec=replace(spec, min_tokens=100)), bench.submit(spec=spec)
    assert with_offer(bench, 100).claim().job_id == modest


def test_low_jobs_make_way_only_for_jobs_that_their_worker_can_run(bench):
    small = with_offer(bench, 200)
    for _ in range(3):
        bench.submit(priority="low")
    leases = [small.claim().lease for _ in range(3)]
    for _ in range(5):
        bench.submit(spec=of_length(900))
    assert small.preempt() == ([], [])
    fitting = bench.submit()
    with_offer(bench, 10).beat("too small to help", 8)
    assert small.preempt() == (leases[2:], [fitting])
