"""Leases end early when a worker's connection closes, and only then. The clock is stepped."""

import pytest

from benchmarks.rig import wait_for
from tests.store_bench import Bench, SteppedClient, reap
from tokenspool.tasks.jobs.presence import Presence
from tokenspool.tasks.jobs.reaper import Reaper
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.client import key


class Member:
    """A worker that has subscribed, and runs one job."""

    def __init__(self, bench, name):
        self._bench, self._name, self.job_id = bench, name, bench.submit()
        self.lease, self.presence = bench.claim(name).lease, Presence(bench.redis, name)
        self.presence.open()
        self.beat()

    def beat(self):
        return self._bench.beat(self._name, 2, [self.lease])

    def drop(self):
        self.presence.close()
        with self._bench.redis.commands() as client:
            wait_for(lambda: client.pubsub_numsub(key("present", self._name))[0][1] == 0)

    @property
    def status(self):
        return self._bench.store.get(self.job_id).status


@pytest.fixture
def join(real_bench):
    members = []

    def join(name, bench=real_bench):
        members.append(Member(bench, name))
        return members[-1]

    yield join
    for member in members:
        member.drop()


def rounds(bench, count, *beating):
    """Reap four times a second, and return the Celery messages that were asked for."""
    lacking = {}
    for _ in range(count):
        bench.redis.advance(0.25)
        for member in beating:
            member.beat()
        lacking |= reap(bench.redis)
    return lacking


def test_a_closed_worker_s_jobs_are_sent_to_another_within_a_second(real_bench, join):
    dead, heir = join("dead"), join("heir")
    rounds(real_bench, 2, dead, heir)
    dead.drop()
    assert rounds(real_bench, 4, heir) == {"heir": 1}
    assert (dead.status, heir.status) == ("queued", "running")
    assert [each.is_live for each in real_bench.registry.workers()] == [False, True]


def test_an_api_process_is_witness_enough_when_the_only_worker_dies(real_bench, join):
    dead, api = join("dead"), Presence(real_bench.redis, "api")
    api.open()
    assert real_bench.redis.run("monitoring/api_heartbeat", "api", 0)
    rounds(real_bench, 2, dead)
    dead.drop()
    rounds(real_bench, 4)
    api.close()
    assert dead.status == "queued"


def test_the_reaper_comes_back_when_a_lease_is_about_to_lapse(real_bench, join):
    dead, heir, reaper = join("dead"), join("heir"), Reaper(real_bench.redis, list)
    rounds(real_bench, 2, dead, heir)
    dead.drop()
    pauses = []
    while dead.status == "running":
        real_bench.redis.advance(pauses[-1] if pauses else 0.25)
        reaper.offer()
        pauses.append(reaper.api_pause())
    assert sum(pauses[:-1]) == pytest.approx(0.6, abs=0.01)


def test_a_closed_connection_is_noticed_among_hundreds(real_bench):
    names = [f"w{n}" for n in range(230)]
    with real_bench.redis.commands() as client, client.pubsub() as listener:
        client.hset(key("present"), mapping=dict.fromkeys(names, "seen"))
        listener.subscribe(*(key("present", name) for name in names[::2]))
        for _ in names[::2]:
            assert listener.get_message(timeout=30)
        rounds(real_bench, 1)
        assert sorted(client.hkeys(key("present"))) == sorted(names[::2])


def test_a_silent_worker_whose_connection_is_open_has_its_whole_lease(real_bench, join):
    frozen, other = join("frozen"), join("other")
    rounds(real_bench, 19, other)
    assert frozen.status == "running"
    rounds(real_bench, 2, other)
    assert frozen.status == "queued"


def test_a_worker_that_loses_only_that_connection_keeps_its_jobs_and_is_told(real_bench, join):
    unlucky, other = join("unlucky"), join("other")
    rounds(real_bench, 2, unlucky, other)
    unlucky.drop()
    rounds(real_bench, 2, other)
    assert not unlucky.beat().is_present
    rounds(real_bench, 12, other)
    assert unlucky.status == "running"

    unlucky.presence.open()
    assert unlucky.beat().is_present
    unlucky.drop()
    rounds(real_bench, 4, other)
    assert unlucky.status == "queued"


def test_when_every_connection_closes_a_worker_that_is_slow_to_return_keeps_its_jobs(
    real_bench, join
):
    slow, quick = join("slow"), join("quick")
    rounds(real_bench, 2, slow, quick)
    slow.drop(), quick.drop()
    newcomer = join("newcomer")
    rounds(real_bench, 1)
    quick.presence.open()
    rounds(real_bench, 16, quick, newcomer)
    assert (slow.status, slow.beat().lost) == ("running", [])


@pytest.mark.parametrize("refused", ["-pubsub", "-subscribe"])
def test_where_an_acl_hides_the_connection_the_lease_decides(real_bench, server, join, refused):
    server.client.execute_command(
        "ACL", "SETUSER", "narrow", "reset", "on", ">word", "~*", "&*", "+@all", refused
    )
    pool = RedisAddress.parse(server.url.replace("://", "://narrow:word@")).pool(
        decode_responses=True
    )
    bench = Bench(SteppedClient(pool))
    dead, other = join("dead", bench), join("other", bench)
    rounds(bench, 2, dead, other)
    dead.presence.close()
    rounds(bench, 19, other)
    assert dead.status == "running"
    rounds(bench, 2, other)
    assert dead.status == "queued"
    server.client.execute_command("ACL", "SETUSER", "narrow", "+@all")
