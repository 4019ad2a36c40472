import signal

import pytest

from tests.store_bench import Bench
from tokenspool.errors import StartError
from tokenspool.tasks.errors import DiskFullError, RedisAwayError, RedisFullError
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.redis.client import ACL, key
from tokenspool.tasks.redis.library import FORMAT
from tokenspool.tasks.start import connect


def test_a_full_redis_refuses_new_jobs_and_lets_the_others_end(real_bench, server):
    bench = real_bench
    running, queued, cancelled = bench.submit(), bench.submit(), bench.submit()
    claim = bench.claim()
    used = server.client.info()["used_memory"]
    server.client.config_set("maxmemory", int(used / 0.85))
    with pytest.raises(RedisFullError):
        bench.submit()

    server.client.config_set("maxmemory", used // 2)
    assert bench.beat("w1", 2, [claim.lease]).lost == []
    bench.append(claim, 0, [1, 2], finish_reason="stop")
    bench.append(bench.claim(), 0, [3], finish_reason="stop")
    bench.store.cancel(cancelled)
    assert [bench.token_ids(running), bench.token_ids(queued)] == [[1, 2], [3]]
    assert bench.store.delete(cancelled)


def test_functions_run_after_redis_forgot_them(real_bench, server):
    job_id = real_bench.submit()
    server.client.function_flush()
    assert real_bench.claim().job_id == job_id


def test_an_outage_says_whether_the_call_may_have_run(deployment):
    server = deployment.redis()
    store = Store(connect(server.url))
    server.signal_all(signal.SIGSTOP)
    with pytest.raises(RedisAwayError) as frozen:
        store.cancel("job")
    server.kill()
    with pytest.raises(RedisAwayError) as dead:
        store.cancel("job")
    assert (frozen.value.may_have_run, dead.value.may_have_run) == (True, False)


def test_a_replica_counts_as_away(deployment):
    server = deployment.redis()
    store = Store(connect(server.url))
    server.client.config_set("min-replicas-to-write", 1)
    with pytest.raises(RedisAwayError, match="NOREPLICAS"):
        store.cancel("job")


def test_the_submit_that_finds_the_disk_full_is_not_accepted(deployment):
    server = deployment.redis("--appendfsync", "no")  # No sync can then put a write off.
    bench = Bench(connect(server.url))
    with server.full_disk():
        with pytest.raises(DiskFullError) as first:
            bench.submit()
        with pytest.raises(DiskFullError, match="cannot write to its disk") as second:
            bench.submit()
    assert (first.value.may_have_run, second.value.may_have_run) == (True, False)


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ("~* +@all", "PUBLISH, SUBSCRIBE"),
        ("~other:* &* +@all", "key"),
        (f"{ACL} -brpop", "(BRPOP)"),
        (f"{ACL} -time", ""),
        (f"{ACL} -@scripting", "no permissions to run"),
    ],
)
def test_an_acl_that_jobs_could_not_run_under_is_refused_at_start(server, rules, named):
    server.client.execute_command("ACL", "SETUSER", "u", "reset", "on", ">pw", *rules.split())
    with pytest.raises(StartError) as refusal:
        connect(server.url.replace("//", "//u:pw@"))
    assert named in str(refusal.value)
    assert str(refusal.value).endswith(f"give the user {ACL}")


def test_a_store_of_a_later_format_is_refused_untouched(deployment):
    server = deployment.redis()
    server.client.hset(key("store"), "format", FORMAT + 1)
    with pytest.raises(StartError, match=f"store format {FORMAT + 1}"):
        connect(server.url)
    assert server.client.hget(key("store"), "format") == str(FORMAT + 1)


def test_a_wrong_password_is_named_and_not_shown(deployment):
    server = deployment.redis("--requirepass", "right")
    with pytest.raises(StartError, match="password") as refusal:
        connect(f"{server.url}?password=s3cret", patience=0)
    assert "s3cret" not in str(refusal.value)
