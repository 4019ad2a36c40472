"""/client.js in a user's own page, on another origin, with nginx before the API."""

import signal

import pytest

from benchmarks.rig import free_port, wait_for
from tests.deployment import Deployment, logged, text_of
from tests.programs import plain_proxy, run_nginx
from tests.scripted_worker import say

KEY = {"Authorization": "Bearer secret"}
FOLLOW = """async ([url, job, options]) => {
  const { Client } = await import(`${url}/client.js`);
  const client = (window.client = new Client(options));
  window.events = [];
  window.done = (async () => {
    for await (const event of client.stream(job)) events.push(event);
  })().catch((error) => error.code);
}"""


@pytest.fixture(scope="module")
def site(redis_program):
    with Deployment() as rig:
        ports = free_port(), free_port()
        rig.listed, rig.unlisted = (f"http://127.0.0.1:{port}" for port in ports)
        rig.simple("--api-key", "secret", "--cors-origin", rig.listed)
        rig.http = rig.client(rig.first_api, headers=KEY)
        rig.proxy = plain_proxy(rig, rig.first_api)
        for port in ports:
            blank = "default_type text/html; return 200 '<p>';"
            run_nginx(rig, f"server {{ listen 127.0.0.1:{port}; {blank} }}", port)
        yield rig


def follow(site, page, job, **options):
    page.evaluate(FOLLOW, [site.proxy, job, options])


def until_event(page, **wanted):
    """One that comes from now on."""
    seen = page.evaluate("events.length")
    wait_for(lambda: any(wanted.items() <= e.items() for e in page.evaluate("events")[seen:]), 120)


def test_with_only_a_jobs_urls_it_outlasts_a_silent_stall_and_cancels(site, page):
    job = site.http.job(site.http.submit("[pace:0.05]"))
    urls = {name: job[name] for name in ("stream_url", "cancel_url")}
    page.goto(site.listed)
    follow(site, page, urls, stallMs=1000)
    until_event(page, event="token")
    site.first_api.signal_all(signal.SIGSTOP)
    try:
        until_event(page, event="reconnecting", reason="The server went silent.")
    finally:
        site.first_api.signal_all(signal.SIGCONT)
    until_event(page, event="token")
    assert page.evaluate("(job) => client.cancel(job)", urls)["status"] == "cancelled"
    assert page.evaluate("done") is None
    assert text_of(logged(page.evaluate("events"))) == site.http.job(job["id"])["text"]


def test_a_stream_and_a_submit_outlast_the_proxys_502(site, page):
    job_id = site.http.submit("[pace:0.05]")
    page.goto(f"{site.proxy}/health")
    follow(site, page, job_id, key="secret")
    until_event(page, event="token")
    site.first_api.kill()
    try:
        page.evaluate("(body) => { window.job = client.submit(body) }", {"prompt": say("Later")})
        until_event(page, event="reconnecting", reason="The server answered 502.")
    finally:
        site.first_api.start()
    until_event(page, event="token")
    assert site.http.result(page.evaluate("job")["id"])["text"] == "Later"
    text = site.http.cancel(job_id)["text"]
    page.evaluate("done")
    assert text_of(logged(page.evaluate("events"))) == text


def test_a_submit_whose_answer_is_lost_makes_one_job(site, page):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.goto(f"{site.proxy}/health")
    page.route("**/v1/jobs", lose_the_answer, times=1)
    submit = """async (body) => {
      const { Client } = await import("/client.js");
      let retries = 0;
      const job = await new Client({ key: "secret" }).submit(body, { onRetry: () => retries++ });
      return [job.id, retries];
    }"""
    body = {"prompt": "a", "max_tokens": 1, "metadata": {"answer": "lost"}}
    job_id, retries = page.evaluate(submit, body)
    stored = site.http.get("/v1/jobs?metadata.answer=lost").json()["data"]
    assert ([job["id"] for job in stored], retries) == ([job_id], 1)


def test_a_refusal_is_thrown_and_leaving_a_stream_closes_it(site, page):
    job_id = site.http.submit("[hold:1]")
    page.goto(site.listed)
    for job, key, code in ((job_id, None, "missing_api_key"), ("none", "secret", "job_not_found")):
        follow(site, page, job, key=key)
        assert page.evaluate("done") == code
    leave = """async (id) => {
      for await (const event of client.stream(id)) break;
      const signal = AbortSignal.timeout(300);
      try {
        for await (const event of client.stream(id, { signal }));
      } catch (error) {
        return error.name;
      }
    }"""
    assert page.evaluate(leave, job_id) == "TimeoutError"
    wait_for(lambda: site.http.get("/v1/status").json()["open_streams"] == 0)
    site.http.cancel(job_id)


def test_a_page_of_an_unlisted_origin_cannot_call_the_api(site, page):
    call = "([url, headers]) => fetch(url, { headers }).then((r) => r.status, (e) => e.name)"
    for origin, outcome in ((site.listed, 200), (site.unlisted, "TypeError")):
        page.goto(origin)
        assert page.evaluate(call, [f"{site.proxy}/v1/jobs", KEY]) == outcome


def test_what_no_retry_can_mend_is_thrown_at_once(site, page):
    attempt = """async ([options, call, ...given]) => {
      const { Client } = await import("/client.js");
      const onRetry = ({ message }) => { throw new Error(`retried: ${message}`) };
      try {
        const made = new Client(options)[call](given[0], { ...given[1], onRetry });
        return await (made.next?.() ?? made);
      } catch (error) {
        return error.code ?? error.message;
      }
    }"""
    never = {"status": 503, "headers": {"x-should-retry": "false"}, "json": {"error": "no"}}
    page.goto(f"{site.proxy}/health")
    page.route("**/sign-in/**", lambda route: route.fulfill(body="<p>", content_type="text/html"))
    page.route("**/never/**", lambda route: route.fulfill(**never))
    for given, thrown in (
        ([{"url": "/sign-in"}, "get", "job"], "not_json"),
        ([{"url": "/sign-in"}, "stream", "job"], "not_json"),
        ([{"key": "ключ"}, "get", "job"], "invalid_api_key"),
        ([{}, "submit", {}, {"idempotencyKey": "ключ"}], "invalid_request"),
        ([{"url": "http://[bad"}, "get", "job"], "invalid_request"),
        ([{"url": "/never"}, "get", "job"], "The server answered 503."),
    ):
        assert page.evaluate(attempt, given) == thrown
