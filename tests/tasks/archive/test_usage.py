import pytest

from tokenspool.tasks.archive import usage
from tokenspool.tasks.archive.usage import archived_tallies, copy_tallies, move_usage
from tokenspool.tasks.keys.usage import Selection, add_up, read_tallies
from tokenspool.tasks.redis.client import key
from tokenspool.units import DAY


def end_job(bench):
    bench.store.cancel(bench.submit())


def in_redis(bench):
    return list(read_tallies(bench.redis, Selection()))


def jobs_by_day(bench, database):
    tallies = in_redis(bench) + archived_tallies(database, Selection(), 100)
    return [counts[0] for _, counts in add_up(tallies)]


def test_a_move_that_dies_or_comes_late_loses_and_doubles_nothing(
    real_bench, database, monkeypatch
):
    bench = real_bench
    end_job(bench)
    stale = in_redis(bench)
    move_usage(bench.redis, database, 0)
    end_job(bench)
    assert jobs_by_day(bench, database) == [2]
    bench.redis.advance(DAY)
    end_job(bench)

    def die_after_commit(*arguments):
        copy_tallies(*arguments)
        raise SystemExit

    with monkeypatch.context() as patched:
        patched.setattr(usage, "copy_tallies", die_after_commit)
        with pytest.raises(SystemExit):
            move_usage(bench.redis, database, 0)
    assert (jobs_by_day(bench, database), len(in_redis(bench))) == ([2, 1], 2)
    move_usage(bench.redis, database, 0)
    copy_tallies(database, stale)
    assert (jobs_by_day(bench, database), len(in_redis(bench))) == ([2, 1], 1)


def test_a_job_that_ends_during_a_move_at_midnight_is_kept(real_bench, database, monkeypatch):
    def copy_at_midnight(*arguments):
        end_job(real_bench)
        real_bench.redis.advance(DAY)
        copy_tallies(*arguments)

    end_job(real_bench)
    monkeypatch.setattr(usage, "copy_tallies", copy_at_midnight)
    move_usage(real_bench.redis, database, 0)
    assert jobs_by_day(real_bench, database) == [2]


def test_a_day_that_redis_has_lost_goes_on_from_what_was_archived(real_bench, database):
    end_job(real_bench)
    move_usage(real_bench.redis, database, 0)
    real_bench.redis.call("DEL", *real_bench.redis.call("KEYS", key("*usage*")))
    real_bench.redis.advance(0.001)
    end_job(real_bench)
    move_usage(real_bench.redis, database, 0)
    assert jobs_by_day(real_bench, database) == [2]
