import signal

import httpx
import pytest

from tests.deployment import take_tokens, text_of
from tests.scripted_worker import TOKENIZER, scripted_model, undisturbed
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.start import connect


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_outlives_its_api_and_any_other_gives_the_rest(deployment, number):
    http, api, prompt = deployment.simple(), deployment.first_api, "[pace:0.02][hold:50]"
    other = deployment.client(deployment.api())
    job_id, seen = http.submit(prompt), []
    with http.follow(job_id) as events:
        seen += take_tokens(events, 3)
        api.popen.send_signal(number)
        with pytest.raises(httpx.TransportError):
            seen.extend(event for event in events if "id" in event)
    assert api.popen.wait(20) == (0 if number == signal.SIGTERM else -9)
    with other.follow(job_id, after=len(seen)) as events:
        other.until_tokens(job_id, 50)
        other.cancel(job_id)
        seen += take_tokens(events, 51 - len(seen))
    assert text_of(seen) == undisturbed(prompt, 50)


def test_jobs_that_were_stored_but_never_sent_to_celery_still_run(deployment):
    http = deployment.simple(worker=("--concurrency", "2"))
    jobs = [NewJob(JobSpec(TOKENIZER.encode("hi").ids, 2), 60) for _ in range(100)]
    ids, _ = Store(connect(deployment.redis_url)).submit(scripted_model().queue, jobs, Admission())
    assert {http.result(job_id)["text"] for job_id in ids} == {undisturbed("hi", 2)}
