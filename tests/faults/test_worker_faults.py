"""Workers die, freeze, hang and are replaced, under open streams."""

import signal

import pytest

from benchmarks.rig import wait_for
from tests.deployment import SHORT_LEASE, logged, take_tokens, text_of
from tests.scripted_worker import scripted_model, undisturbed
from tokenspool.tasks.jobs.leases import Leases, Room
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.redis.client import key
from tokenspool.tasks.start import connect

SLOW = "[pace:0.02]"
LONG_LEASE = ("--lease", "120")


def outcomes(job):
    return [attempt["outcome"] for attempt in job["attempt_history"]]


@pytest.mark.parametrize(
    ("number", "outcome"), [(signal.SIGTERM, "released"), (signal.SIGKILL, "worker_lost")]
)
def test_an_open_stream_goes_on_when_its_worker_ends(deployment, number, outcome):
    # The lease outlasts the test, so only the closed connection can tell of the kill.
    http = deployment.simple(worker=LONG_LEASE)
    job_id = http.submit(f"{SLOW}[hold:100]", max_tokens=200)
    with http.follow(job_id) as events:
        first = take_tokens(events, 3)
        # After a stall, its reaper renews every lease for as long as its own.
        heir = deployment.scripted_worker("--lease", "30").id
        wait_for(lambda: deployment.server.client.hvals(key("present")) == ["seen"] * 3)
        deployment.first_worker.signal_all(number)
        wait_for(lambda: http.job(job_id)["worker"] == heir)
        first += take_tokens(events, 97)
        job = http.cancel(job_id)
        assert text_of(first + logged(events)) == undisturbed(f"{SLOW}[hold:100]", 100)
    assert outcomes(job) == [outcome, "cancelled"]
    assert deployment.first_worker.popen.wait(30) == (0 if outcome == "released" else -9)
    wait_for(lambda: [worker["id"] for worker in http.workers()] == [heir])


def test_the_only_worker_s_death_is_noticed_long_before_its_lease_ends(deployment):
    http = deployment.simple("--lease", "30", worker=LONG_LEASE)
    http.until_tokens(job_id := http.submit("[hold:1]"), 1)
    wait_for(lambda: deployment.server.client.hvals(key("present")) == ["seen"] * 2)
    deployment.first_worker.kill()
    wait_for(lambda: outcomes(http.job(job_id)) == ["worker_lost"])


def test_a_worker_subscribes_again_and_hands_back_a_claim_that_it_never_heard_of(deployment):
    http = deployment.simple(worker=("--concurrency", "1", *LONG_LEASE))
    worker, client = deployment.first_worker.id, deployment.server.client
    http.until_tokens(held := http.submit("[hold:1]"), 1)
    client.client_kill_filter(_type="pubsub")
    wait_for(lambda: client.pubsub_numsub(key("present", worker))[0][1])

    job_id = http.submit("next", max_tokens=1)
    leases = Leases(connect(http.redis_url, lease=120), scripted_model().queue, Offer(8192), worker)
    assert leases.claim("unheard", Room(1), 1).claims[0].job_id == job_id
    wait_for(lambda: outcomes(http.job(job_id)) == ["released"])
    assert outcomes(http.cancel(held)) == ["cancelled"]
    assert outcomes(http.result(job_id)) == ["released", "completed"]


def test_a_frozen_worker_that_wakes_writes_nothing_and_takes_new_work(deployment):
    http = deployment.simple(worker=("--concurrency", "1", "--step-timeout", "3", *SHORT_LEASE))
    frozen, job_id = deployment.first_worker, http.submit(SLOW, max_tokens=150)
    with http.follow(job_id) as events:
        first = take_tokens(events, 3)
        frozen.signal_all(signal.SIGSTOP)
        heir = deployment.scripted_worker()
        wait_for(lambda: http.job(job_id)["worker"] == heir.id)
        frozen.signal_all(signal.SIGCONT)
        assert text_of(first + logged(events)) == undisturbed(SLOW, 150)
    assert outcomes(http.job(job_id)) == ["worker_lost", "completed"]
    heir.terminate()
    assert http.run("next", max_tokens=1)["worker"] == frozen.id


@pytest.mark.parametrize(
    ("script", "reason"), [("[hang]", "--step-timeout"), ("[fault]", "CUDA error")]
)
def test_a_broken_engine_gives_up_its_jobs_and_the_worker_exits(deployment, script, reason):
    http = deployment.simple(worker=("--step-timeout", "1"))
    http.until_tokens(mate := http.submit("[hold:1]"), 1)
    http.submit(script)
    assert deployment.first_worker.popen.wait(30) == 1
    assert reason in deployment.first_worker.output
    assert (http.job(mate)["status"], outcomes(http.job(mate))) == ("queued", ["worker_failed"])
    assert http.get("/ready").status_code == 503


@pytest.mark.parametrize("script", ["[crash]", "[fault]"])
def test_a_job_that_kills_its_workers_fails_and_its_batch_mates_complete(deployment, script):
    http, worker = deployment.simple(worker=SHORT_LEASE), deployment.first_worker
    mates = [http.submit(SLOW, max_tokens=60) for _ in range(3)]
    poison = http.submit(script)

    def all_have_ended():
        if worker.popen.poll() is not None:
            worker.start()
        return all(http.job(each)["finished_at"] for each in [poison, *mates])

    wait_for(all_have_ended, 120)
    job = http.job(poison)
    assert (job["status"], job["attempts"], job["error"]["code"]) == (
        "failed",
        4,
        "too_many_attempts",
    )
    assert {http.job(each)["text"] for each in mates} == {undisturbed(SLOW, 60)}


def test_no_job_mixes_two_revisions_tokens(deployment):
    http = deployment.simple()
    http.until_tokens(old := http.submit(SLOW, max_tokens=100), 3)
    deployment.first_worker.terminate()
    deployment.scripted_worker("--revision", "2")
    http.until_ready()
    assert http.run("new", max_tokens=9)["text"] == undisturbed("new", 9, revision="2")
    assert http.job(old)["status"] == "queued"
    deployment.first_worker.start()
    assert http.result(old)["text"] == undisturbed(SLOW, 100, revision="1")


@pytest.mark.real_worker
@pytest.mark.slow
def test_in_float32_a_job_taken_over_equals_an_undisturbed_one(deployment, tiny_model):
    deployment.redis()
    http = deployment.client(deployment.api())
    # The one that dies must be slow enough to be caught at work.
    workers = [deployment.real_worker(tiny_model, "--speculate", way) for way in ("off", "lookup")]
    wait_for(lambda: len(http.workers()) == 2, 180)
    penalties = {"presence_penalty": 0.4, "frequency_penalty": 0.2, "repetition_penalty": 1.2}
    ways = [{"temperature": 0}, {"seed": 5, "top_p": 0.9}, {"seed": 6, **penalties}]
    requests = [{"prompt": "once", "max_tokens": 1500, "ignore_eos": True, **way} for way in ways]
    # Until its last character fails to come, all of the text is half of a stop string.
    text = http.run(**requests[0])["text"]
    requests.append(requests[0] | {"stop": text[:1000] + "\U0010ffff"})
    expected = [http.events(http.submit(**each)) for each in requests]

    workers[1].signal_all(signal.SIGSTOP)
    wait_for(lambda: len(http.workers()) == 1)
    ids = [http.submit(**each) for each in requests]
    http.until_tokens(ids[-1], 5)
    workers[0].kill()
    workers[1].signal_all(signal.SIGCONT)
    for job_id, events in zip(ids, expected, strict=True):
        assert http.events(job_id)[:-1] == events[:-1]
        assert http.job(job_id)["text"] == text_of(events)
    assert outcomes(http.job(ids[-1])) == ["worker_lost", "completed"]
