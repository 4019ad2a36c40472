"""Erased text leaves the files of the Redis that we run."""

import secrets

import pytest

from benchmarks.rig import wait_for
from tests.store_bench import Bench
from tokenspool.commands.server.up import erasure
from tokenspool.commands.server.up.aof import snapshot_name
from tokenspool.commands.server.up.storage import own_redis
from tokenspool.tasks.batches.files import Files, Upload
from tokenspool.tasks.start import connect

pytestmark = pytest.mark.usefixtures("redis_program")


def is_on_disk(folder, text):
    try:
        return any(text.encode() in each.read_bytes() for each in folder.rglob("*.[ar][od][fb]"))
    except FileNotFoundError:  # A rewrite has just replaced it.
        return is_on_disk(folder, text)


def ended_job(bench, retention=3600, **request):
    """Its id, and text of it that no compression hides."""
    text = secrets.token_urlsafe(9)
    job_id = bench.submit(request={"prompt": text, **request}, retention=retention)
    bench.store.cancel(job_id)
    return job_id, text


def test_a_clean_stop_leaves_nothing_that_was_deleted_expired_or_not_to_be_stored(tmp_path):
    with own_redis(tmp_path) as own:
        bench = Bench(connect(own.url))
        bench.redis.call("CONFIG", "SET", "rdbcompression", "no")
        jobs = [ended_job(bench), ended_job(bench, 0.001), ended_job(bench, 60, store=False)]
        kept = [ended_job(bench)[1], ended_job(bench, 50)[1]]
        bench.store.delete(jobs[0][0])
        (upload := Upload(bench.redis, "")).write(b"a file's text")
        upload.finish("name", "batch", 60)
        Files(bench.redis).delete(upload.id)
        gone = ["a file's text", *(text for _, text in jobs)]
        assert all(is_on_disk(tmp_path, text) for text in gone)
    assert [text for text in gone + kept if is_on_disk(tmp_path, text)] == kept


def test_while_it_runs_it_rewrites_its_file_after_an_erasure_and_only_then(tmp_path, monkeypatch):
    monkeypatch.setattr(erasure, "REWRITE_EVERY", 0)
    monkeypatch.setattr(erasure, "LOOK_EVERY", 0)
    with own_redis(tmp_path) as own:
        bench, first = Bench(connect(own.url)), snapshot_name(tmp_path)
        job_id, text = ended_job(bench)
        own.keep_running()
        assert bench.redis.info()["aof_rewrites"] == 0
        bench.store.delete(job_id)

        def is_settled():
            own.keep_running()
            return bench.redis.call("HGET", "tokenspool:store", "erasures") == "0"

        wait_for(is_settled)
        assert (snapshot_name(tmp_path) != first, is_on_disk(tmp_path, text)) == (True, False)


def test_what_a_killed_server_had_erased_goes_at_the_next_start(tmp_path):
    with own_redis(tmp_path) as own:
        bench = Bench(connect(own.url))
        job_id, text = ended_job(bench)
        bench.store.delete(job_id)
        (tmp_path / "temp-rewriteaof-1.aof").write_text(text)
        own.child.process.kill()
        own.child.process.wait()
    assert is_on_disk(tmp_path, text)
    with own_redis(tmp_path):
        pass
    assert not is_on_disk(tmp_path, text)
