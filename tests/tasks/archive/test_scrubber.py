"""Erased text leaves SQLite's files."""

import secrets
from zlib import crc32

import pytest
from sqlalchemy import text

from tokenspool.tasks.archive import scrubber
from tokenspool.tasks.batches.files import Upload
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.job import Link
from tokenspool.tasks.jobs.words import Search

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def on_disk(bench):
    return b"".join(each.read_bytes() for each in bench.database.file.parent.glob("archive.db*"))


def test_a_deleted_or_expired_text_leaves_the_file_the_log_and_the_index(bench):
    words = [f"{name}{secrets.token_hex(5)}" for name in ("kept", "deleted", "expired", "file")]
    ids = [
        bench.ended(
            request={"prompt": f"{word} " * 2000}, link=Link("", [{"a": word}]), retention=r
        )
        for word, r in zip(words, (999, 999, 99), strict=False)
    ]
    (file := Upload(bench.redis, "")).write(words[3].encode())
    file.finish("name", "batch", 999)
    bench.move()
    # The index leaves out the first digits of a term, if the one before it has them too.
    terms = [str(crc32(each.encode()) >> 1)[-6:] for each in words[:3]]
    assert all(each.encode() in on_disk(bench) for each in words + terms)
    bench.store.delete(ids[1])
    bench.files.delete(file.id)
    bench.redis.advance(99)
    bench.move()
    assert [each for each in words + terms if each.encode() in on_disk(bench)] == [
        words[0],
        terms[0],
    ]


def test_no_text_is_in_a_page_that_rows_share(bench):
    """SQLite leaves stray copies there, of about one deleted row in a thousand."""
    asked = {"request": {"prompt": "private"}, "metadata": {"a": "private"}}
    bench.ended(**asked, link=Link("", [{"a": "private"}]), tokens=[77])
    bench.move()
    with bench.database.reading() as connection:
        connection.execute(text("PRAGMA wal_checkpoint(TRUNCATE)"))
        size = connection.scalar(text("PRAGMA page_size"))
    data = on_disk(bench)
    pages = [data[start : start + size] for start in range(0, len(data), size)]
    # A tree's page begins with its kind, and an overflow page with the next one's number.
    assert {each[0] for each in pages if b"private" in each or b"<77>" in each} == {0}


def test_an_index_that_is_merged_again_and_again_gets_no_deeper(bench, monkeypatch):
    """SQLite 3.40 cannot read one that has been merged a thousand times."""
    monkeypatch.setattr(scrubber, "PAGES_PER_STEP", 1)
    kept = bench.ended(request={"prompt": " ".join(map(str, range(1500)))})
    for _ in range(15):
        job_id = bench.ended(request={"prompt": "77"})
        bench.move()
        bench.store.delete(job_id)
        bench.mover.finish()
    assert list(bench.store.newest(JobFilter(search=Search("77")))) == [kept]
    with bench.database.writing() as connection:
        connection.execute(text("INSERT INTO job_terms (job_terms) VALUES ('integrity-check')"))
        levels = connection.scalar(text("SELECT block FROM job_terms_data WHERE id = 10"))[4]
    assert levels <= (scrubber.KEPT_LEVELS + 3 if scrubber.LEVELS_PILE_UP else 64)
