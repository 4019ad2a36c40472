import base64
import ssl

import openai
import pytest
import trustme

from benchmarks.rig import wait_for
from tests.batching import batch_of, create, lines_of
from tests.deployment import Deployment
from tests.receiver import SECRET, Receiver
from tests.scripted_worker import scripted_model
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.start import connect
from tokenspool.tasks.webhooks.webhook import Webhook

AUTHORITY = trustme.CA()


@pytest.fixture(scope="module")
def default():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def hooked(redis_program, default):
    with Deployment() as deployment, pytest.MonkeyPatch.context() as patch:
        AUTHORITY.cert_pem.write_to_path(trusted := deployment.folder / "ca.pem")
        patch.setenv("SSL_CERT_FILE", str(trusted))
        options = ["--webhook-secret", SECRET, "--webhook-allow", "127.0.0.1"]
        yield deployment.simple(*options, "--webhook-url", default.url)


def unwrap(http, arrival, secret=SECRET):
    client = openai.OpenAI(base_url=f"{http.url}/v1", api_key="none")
    return client.webhooks.unwrap(arrival.body, arrival.headers, secret=secret)


def settled(http, job_id):
    return wait_for(lambda: (state := http.job(job_id)["webhook"])["status"] != "pending" and state)


def test_each_end_sends_one_event_that_the_openai_package_accepts(hooked):
    with Receiver() as receiver:
        url = receiver.url.replace("//", "//ann:p%40ss@") + "/ü?a=1"
        fields = {"webhook_url": url, "max_tokens": 3, "metadata": {"name": "Zoë"}}
        ids = [hooked.submit(prompt, **fields) for prompt in ("fine", "[fail:1]", "[hold:1]")]
        assert hooked.job(ids[2])["webhook"]["attempts"] == 0
        hooked.cancel(ids[2])
        assert [settled(hooked, job_id)["status"] for job_id in ids] == ["delivered"] * 3
    events = [unwrap(hooked, arrival) for arrival in receiver.arrivals]
    kinds = ["job.completed", "job.failed", "job.cancelled"]
    assert sorted((event.data.id, event.type) for event in events) == list(
        zip(ids, kinds, strict=True)
    )
    first = receiver.arrivals[0]
    assert (first.path, first.event["data"]["metadata"]) == ("/%C3%BC?a=1", {"name": "Zoë"})
    assert base64.b64decode(first.headers["Authorization"].split()[1]) == b"ann:p@ss"
    with pytest.raises(openai.InvalidWebhookSignatureError):
        unwrap(hooked, first, "another secret")


def test_the_default_hears_of_a_response_and_of_a_batch_but_not_of_its_lines(hooked, default):
    body = {"input": "hi", "background": True, "max_output_tokens": 2}
    response_id = hooked.post("/v1/responses", json=body).raise_for_status().json()["id"]
    event = unwrap(hooked, default.until(1))
    assert (event.type, event.data.id) == ("response.incomplete", response_id)
    batch_id = create(hooked, lines_of([{"prompt": "a", "max_tokens": 1}] * 3))
    wait_for(lambda: batch_of(hooked, batch_id)["webhook"]["status"] == "delivered")
    [event] = [unwrap(hooked, arrival) for arrival in default.arrivals[1:]]
    assert (event.type, event.data.id) == ("batch.completed", batch_id)
    assert default.url not in str(batch_of(hooked, batch_id))


def test_a_redirect_is_not_followed_and_the_same_event_comes_again(hooked):
    with Receiver(307) as receiver:
        state = settled(hooked, hooked.submit("a", max_tokens=1, webhook_url=receiver.url))
    first, second = receiver.arrivals
    assert (state["status"], state["attempts"], second.path) == ("delivered", 2, "/")
    assert (first.body, first.headers["webhook-id"]) == (second.body, second.event["id"])


def test_a_receiver_that_hangs_holds_up_no_other_and_gone_ends_the_tries(hooked):
    with Receiver("hang", then=410) as slow, Receiver() as quick:
        stuck = hooked.submit("a", max_tokens=1, webhook_url=slow.url)
        slow.until(1)
        settled(hooked, hooked.submit("b", max_tokens=1, webhook_url=quick.url))
        assert hooked.job(stuck)["webhook"]["attempts"] == 0
        slow.closing.set()
        state = settled(hooked, stuck)
    assert (state["status"], state["last_error"]) == ("failed", "The receiver answered 410.")


def test_https_checks_the_certificate_against_the_urls_host(hooked):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert("localhost").configure_cert(context)
    with Receiver(tls=context) as receiver:
        named = receiver.url.replace("127.0.0.1", "localhost")
        good = hooked.submit("a", max_tokens=1, webhook_url=named)
        bad = hooked.submit("b", max_tokens=1, webhook_url=receiver.url)
        assert settled(hooked, good)["status"] == "delivered"
        assert "CERTIFICATE" in wait_for(lambda: hooked.job(bad)["webhook"]["last_error"])
        assert [arrival.event["data"]["id"] for arrival in receiver.arrivals] == [good]
        # The job's next try must not find its port in other hands.
        AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
        assert settled(hooked, bad)["status"] == "delivered"


def test_only_what_is_allowed_is_reached_even_after_a_restart_and_the_jobs_expiry(deployment):
    with Receiver(then=503) as allowed, Receiver() as private:
        options = ["--webhook-secret", SECRET, "--webhook-url", allowed.url, "--retention", "3"]
        http = deployment.simple(*options)
        refused = http.post("/v1/jobs", json={"prompt": "a", "webhook_url": private.url})
        assert refused.json()["error"]["code"] == "webhook_url_not_allowed"
        # As if the name had looked public at submit, and pointed to loopback only later.
        named = Webhook(private.url.replace("127.0.0.1", "localhost"), "job")
        job = NewJob(JobSpec([5], 1), 600, webhook=named)
        Store(connect(deployment.redis_url)).submit(scripted_model().queue, [job], Admission())
        assert "not a public address" in settled(http, job.id)["last_error"]

        job_id = http.submit("a", max_tokens=1)
        wait_for(lambda: deployment.server.client.keys(f"*delivery:{job_id}") and allowed.arrivals)
        wait_for(lambda: http.get(f"/v1/jobs/{job_id}").status_code == 404)
        deployment.first_api.kill()
        allowed.then, before = 200, len(allowed.arrivals)
        deployment.first_api.start()
        assert unwrap(http, allowed.until(before + 1)).data.id == job_id
    assert not private.arrivals
