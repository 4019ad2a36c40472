"""Logs whose entries hold one token or several."""

import json
from itertools import accumulate

import pytest

from tokenspool.tasks.jobs import store
from tokenspool.tasks.jobs.events import (
    End,
    Token,
    check_after,
    load_entry,
    next_check,
    pack_tokens,
)
from tokenspool.tasks.jobs.leases import Append
from tokenspool.tasks.redis.client import key

IDS = list(range(100, 112))
TEXTS = [f"<{each}>" for each in IDS]


def pack(bench, claim, start, stop, **more):
    stored = pack_tokens(check_after(0, IDS[:start]), IDS[start:stop], TEXTS[start:stop], ())
    text = "".join(TEXTS[start:stop])
    append = Append(claim.job_id, claim.lease, start, stop - start, stored, text, **more)
    return bench.worker().append([append])


@pytest.fixture
def job_id(bench):
    """Two single tokens, then entries of seven and of three, and the end."""
    job_id, claim = bench.submit(), bench.claim()
    bench.append(claim, 0, IDS[:1]), bench.append(claim, 1, IDS[1:2])
    pack(bench, claim, 2, 9)
    pack(bench, claim, 9, 12, held="!", finish_reason="length")
    return job_id


def test_any_stretch_can_be_read_wherever_its_entries_begin_and_end(bench, job_id):
    _, *checks = accumulate(IDS, next_check, initial=0)
    *tokens, end = whole = list(bench.store.events(job_id))
    assert tokens == list(map(Token, range(1, 13), IDS, TEXTS, checks))
    assert (type(end), end.id) == (End, 13)
    for first in range(1, 15):
        for limit in (1, 3, 512):
            assert bench.store.read(job_id, first, limit).events == whole[first - 1 :][:limit]


@pytest.mark.parametrize("page", [1, 2, 5, 256])
def test_a_takeover_reads_the_token_ids_of_every_form(bench, job_id, monkeypatch, page):
    monkeypatch.setattr(store, "ENTRIES_PER_PAGE", page)
    assert (bench.store.token_ids(job_id), bench.store.token_ids("gone")) == (IDS, [])


def test_an_answer_that_is_not_streamed_reads_no_single_tokens(bench, job_id):
    token, end = bench.store.answer_events(bench.store.get(job_id))
    assert (token.text + end.text, end.usage["completion_tokens"]) == ("".join(TEXTS) + "!", 12)


def test_an_entry_that_the_log_has_in_part_is_not_written(bench):
    job_id, claim = bench.submit(), bench.claim()
    assert pack(bench, claim, 0, 3).lengths == pack(bench, claim, 0, 3).lengths == [3]
    assert pack(bench, claim, 0, 5, finish_reason="length").lengths == [3]
    assert (bench.token_ids(job_id), bench.store.get(job_id).status) == (IDS[:3], "running")


def test_a_plain_entry_is_written_only_under_the_lease_and_where_the_log_ends(bench):
    job_id, claim = bench.submit(), bench.claim()
    pack(bench, claim, 0, 2)
    for start, stop, logged in ((3, 5, 2), (2, 5, 5), (2, 5, 5), (2, 7, 5), (5, 7, 7)):
        assert pack(bench, claim, start, stop, is_plain=True).lengths == [logged]
    bench.worker().release([claim.lease], "released")
    assert pack(bench, claim, 7, 9, is_plain=True).lengths == [None]
    assert (bench.token_ids(job_id), bench.store.get(job_id).text) == (IDS[:7], "".join(TEXTS[:7]))


@pytest.mark.parametrize("texts", [["", ""], ["a", "", '"é\n'], ["\x7f", ""], ["a\x7fb", "c"]])
def test_any_texts_come_back_from_an_entry_as_they_were(texts):
    stored = pack_tokens(0, IDS[: len(texts)], texts, ())
    assert [token.text for token in load_entry(9, json.loads(stored))] == texts


def test_a_job_counts_as_read_only_while_its_tokens_have_a_listener(bench):
    job_id, claim = bench.submit(), bench.claim()
    with bench.redis.commands() as client, client.pubsub() as listener:
        for start, topic, read in ((0, key("ends"), set()), (2, key("events", job_id), {0})):
            listener.subscribe(topic)
            assert listener.get_message(timeout=30)["type"] == "subscribe"
            assert pack(bench, claim, start, start + 2).read == read
        assert listener.get_message(timeout=30)["data"].startswith("4 [[")
