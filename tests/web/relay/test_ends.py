from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import wait_for
from tokenspool.tasks.redis.library import build_library
from tokenspool.web.relay.ends import ENDS_KEPT, Ends, Waiter


def test_a_waiter_hears_of_its_own_jobs_even_one_that_ended_just_before_it_came():
    ends, waiter = Ends(), Waiter()
    ends.receive(["early"])
    ends.add(waiter, ["early", "late", "left"])
    ends.remove(waiter, ["left"])
    ends.receive(["other", "left", "late"])
    assert (waiter.heard, waiter.wake.is_set()) == (["early", "late"], True)


def test_only_the_latest_ends_are_kept():
    ends, waiter = Ends(), Waiter()
    ends.receive([str(number) for number in range(ENDS_KEPT + 1)])
    ends.add(waiter, ["0", "1"])
    assert waiter.heard == ["1"]


def test_a_wait_learns_of_an_end_that_it_did_not_hear(deployment):
    http = deployment.simple()
    http.until_tokens(job_id := http.submit("[hold:1]"), 1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.job, job_id, wait=60)
        wait_for(lambda: "tokenspool_open_streams 1" in http.get("/metrics").text)
        with deployment.server.client.pipeline() as both:
            both.client_kill_filter(_type="pubsub")
            both.fcall(build_library().function("jobs/cancel"), 0, 5000, job_id).execute()
        assert waiting.result(10)["status"] == "cancelled"
