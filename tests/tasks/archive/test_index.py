"""Lists and searches give the same jobs, wherever those are."""

import random

from tests.tasks.jobs.test_words import CASES
from tokenspool.tasks.archive import index
from tokenspool.tasks.jobs import listing, store
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.listing import Listing
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.jobs.words import Search


def listed(bench, before=None, **wanted):
    return [job.id for job in Listing(bench.store, JobFilter(**wanted)).jobs(before)]


def submit_all(bench, jobs, owner=""):
    ids = bench.store.submit(bench.model.queue, jobs, Admission(owner)).ids
    for each in ids:
        bench.store.cancel(each)
    return ids


def test_a_search_finds_the_same_in_any_script(bench):
    ids = [bench.ended(request={"prompt": text}) for _, text, _ in CASES]
    before = [listed(bench, search=Search(wanted)) for wanted, _, _ in CASES]
    assert [i in found for i, found in zip(ids, before, strict=True)] == [c[2] for c in CASES]
    bench.move()
    assert [listed(bench, search=Search(wanted)) for wanted, _, _ in CASES] == before


def test_a_search_finds_the_last_word_that_was_held_back_for_a_stop_string(bench):
    job_id = bench.submit()
    bench.append(bench.claim(), 0, [1], held=" world", finish_reason="length")
    assert listed(bench, search=Search("world")) == [job_id]
    bench.move()
    assert listed(bench, search=Search("world")) == [job_id]


def test_a_search_matches_no_part_of_an_id(bench):
    named = bench.ended(request={"prompt": "first"})
    naming = bench.ended(request={"prompt": f"see {named}"})
    bench.move()
    parts = ("job", named[4:], named[:12], named[-12:], naming[4:], naming[-12:])
    assert [each for each in parts if listed(bench, search=Search(each))] == []
    assert listed(bench, search=Search(f"see {named}")) == [naming]


def test_a_number_among_three_hundred_finds_the_three_that_have_it_and_reads_no_others(
    bench, monkeypatch
):
    jobs = [bench.new_job(request={"prompt": f"filler {n % 100}"}) for n in range(300)]
    three = submit_all(bench, jobs)[41::100][::-1]
    assert listed(bench, search=Search("filler 41")) == three
    bench.move()
    monkeypatch.setattr(listing, "MAX_JOBS_READ", 4)
    for wanted in ("filler 41", '"filler 41"', "41"):
        assert listed(bench, search=Search(wanted)) == three


def test_every_filter_lists_each_job_once_and_in_order_while_they_move(bench, monkeypatch):
    monkeypatch.setattr(store, "JOBS_PER_SCAN", 20)
    draw = random.Random(1)
    for owner in ("ann", "bob"):
        # Many share a microsecond, and some the bits after it too.
        ids = [
            f"job_{draw.randrange(8):014x}{draw.randrange(9):03x}{draw.getrandbits(92):023x}"
            for _ in range(80)
        ]
        jobs = [
            bench.new_job(
                id=each,
                priority=draw.choice(["low", "high"]),
                metadata={"n": n % 3},
                stays=n % 9 == 0,
            )
            for n, each in enumerate(ids)
        ]
        submit_all(bench, jobs, owner)
    bench.submit()
    bench.append(bench.claim(), 0, [1], finish_reason="stop")
    bench.submit()
    filters = [
        {},
        {"owner": "ann", "priority": "low"},
        {"metadata": {"n": "1"}, "model": "model"},
        {"model": "other"},
        {"statuses": ["completed", "queued"]},
        {"statuses": ["failed", "cancelled"], "before": ids[0]},
    ]
    before = [listed(bench, **each) for each in filters]
    assert (before[0], len(before[4])) == (sorted(before[0], reverse=True), 2)
    assert len(before[0]) == 162 > index.IDS_PER_PAGE
    under_way = bench.store.newest()
    first = next(under_way)
    bench.move()
    assert [first, *under_way] == before[0]
    assert [listed(bench, **each) for each in filters] == before
