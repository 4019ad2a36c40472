"""Redis's disk fills up, and its ACL changes. What is refused says why, and all goes on after."""

import re

import pytest
from celery import Celery

from benchmarks.rig import ROOT, wait_for
from tests.batching import create, ended, lines_of
from tests.deployment import logged, take_tokens, text_of
from tests.receiver import SECRET, Receiver
from tests.scripted_worker import undisturbed
from tokenspool.cli import main
from tokenspool.tasks.redis.client import ACL

SLOW = "[pace:0.02]"
MANUAL = (ROOT / "docs/operate/deploy.md").read_text()


def refusal(response):
    return response.json()["error"]["message"] if response.status_code == 503 else ""


def until_ready_says(http, words):
    wait_for(lambda: words in refusal(http.get("/ready")), what=words)


def until_health_says(capsys, words, status, *options):
    wait_for(
        lambda: (
            (main(["health", *options]), words in "".join(capsys.readouterr())) == (status, True)
        ),
        what=words,
    )


def add_documented_user(deployment, admin, *more):
    """Have the processes that start from now on log in as that user."""
    command = re.search(r"^ACL SETUSER .*", MANUAL, re.M)[0]
    assert command.endswith(ACL)
    admin.execute_command(*command.split(), *more)
    deployment.redis_url = deployment.redis_url.replace("//", "//tokenspool:PASSWORD@")


def test_a_full_disk_is_named_everywhere_and_the_worker_takes_jobs_after_it(deployment, capsys):
    http, server = deployment.simple(worker=("--concurrency", "3")), deployment.server
    # With a job in hand, a consumer that gave up would not end its process.
    worker, held = deployment.first_worker, http.submit("[hold:1]")
    with http.follow(http.submit(SLOW, max_tokens=60)) as events:
        seen = take_tokens(events, 3)
        with server.full_disk():
            until_ready_says(http, "cannot write to its disk")
            wait_for(lambda: "its disk" in refusal(http.post("/v1/jobs", json={"prompt": "x"})))
            until_health_says(capsys, "cannot write to its disk", 1, "--redis-url", server.url)
            until_health_says(capsys, "not ready: Redis cannot write to", 0, "--api", http.url)
            deployment.first_api.says("New jobs are refused: .* its disk")
            worker.says("tokens wait here: .* its disk")
            wait_for(lambda: not server.client.info()["blocked_clients"], what="a refused poll")
        assert text_of(seen + logged(events)) == undisturbed(SLOW, 60)
    assert http.until_ready().run("after", max_tokens=2)["text"] == undisturbed("after", 2)
    assert (http.cancel(held)["status"], worker.popen.poll()) == ("cancelled", None)


def test_a_worker_that_gets_no_messages_still_finds_its_jobs(deployment):
    server = deployment.redis()
    add_documented_user(deployment, server.client)
    http, _ = deployment.client(deployment.api()), deployment.scripted_worker()
    http.until_ready()
    server.client.execute_command("ACL", "SETUSER", "tokenspool", "-brpop")
    assert {http.run("x", max_tokens=2)["status"] for _ in range(3)} == {"completed"}
    assert server.client.execute_command("ACL", "LOG")


@pytest.mark.slow
def test_celerys_tools_see_a_worker_under_the_documented_acl(deployment):
    server = deployment.redis()
    more = re.search(r"an ACL also needs\s`(.*?)`", (ROOT / "docs/use/celery.md").read_text())[1]
    add_documented_user(deployment, server.client, *more.replace("DB", "0").split())
    name = deployment.scripted_worker("--celery-events").says(r"see this worker as (\S+),")[1]
    with Celery(broker=server.url.replace("unix", "redis+socket"), set_as_current=False) as app:
        wait_for(lambda: app.control.ping([name], timeout=0.5))
    assert server.client.execute_command("ACL", "LOG") == []


def test_jobs_batches_and_webhooks_run_under_exactly_the_documented_acl(deployment):
    add_documented_user(deployment, admin := deployment.redis().client)
    api = deployment.api("--webhook-secret", SECRET, "--webhook-allow", "127.0.0.1")
    deployment.scripted_worker()
    http = deployment.client(api).until_ready()
    with Receiver() as receiver:
        job_id = http.submit(SLOW, max_tokens=5, webhook_url=receiver.url)
        assert text_of(http.events(job_id)) == undisturbed(SLOW, 5)
        receiver.until(1)
    batch = ended(http, create(http, lines_of([{"prompt": "a", "max_tokens": 1}])))
    assert batch["request_counts"]["completed"] == 1
    assert http.delete(f"/v1/jobs/{job_id}").status_code == 204
    assert [http.get(path).status_code for path in ("/v1/status", "/metrics")] == [200, 200]
    assert admin.execute_command("ACL", "LOG") == []

    scripts = "".join(each.read_text() for each in (ROOT / "tasks").rglob("*.lua"))
    named = set(re.findall(r"call\('([A-Z]+)'", scripts))
    allowed = {"info", "time"}
    for category in re.findall(r"\+@(\w+)", ACL):
        allowed |= set(admin.acl_cat(category)) - set(admin.acl_cat("dangerous"))
    assert {name.lower() for name in named} - {name.split("|")[0] for name in allowed} == set()

    admin.execute_command("ACL", "SETUSER", "tokenspool", "resetchannels")
    until_ready_says(http, "Redis's ACL denies")
    api.says("New jobs are refused: the ACL .*PUBLISH")
