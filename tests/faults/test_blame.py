"""A job that kills the built-in engine, and so its worker, fails alone."""

import pytest

from benchmarks.rig import wait_for
from tests.deployment import SHORT_LEASE
from tests.scripted_worker import undisturbed
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

SLOW_PROMPT = "[read:1.5]"


@pytest.mark.parametrize(
    ("script", "attempts"), [("[crash:0]", 4), ("[crash:1][pace:0.2]", 8)], ids=["at once", "later"]
)
def test_a_job_that_kills_its_worker_fails_and_another_key_s_slow_prompt_completes(
    deployment, script, attempts
):
    deployment.redis()
    keys = Keys(connect(deployment.redis_url))
    headers = [{"X-Api-Key": keys.create(name)[0]} for name in ("ann", "bob")]
    api, worker = deployment.api(), deployment.scripted_worker(*SHORT_LEASE)
    ann, bob = (deployment.client(api, headers=each).until_ready() for each in headers)
    # With no worker as they come, the next one starts both at once.
    worker.terminate()
    slow, poison = bob.submit(SLOW_PROMPT, max_tokens=20), ann.submit(script, max_tokens=20)

    def ended():
        jobs = ann.job(poison), bob.job(slow)
        if all(job["finished_at"] for job in jobs):
            return jobs
        if worker.popen.poll() is not None:
            worker.start()
        return None

    failed, completed = wait_for(ended, 120)
    assert (failed["error"]["code"], failed["attempts"]) == ("too_many_attempts", attempts)
    assert completed["attempt_history"][0]["outcome"] == "worker_lost"
    assert (completed["status"], completed["text"]) == ("completed", undisturbed(SLOW_PROMPT, 20))
