import pytest

from benchmarks.rig import wait_for
from tokenspool.tasks.batches.files import CHUNK_BYTES, Files, Upload
from tokenspool.tasks.batches.lease import BatchLease, Entry, LeaseLostError, Result
from tokenspool.tasks.batches.listing import listed
from tokenspool.tasks.batches.store import Batches, NewBatch
from tokenspool.tasks.errors import FileGoneError, OwnerFullError, RedisFullError
from tokenspool.tasks.jobs.store import JOBS_PER_CALL
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.redis.client import RedisClient


def stored(redis, content=b"x", seconds=60, owner=""):
    upload = Upload(redis, owner)
    upload.write(content)
    upload.finish("in.jsonl", "batch", seconds)
    return upload.id


def created(redis, admission=None, file=None, retention=60):
    admission = admission or Admission()
    file = file or stored(redis, owner=admission.owner)
    return Batches(redis).create(NewBatch(file, "/v1/jobs", "1m", 60, retention, {}, {}), admission)


def started(redis, total, **how):
    created(redis, **how)
    lease = BatchLease.adopt(redis)
    lease.start({"": total})
    return lease


def result(line, file="output"):
    return Result(Entry(line, 0, 10 * line, "a"), file, [b"%d\n" % line], 2, 2, 1)


def content(redis, file_id):
    return b"".join(Files(redis).read(Files(redis).get(file_id)))


def test_any_bytes_come_back_from_any_offset(bench):
    data = bytes(range(256)) * 2100
    file = Files(bench.redis).get(stored(bench.redis, data))
    for offset in (0, 5, CHUNK_BYTES, 2 * CHUNK_BYTES + 1, len(data)):
        assert b"".join(Files(bench.redis).read(file, offset)) == data[offset:]


def test_a_result_that_is_written_twice_counts_once(bench):
    lease = started(bench.redis, 3)
    for _ in range(2):
        lease.record([Entry(1, 0, 10, "a", ["job_1"])])
        lease.settle([result(2, "error"), result(1)])
    assert lease.flight() == []
    lease.settle([result(3)])
    batch = Batches(bench.redis).get(lease.batch_id)
    assert (batch.status, batch.usage["prompt_tokens"]) == ("completed", 6)
    assert content(bench.redis, batch.output_file) == b"1\n3\n"
    assert content(bench.redis, batch.error_file) == b"2\n"


def test_a_feeder_whose_lease_lapsed_cannot_write_and_the_next_has_its_lines(bench):
    old, entry = started(bench.redis, 2), Entry(1, 0, 10, "a", ["job_1"])
    old.record([entry])
    assert BatchLease.adopt(bench.redis) is None
    bench.redis.advance(6)
    new = BatchLease.adopt(bench.redis)
    with pytest.raises(LeaseLostError):
        old.settle([result(1)])
    batch = Batches(bench.redis).get(new.batch_id)
    assert (new.flight(), batch.line, batch.offset, batch.completed) == ([entry], 1, 10, 0)


def test_the_feeder_hears_of_a_pause_a_closed_window_and_a_cancel(bench):
    lease, batches = started(bench.redis, 1), Batches(bench.redis)
    for verb, order in [("pause", "pause"), ("resume", "run"), ("pause", "pause")]:
        batches.control(lease.batch_id, verb)
        assert lease.hold() == order
    bench.redis.advance(61)
    assert lease.hold() == "expire"
    for verb in ("cancel", "resume"):
        batches.control(lease.batch_id, verb)
        assert lease.hold() == "cancel"


def test_an_owner_has_its_own_files_and_a_limit_of_open_batches(bench):
    ann = Admission("ann", max_open=1)
    with pytest.raises(FileGoneError):
        created(bench.redis, ann, stored(bench.redis, owner="bob"))
    first = created(bench.redis, ann)
    with pytest.raises(OwnerFullError):
        created(bench.redis, ann)
    Batches(bench.redis).control(first, "cancel")
    second = created(bench.redis, ann)
    assert list(listed(bench.redis, "batch", "ann")) == [second, first]
    assert list(listed(bench.redis, "batch", "bob")) == []


def test_a_file_outlasts_its_time_while_in_use_and_then_everything_goes(bench):
    redis, before = RedisClient(bench.redis.pool), bench.key_names()
    file = stored(redis, seconds=1, owner="ann")
    lease = started(redis, 1, admission=Admission("ann", idempotency="k"), file=file, retention=0.1)
    assert Files(redis).delete(file) == lease.batch_id
    unused = stored(redis, seconds=1)
    wait_for(lambda: lease.hold() and not Files(redis).get(unused))
    assert content(redis, file) == b"x"
    lease.settle([result(1)])
    wait_for(lambda: not BatchLease.adopt(redis) and bench.key_names() == before)


def test_a_full_redis_takes_no_file_or_batch_but_lets_one_end(real_bench, server):
    redis = real_bench.redis
    lease, file = started(redis, 1), stored(redis)
    server.client.config_set("maxmemory", int(server.client.info()["used_memory"] * 1.2))
    with pytest.raises(RedisFullError):
        stored(redis)
    with pytest.raises(RedisFullError):
        created(redis, file=file)
    server.client.config_set("maxmemory", 1)
    Batches(redis).control(lease.batch_id, "cancel")
    lease.settle([result(1, "error")])
    assert Batches(redis).get(lease.batch_id).status == "cancelled"
    assert Files(redis).delete(file) is None


def long_result(line, pieces):
    return Result(Entry(line, 0, 10 * line, "a"), "output", pieces, 2 * CHUNK_BYTES)


def half_written():
    yield b"x" * CHUNK_BYTES
    raise InterruptedError


def test_a_long_result_is_in_its_file_whole_or_not_at_all(bench):
    lease, long = started(bench.redis, 4), [b"a" * CHUNK_BYTES, b"b" * CHUNK_BYTES]
    for results in ([result(1)], [long_result(2, long)], [result(3), long_result(4, long)]):
        with pytest.raises(InterruptedError):
            lease.settle([long_result(4, half_written())])
        lease.settle(results)
    batch = Batches(bench.redis).get(lease.batch_id)
    expected = b"".join([b"1\n", *long, b"3\n", *long])
    assert (batch.status, content(bench.redis, batch.output_file)) == ("completed", expected)
    assert Files(bench.redis).get(batch.output_file).size == len(expected)


def test_a_batch_that_fails_leaves_no_half_written_result(bench):
    lease = started(bench.redis, 1)
    with pytest.raises(InterruptedError):
        lease.settle([long_result(1, half_written())])
    lease.fail([])
    assert sum(":chunks:" in name for name in bench.key_names()) == 1


def test_all_jobs_of_a_line_go_with_its_result(bench):
    ids = [bench.submit() for _ in range(JOBS_PER_CALL + 2)]
    started(bench.redis, 1).settle([result(1)._replace(entry=Entry(1, 0, 10, "a", ids))])
    assert not any(bench.store.progress(ids))


def test_takeovers_are_counted_until_a_feeder_gets_somewhere(bench):
    def taken_over():
        bench.redis.advance(6)
        return BatchLease.adopt(bench.redis)

    assert started(bench.redis, 2).takeovers == 0
    assert taken_over().takeovers == 1
    for progress in (BatchLease.forget_takeovers, lambda lease: lease.settle([result(1)])):
        lease = taken_over()
        assert lease.takeovers == 2
        progress(lease)
        assert taken_over().takeovers == 1


def test_a_batch_is_taken_over_within_a_lease_after_the_clock_is_set_back(bench):
    batch_id = created(bench.redis)
    bench.wait(1)
    assert BatchLease.adopt(bench.redis)
    bench.redis.advance(-3600)
    bench.wait(1)
    assert not BatchLease.adopt(bench.redis)
    bench.wait(6)
    assert BatchLease.adopt(bench.redis).batch_id == batch_id
