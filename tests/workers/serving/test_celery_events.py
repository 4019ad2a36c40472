"""A worker with --celery-events, as an unconfigured Celery sees it."""

import contextlib
import json
import subprocess

import pytest
import redis
from celery import Celery
from celery.worker.control import Panel

from benchmarks.rig import clean_environment, wait_for
from tests.celery_apps import PYTHON, broker_url
from tests.deployment import Deployment, text_of
from tests.scripted_worker import say, undisturbed
from tokenspool.workers.serving.celery_commands import ANSWERS, REFUSAL

pytestmark = pytest.mark.slow

PASSWORD = "s3cret"
PRIVATE = "confidential"
HELD = f"[hold:1]{PRIVATE}"


class Watched:
    """A deployment whose Redis has a unix socket, a password and a database other than 0."""

    def __init__(self, rig):
        self.redis = rig.redis("--requirepass", PASSWORD)
        rig.redis_url = self.redis.url.replace("//", f"//:{PASSWORD}@") + "?db=3"
        api = rig.api()
        self.worker = rig.scripted_worker("--celery-events", "--concurrency", "2")
        self.http = rig.client(api).until_ready()
        self.name, shown = self.worker.says(r"as (\S+), on the broker (\S+)").groups()
        self.url = shown.replace("PASSWORD", PASSWORD)
        self.app = Celery(broker=self.url, set_as_current=False)
        self.until_it_answers()

    def until_it_answers(self):
        def answers():
            with contextlib.suppress(redis.ConnectionError):  # on a connection from before
                return self.app.control.ping([self.name], timeout=0.5)

        wait_for(answers)

    def ask(self, command, **arguments):
        options = {"reply": True, "limit": 1, "timeout": 60}
        [reply] = self.app.control.broadcast(command, arguments, **options)
        return reply[self.name]

    def command(self, *arguments):
        command = [PYTHON, "-m", "celery", "-b", self.url, *arguments]
        return subprocess.check_output(command, env=clean_environment(), text=True, timeout=120)

    def hold(self, **fields):
        self.http.until_tokens(job_id := self.http.submit(HELD, **fields), 1)
        return job_id


@pytest.fixture(scope="module")
def watched(redis_program):
    with Deployment() as rig:
        yield Watched(rig)


def test_the_logged_url_gives_ping_and_the_jobs_ids_and_no_prompt_or_password(watched):
    job_id = watched.hold(metadata={"note": PRIVATE})
    inspect = ("inspect", "-d", watched.name, "--timeout", "60", "--json")
    assert json.loads(watched.command(*inspect, "ping")) == {watched.name: {"ok": "pong"}}
    [task] = json.loads(watched.command(*inspect, "active"))[watched.name]
    assert (task["id"], task["kwargs"]) == (job_id, {"model": "scripted", "attempt": 1})
    assert watched.name == f"tokenspool@{watched.http.job(job_id)['worker']}"
    assert watched.ask("query_task", ids=[job_id, "other"]) == {job_id: ["active", task]}

    said = [watched.ask(command, ids=[job_id]) for command in ANSWERS]
    assert not [each for each in said if "error" in each]
    for secret in (PRIVATE, PASSWORD):
        assert secret not in f"{said}{watched.worker.output}"
    watched.http.cancel(job_id)
    wait_for(lambda: watched.ask("active") == [])


def test_events_give_each_job_its_state_and_no_prompt(watched):
    state, events, http = watched.app.events.State(), [], watched.http

    def until(condition):
        while not condition():
            connection.drain_events(timeout=60)

    def until_state(job_id, wanted):
        until(lambda: job_id in state.tasks and state.tasks[job_id].state == wanted)

    def take(event):
        events.append(event)
        state.event(event)

    with watched.app.connection() as connection:
        receiver = watched.app.events.Receiver(connection, handlers={"*": take})
        with receiver.consumer_context(wakeup=False) as (connection, _, _):
            until(lambda: watched.name in state.workers)
            until_state(done := http.submit(say(PRIVATE)), "SUCCESS")
            until_state(http.submit(f"[fail:1]{PRIVATE}"), "FAILURE")
            held = [watched.hold(), low := watched.hold(priority="low"), watched.hold()]
            until_state(low, "RETRY")
            http.cancel(held.pop())
            until_state(low, "STARTED")
            for job_id in held:
                http.cancel(job_id)
                until_state(job_id, "REVOKED")
    assert (state.tasks[done].name, state.tasks[low].retries) == ("tokenspool.generate", 1)
    assert state.workers[watched.name].sw_ident == "tokenspool"
    assert PRIVATE not in str(events)


def test_every_other_command_of_celery_is_refused_and_all_slots_still_work(watched):
    http, job_id = watched.http, watched.hold()
    [queue] = [each["name"] for each in watched.ask("active_queues")]
    task = {"task_name": "tokenspool.generate"}
    harmful = {
        "revoke": {"task_id": job_id, "terminate": True, "signal": "KILL"},
        "terminate": {"task_id": job_id, "signal": "KILL"},
        "rate_limit": task | {"rate_limit": "1/h"},
        "time_limit": task | {"hard": 0.001},
        "cancel_consumer": {"queue": queue.removeprefix("tokenspool:")},
        "add_consumer": {"queue": "celery"},
    }
    refused = Panel.data.keys() - ANSWERS.keys()
    assert refused > {*harmful, "shutdown", "pool_shrink", "pool_restart", "disable_events"}
    for command in sorted(refused):
        assert watched.ask(command, **harmful.get(command, {})) == {"error": REFUSAL}
    assert "error" in watched.ask("query_task")

    second = watched.hold()
    waiting = http.submit("once", max_tokens=3)
    assert [http.job(each)["attempts"] for each in (job_id, second, waiting)] == [1, 1, 0]
    assert http.cancel(second)["status"] == "cancelled"
    assert text_of(http.events(waiting)) == undisturbed("once", 3)
    assert http.job(job_id)["status"] == "running"
    http.cancel(job_id)


def test_it_answers_again_after_an_outage_or_a_message_that_is_no_command(watched):
    watched.redis.kill()
    watched.worker.says("cannot see this worker")
    watched.redis.start()
    watched.until_it_answers()

    with watched.app.producer_or_acquire() as producer:
        exchange = watched.app.control.mailbox.exchange
        for body in ([], {"what": 1}, {"method": []}):
            producer.publish(body, exchange=exchange, declare=[exchange])
            watched.until_it_answers()
    assert watched.http.run(say("a"))["text"] == "a"


def test_a_redis_user_without_celerys_names_gets_a_warning_and_its_jobs_run(deployment):
    server = deployment.redis()
    grant = ("ACL", "SETUSER", "spool")
    server.client.execute_command(*grant, "on", ">pw", "+@all", "~tokenspool:*", "&tokenspool:*")
    deployment.redis_url = server.url.replace("//", "//spool:pw@")
    api, worker = deployment.api(), deployment.scripted_worker("--celery-events")
    worker.says("cannot see this worker")
    assert deployment.client(api).until_ready().run(say("a"))["text"] == "a"

    documented = "&/0.celery.pidbox &/0.celeryev/* ~_kombu.binding.* ~*.celery.pidbox*"
    server.client.execute_command(*grant, *documented.split())
    worker.says("can see this worker again")
    with Celery(broker=broker_url(server), set_as_current=False) as app:
        assert app.control.ping(limit=1, timeout=60)
    assert worker.output.count("cannot see") == 1
    assert server.client.keys("_kombu.binding.celery*") == ["_kombu.binding.celery.pidbox"]
