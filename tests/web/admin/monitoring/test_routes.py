import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig import ROOT, wait_for
from tests.deployment import Deployment

# It has what a label must escape, and what parts the fields of the stored counters.
MODEL = 'odd|"name\\'


class Scrape:
    def __init__(self, http):
        self.families = list(text_string_to_metric_families(http.get("/metrics").text))

    def __call__(self, name, **labels):
        samples = [s for f in self.families for s in f.samples if s.name == f"tokenspool_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


@pytest.fixture(scope="module")
def pair(redis_program):
    """Two APIs, and a worker with one slot."""
    with Deployment() as rig:
        rig.redis("--maxmemory", "100mb")
        apis = rig.api(), rig.api()
        rig.first_worker = rig.scripted_worker("--concurrency", "1", "--name", MODEL)
        rig.one, rig.other = (rig.client(api).until_ready() for api in apis)
        yield rig


def test_tokens_jobs_and_latencies_add_up_at_the_api_that_saw_none_of_them(pair):
    before = Scrape(pair.other)
    jobs = [pair.one.run("[pace:0.03]", max_tokens=count) for count in (3, 6)]
    pair.one.run("[fail:0]")
    after = Scrape(pair.other)

    def rise(name, **labels):
        return after(name, model=MODEL, **labels) - before(name, model=MODEL, **labels)

    assert rise("completion_tokens_total") == 9
    assert rise("prompt_tokens_total") == sum(job["usage"]["prompt_tokens"] for job in jobs)
    assert rise("jobs_submitted_total") == rise("queue_wait_seconds_count") == 3
    assert rise("jobs_finished_total", status="completed") == rise("first_token_seconds_count") == 2
    assert rise("jobs_finished_total", status="failed") == 1
    assert rise("token_gap_seconds_count") == rise("token_gap_seconds_bucket", le="600.0") == 7
    waited = sum(job["started_at"] - job["created_at"] for job in jobs)
    assert waited - 0.002 <= rise("queue_wait_seconds_sum") < 600


def test_queues_show_by_priority_with_their_oldest_wait(pair):
    held = pair.one.submit("[hold:1]", priority="high")  # or the high one would take its slot
    pair.one.until_tokens(held, 1)
    waiting = [pair.one.submit("a", priority=each) for each in ("low", "low", "high")]
    status, scrape = pair.other.get("/v1/status").json(), Scrape(pair.other)
    [model] = status["models"]
    assert {name: queue["depth"] for name, queue in model["queues"].items()} == {
        each: scrape("queue_depth", priority=each) for each in ("high", "normal", "low")
    } == {"high": 1, "normal": 0, "low": 2}  # fmt: skip
    age = status["time"] - pair.one.job(waiting[0])["created_at"]
    assert model["queues"]["low"]["oldest_wait_seconds"] == pytest.approx(age, abs=0.002)
    assert scrape("queue_oldest_wait_seconds", priority="low") >= age - 0.002
    assert scrape("queue_oldest_wait_seconds", priority="normal") == 0
    assert (status["status"], status["queued"], status["running"]) == ("ok", 3, 1)
    assert scrape("worker_slots_used", worker=pair.first_worker.id) == scrape("worker_slots") == 1
    assert 0 < status["redis"]["memory_bytes"] < status["redis"]["memory_limit_bytes"] == 100 << 20
    for job_id in (*waiting, held):
        pair.one.cancel(job_id)


def test_refusals_and_open_streams_are_those_of_all_api_processes(pair):
    job_id = pair.one.submit("[hold:1]")
    for http in (pair.one, pair.one, pair.other):
        assert http.post("/v1/jobs", json={"promt": "a"}).status_code == 400
    with pair.one.follow(job_id), pair.other.follow(job_id):
        for http in (pair.one, pair.other):
            wait_for(lambda http=http: Scrape(http)("open_streams") == 2)
            assert Scrape(http)("refusals_total", status="400", code="unknown_field") == 3
    wait_for(lambda: Scrape(pair.other)("open_streams") == 0)
    wait_for(lambda: Scrape(pair.other)("api_processes") == 2)
    pair.one.cancel(job_id)


def test_the_manual_lists_every_metric_and_no_other(pair):
    served = set(re.findall(r"# TYPE tokenspool_(\w+)", pair.one.get("/metrics").text))
    manual = (
        (ROOT / "docs/operate/monitoring.md")
        .read_text()
        .partition("## Metrics")[2]
        .partition("\n## ")
    )
    assert set(re.findall(r"^\| `(\w+)`", manual[0], re.MULTILINE)) == served


def test_a_killed_worker_shows_as_missing_and_its_job_as_taken_over(pair):
    job_id, worker = pair.one.submit("[hold:1]"), pair.first_worker.id
    pair.one.until_tokens(job_id, 1)
    pair.first_worker.kill()
    wait_for(lambda: Scrape(pair.other)("takeovers_total", reason="worker_lost") == 1)
    status, scrape = pair.other.get("/v1/status").json(), Scrape(pair.other)
    assert status["status"] == "no_worker"
    assert [each["id"] for each in status["missing_workers"]] == [worker]
    assert (scrape("workers"), scrape("workers_missing"), scrape("worker_slots")) == (0, 1, 0)

    assert pair.scripted_worker("--name", "another").id
    wait_for(lambda: pair.other.get("/v1/status").json()["status"] == "degraded")
    pair.one.cancel(job_id)
    pair.first_worker.start()
    wait_for(lambda: len(pair.one.workers()) == 2)


@pytest.mark.slow
def test_a_real_worker_shows_how_many_of_its_drafts_were_right(tiny_http):
    before = Scrape(tiny_http)("worker_draft_tokens_accepted_total")
    job = tiny_http.run([70] * 20, max_tokens=60, temperature=0, logit_bias={"70": 100})
    assert job["usage"]["completion_tokens"] == 60
    wait_for(lambda: Scrape(tiny_http)("worker_draft_tokens_accepted_total") > before)
    scrape = Scrape(tiny_http)
    assert scrape("worker_draft_tokens_total") >= scrape("worker_draft_tokens_accepted_total")


def test_a_real_worker_shows_its_kv_pool_and_prefix_hits(tiny_http):
    before = Scrape(tiny_http)("cached_tokens_total")
    jobs = [tiny_http.run(list(range(5, 75)), max_tokens=1) for _ in range(2)]
    scrape = Scrape(tiny_http)
    cached = sum(job["usage"]["cached_tokens"] for job in jobs)
    assert scrape("cached_tokens_total") - before == cached > 0
    assert scrape("worker_kv_tokens") == tiny_http.workers()[0]["kv_tokens"]
