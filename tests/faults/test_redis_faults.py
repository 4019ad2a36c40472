"""Redis dies, freezes, forgets, fills up and fails over, under open streams."""

import contextlib
import os
import shutil
import signal

import httpx
import pytest
import redis

from benchmarks.rig import free_port, wait_for
from tests.deployment import logged, take_tokens, text_of
from tests.scripted_worker import undisturbed
from tokenspool.tasks.redis.client import key

SLOW = "[pace:0.02]"


def submit_once_possible(http, prompt, **fields):
    body = {"prompt": prompt, **fields}
    return wait_for(lambda: http.post("/v1/jobs", json=body).json().get("id"))


def fill_every_slot(http, slots):
    ids = [submit_once_possible(http, "[hold:1]") for _ in range(slots)]
    for job_id in ids:
        http.until_tokens(job_id, 1)
    return ids


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_streams_wait_out_an_outage_and_the_worker_comes_back_at_full_strength(deployment, fault):
    http, server = deployment.simple(worker=("--concurrency", "3")), deployment.server
    short, long = http.submit(SLOW, max_tokens=40), http.submit(SLOW, max_tokens=350)
    with http.follow(short) as ending_meanwhile, http.follow(long) as events:
        seen = take_tokens(events, 3)
        server.kill() if fault == "killed" else server.signal_all(signal.SIGSTOP)
        refusal = http.post("/v1/jobs", json={"prompt": "x"})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "redis_unavailable")
        assert "Retry-After" in refusal.headers
        assert [http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        with http.follow(long, after=3) as coming_meanwhile:
            if fault == "killed":
                # The first line comes after ten seconds, by when a lease would long have lapsed.
                assert next(coming_meanwhile)["event"] == "status"
            server.start() if fault == "killed" else server.signal_all(signal.SIGCONT)
            assert text_of(seen + logged(coming_meanwhile)) == undisturbed(SLOW, 350)
        assert text_of(seen + logged(events)) == undisturbed(SLOW, 350)
        assert text_of(logged(ending_meanwhile)) == undisturbed(SLOW, 40)
    assert [http.job(each)["attempts"] for each in (short, long)] == [1, 1]

    held = fill_every_slot(http, 3)
    extra = http.submit("x", max_tokens=1)
    assert http.job(extra, wait=0.3)["status"] == "queued"
    assert http.cancel(held[0])["status"] == "cancelled"
    assert http.result(extra)["status"] == "completed"


def test_readers_catch_up_when_the_pub_sub_connection_drops(deployment):
    # The job stays open, so the API is subscribed however late the drop comes.
    http, prompt = deployment.simple(), f"{SLOW}[hold:100]"
    client, job_id = deployment.server.client, http.submit(prompt, max_tokens=200)
    with http.follow(job_id) as events:
        seen = take_tokens(events, 3)
        wait_for(lambda: client.pubsub_numsub(key("events", job_id))[0][1])
        assert client.client_kill_filter(_type="pubsub") == 3  # the API has two
        seen += take_tokens(events, 97)
        http.cancel(job_id)
        assert text_of(seen + logged(events)) == undisturbed(prompt, 100)


@contextlib.contextmanager
def losing_the_writes_made_meanwhile(server):
    [journal] = (server.folder / "appendonlydir").glob("*.incr.aof")
    size = journal.stat().st_size
    yield
    server.kill()
    os.truncate(journal, size)


def test_a_live_worker_resends_what_redis_lost(deployment):
    http = deployment.simple()
    with http.follow(job_id := http.submit(SLOW, max_tokens=150)) as events:
        seen = take_tokens(events, 3)
        with losing_the_writes_made_meanwhile(deployment.server):
            seen += take_tokens(events, 40)
        deployment.server.start()
        assert text_of(seen + logged(events)) == undisturbed(SLOW, 150)
    job = http.job(job_id)
    assert (job["text"], job["attempts"]) == (undisturbed(SLOW, 150), 1)


def test_a_reader_ahead_of_a_log_that_cannot_be_mended_gets_an_error(deployment):
    http = deployment.simple()
    with http.follow(job_id := http.submit(SLOW, max_tokens=500)) as events:
        take_tokens(events, 3)
        with losing_the_writes_made_meanwhile(deployment.server):
            take_tokens(events, 60)
            deployment.first_worker.kill()
        deployment.server.start()
        wait_for(lambda: http.post(f"/v1/jobs/{job_id}/cancel").status_code == 200)
        error = next(event for event in events if event["event"] in ("error", "end"))
        assert error["error"]["code"] == "log_rewritten"
        with pytest.raises(httpx.RemoteProtocolError):
            next(events)


def test_when_redis_comes_back_empty_readers_are_told_and_new_jobs_run(deployment):
    http, server = deployment.simple(worker=("--concurrency", "1")), deployment.server
    with http.follow(http.submit("[hold:1]")) as events:
        take_tokens(events, 1)
        server.kill()
        shutil.rmtree(server.folder / "appendonlydir")
        server.start()
        assert next(e for e in events if "error" in e)["error"]["code"] == "job_not_found"
    assert http.result(submit_once_possible(http, "hi", max_tokens=2))["text"] == undisturbed(
        "hi", 2
    )


def test_a_full_redis_refuses_new_jobs_and_finishes_the_accepted_ones(deployment):
    http, client = deployment.simple(worker=("--concurrency", "1")), deployment.server.client
    ids = [http.submit(SLOW, max_tokens=30) for _ in range(3)]
    client.config_set("maxmemory", 1000)
    refusal = http.post("/v1/jobs", json={"prompt": "x"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "redis_full")
    assert "near its memory limit" in http.get("/ready").json()["error"]["message"]
    deployment.first_api.says("New jobs are refused: .*maxmemory")
    assert {text_of(http.events(job_id)) for job_id in ids} == {undisturbed(SLOW, 30)}
    assert http.delete(f"/v1/jobs/{ids[0]}").status_code == 204


def test_a_stream_and_the_workers_survive_a_failover_under_sentinel(deployment, redis_program):
    ports = [free_port() for _ in range(5)]
    common = ("--bind", "127.0.0.1", "--repl-diskless-sync-delay", "0")
    master = deployment.redis(*common, "--port", str(ports[0]))
    replica = deployment.redis(
        *common, "--port", str(ports[1]), "--replicaof", "127.0.0.1", str(ports[0])
    )
    wait_for(lambda: replica.client.info().get("master_link_status") == "up")
    for port in ports[2:]:
        config = deployment.folder / f"sentinel-{port}.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {ports[0]} 2\n"
            "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n"
        )
        deployment.run(redis_program, str(config), "--sentinel").says(r"\+slave")
    deployment.redis_url = f"sentinel://{','.join(f'127.0.0.1:{p}' for p in ports[2:])}/main"
    api, _ = deployment.api(), deployment.scripted_worker("--concurrency", "3")
    http = deployment.client(api).until_ready()
    for port in ports[2:]:
        with redis.Redis("127.0.0.1", port, protocol=2) as sentinel:
            wait_for(lambda: len(sentinel.sentinel_sentinels("main")) == 2)

    with http.follow(http.submit(SLOW, max_tokens=200)) as events:
        seen = take_tokens(events, 20)
        master.kill()
        assert text_of(seen + logged(events)) == undisturbed(SLOW, 200)
    assert replica.client.info()["role"] == "master"
    assert {http.cancel(job_id)["status"] for job_id in fill_every_slot(http, 3)} == {"cancelled"}
