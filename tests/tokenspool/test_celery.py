"""The task for a user's app: real Celery workers on a Redis of their own, and a real server."""

import json
import subprocess
import sys
import uuid

import pytest
from celery import Celery, chain, chord, group
from celery.exceptions import Reject, Retry

from benchmarks.rig import ROOT, wait_for
from tests.celery_apps import QUIET, broker_url, run_worker
from tests.deployment import Deployment
from tests.flaky_line import FlakyLine, answer, dead_url
from tests.scripted_worker import say, undisturbed
from tokenspool import ApiError, JobFailedError, UnreachableError
from tokenspool.celery import TASK
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

HELD = "[hold:1]"
TASKS = """
import json, pathlib
from celery import Celery
from tokenspool.celery import generate

class Stubborn(Celery().Task):
    autoretry_for = (Exception,)

app = Celery("tasks", task_cls=Stubborn)
app.conf.update(json.loads(pathlib.Path("settings.json").read_text()))
app.conf.task_annotations = {"*": {"max_retries": 1}}

@app.task
def echo(value):
    return value

@app.task(bind=True)
def delegate(self, prompt):
    return self.replace(generate.s(prompt))
"""


class Shop:
    """The app as its web process has it, which sends tasks, and a folder for its workers."""

    def __init__(self, rig, url, **settings):
        self.rig, self.folder = rig, rig.folder / uuid.uuid4().hex[:8]
        self.folder.mkdir()
        self.redis = rig.redis()
        redis = broker_url(self.redis)
        settings = {"broker_url": redis, "result_backend": redis, "tokenspool_url": url} | settings
        (self.folder / "settings.json").write_text(json.dumps(settings))
        (self.folder / "tasks.py").write_text(TASKS)
        self.app = Celery(set_as_current=False)
        self.app.conf.update(settings)
        self.generate = self.app.tasks[TASK]

    def worker(self, pool="solo"):
        return run_worker(self.rig, self.folder, "--pool", pool, *QUIET)

    def echo(self, *value):
        return self.app.signature("tasks.echo", value)


@pytest.fixture(scope="module")
def shop(shared_deployment):
    with Deployment() as rig:
        shop = Shop(rig, shared_deployment.http.url)
        shop.worker("prefork")
        yield shop


@pytest.fixture
def eager(http):
    """The task as a unit test of the user's runs it, without a broker."""
    app = Celery(set_as_current=False)
    app.conf.tokenspool_url = http.url
    return app.tasks[TASK]


def jobs_of(http, result):
    return http.get("/v1/jobs", params={"metadata.celery_task_id": result.id}).json()["data"]


def until_waiting(http, result):
    """Return the id of the task's job, once the task has begun to wait for it."""
    [job] = wait_for(lambda: jobs_of(http, result))
    wait_for(lambda: result.state == "RETRY")
    return job["id"]


def failure_of(result):
    wait_for(result.ready)
    assert result.state == "FAILURE"
    return result.result


def user(content):
    return [{"role": "user", "content": content}]


def parts(text):
    return user([{"type": "text", "text": text}])


@pytest.mark.parametrize(
    ("given", "fields", "sent"),
    [
        (["once"], {}, {"prompt": "once"}),
        ([[5, 6]], {}, {"prompt": [5, 6]}),
        ([], {"prompt": "a {input}"}, {"prompt": "a {input}"}),
        ([{"text": "{input}\\1"}], {"prompt": "{a} {input}"}, {"prompt": "{a} {input}\\1"}),
        ([[{"text": "a"}, "b"]], {"messages": user("{input}?")}, {"messages": user("a\n\nb?")}),
        (["a"], {"messages": parts("{input}{input}")}, {"messages": parts("aa")}),
        ([{"prompt": "a", "seed": 1, "top_k": 3}], {"seed": 2}, {"seed": 2, "top_k": 3}),
    ],
)
def test_the_input_goes_into_the_request(eager, http, given, fields, sent):
    result = eager.apply(given, fields | {"max_tokens": 1}).get()
    assert sent.items() <= http.job(result["id"])["request"].items()


@pytest.mark.parametrize(
    ("given", "fields", "message"),
    [
        (["a"], {"prompt": "b"}, r"prompt has no \{input\}.*generate\.si"),
        ([None], {"prompt": "{input}"}, "of type NoneType"),
        ([[{"label": "a"}]], {}, "of type dict"),
        (["a"], {"job_id": "job_1"}, "job_id takes no other argument"),
        (["a"], {"stream": True}, "cannot stream"),
        (["a"], {"max_token": 1}, "max_tokens"),
        (["a"], {"metadata": "b"}, "metadata"),
    ],
)
def test_bad_arguments_fail_the_task_with_their_cause(eager, given, fields, message):
    with pytest.raises((TypeError, ValueError, ApiError), match=message):
        eager.apply(given, fields).get()


def test_tasks_share_a_job_only_by_a_key(eager):
    key = uuid.uuid4().hex
    shared = {eager.apply([say("a")], {"idempotency_key": key}).get()["id"] for _ in range(2)}
    direct = {eager(say("a"))["id"] for _ in range(2)}
    assert (len(shared), len(shared | direct)) == (1, 3)


def test_a_task_whose_next_message_cannot_be_sent_is_requeued():
    with dead_url() as url:
        app = Celery(broker=url.replace("http", "redis"), set_as_current=False)
        app.conf.update(tokenspool_url=url, task_publish_retry=False)
        app.conf.broker_transport_options = {"max_retries": 0}
        task = app.tasks[TASK]
        task.push_request(id="a", args=["once"], kwargs={}, called_directly=False)
        with pytest.raises(Reject) as rejection:
            task.run("once")
    assert rejection.value.requeue


def test_importing_it_without_celery_says_what_to_install():
    script = "import sys; sys.modules['celery'] = None; import tokenspool.celery"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert 'needs Celery; run `pip install "celery>=5.3"`' in done.stderr.splitlines()[-1]


@pytest.mark.slow
class TestWithWorkers:
    def test_chain_group_and_chord_pass_texts_on_as_json(self, shop, http):
        slowly = shop.generate.s(max_tokens=3).clone
        first = undisturbed("[pace:0.2]a", 3)
        second = undisturbed(f"[pace:0.2]then{first}", 3)
        flow = chain(
            shop.echo("[pace:0.2]a"),
            slowly(),
            slowly(kwargs={"prompt": "[pace:0.2]then{input}"}),
            shop.echo(),
        ).delay()
        header = group(slowly([f"[pace:0.2]{say('x')}"]), slowly([say("y")]))
        joined = chord(header, slowly(kwargs={"prompt": "<{input}>"})).delay()

        result = flow.get(60)
        assert result == {
            "id": result["id"],
            "status": "completed",
            "model": "scripted",
            "text": second,
            "finish_reason": "length",
            "usage": http.job(result["id"])["usage"],
            "metadata": {"celery_task_id": flow.parent.id},
        }
        assert joined.get(60)["text"] == undisturbed("<x\n\ny>", 3)

    def test_jobs_hold_no_slot_and_a_cancel_a_delete_or_a_revoke_ends_them(self, shop, http):
        results = cancelled, deleted, revoked = [shop.generate.delay(HELD) for _ in range(3)]
        ids = [until_waiting(http, result) for result in results]
        assert shop.echo(1).delay().get(60) == 1

        http.cancel(ids[0])
        http.delete(f"/v1/jobs/{ids[1]}")
        revoked.revoke()
        assert failure_of(cancelled).code == "cancelled"
        assert failure_of(deleted).code == "job_not_found"
        assert jobs_of(http, deleted) == []
        assert http.result(ids[2])["status"] == "cancelled"

    def test_a_task_of_the_users_can_replace_itself_with_it(self, shop):
        result = shop.app.send_task("tasks.delegate", [f"[pace:0.2]{say('a')}"])
        assert result.get(60)["text"] == "a"

    def test_a_failed_job_fails_its_chain(self, shop, http):
        result = (shop.generate.s("[pace:0.2][fail:2]") | shop.echo()).delay()
        error = failure_of(result)
        assert isinstance(error, JobFailedError)
        [job] = jobs_of(http, result.parent)
        assert str(error) == f"{job['id']} failed (generation_failed): {job['error']['message']}"

    def test_after_days_of_retries_it_goes_on_with_short_pauses(self, shop, http):
        with shop.app.connection() as connection:
            queue = connection.SimpleQueue("unserved")
            shop.generate.push_request(
                id="old",
                called_directly=False,
                retries=10**6,
                expires="2020-01-01T00:00:00+00:00",
                delivery_info={"exchange": "", "routing_key": "unserved"},
            )
            with pytest.raises(Retry) as retry:
                shop.generate.run(HELD)
            shop.generate.pop_request()
            message = queue.get(timeout=60)
            message.ack()
        job_id = message.decode()[1]["job_id"]
        assert http.cancel(job_id)["metadata"] == {"celery_task_id": "old"}
        assert (retry.value.when, message.headers["expires"]) == (15, None)
        assert HELD not in str(message.body)

    def test_a_worker_killed_before_it_heard_the_answer_makes_no_second_job(self, deployment, http):
        with FlakyLine(http.url, ("stall", 0)) as line:
            shop = Shop(deployment, line.url)
            doomed = shop.worker()
            result = shop.generate.delay("once", max_tokens=3)
            [job] = wait_for(lambda: jobs_of(http, result))
            doomed.kill()
            # As if the visibility timeout had passed, and the dead worker's lock had lapsed.
            [tag] = shop.redis.client.zrange("unacked_index", 0, -1)
            shop.redis.client.zadd("unacked_index", {tag: 1})
            shop.redis.client.delete("unacked_mutex")
            shop.worker()
            assert result.get(60)["id"] == job["id"]
        assert len(jobs_of(http, result)) == 1

    def test_lost_answers_and_a_server_that_is_away_make_no_second_job(self, deployment, http):
        with FlakyLine(http.url, ("cut", 0), answer("502 Bad Gateway"), ("cut", 20)) as line:
            shop = Shop(deployment, line.url)
            shop.worker()
            result = shop.generate.delay("once", max_tokens=3)
            assert result.get(60)["text"] == undisturbed("once", 3)
            assert not line.mishaps
        assert len(jobs_of(http, result)) == 1

    def test_patience_limits_an_outage_but_not_a_full_queue(self, deployment):
        key = "k" * 32
        options = ("--max-queued", "1", "--api-key", key)
        deployment.redis()
        api = deployment.api(*options)
        deployment.scripted_worker("--concurrency", "1")
        http = deployment.client(api, headers={"Authorization": f"Bearer {key}"}).until_ready()
        shop = Shop(deployment, api.url, tokenspool_patience=0.5, tokenspool_api_key=key)
        worker = shop.worker()
        http.until_tokens(running := http.submit(HELD), 1)
        http.submit(say("a"))

        result = shop.generate.delay(say("b"))
        worker.says(r"(?s)(Retry in .*queue is full.*){2}")
        http.cancel(running)
        assert result.get(60)["text"] == "b"
        assert len(jobs_of(http, result)) == 1

        api.kill()
        error = failure_of(shop.generate.delay("once"))
        assert isinstance(error, UnreachableError)
        assert api.url in str(error)

    def test_it_waits_for_tokens_that_are_reserved_and_fails_once_they_are_spent(self, deployment):
        deployment.redis()
        secret, _ = Keys(connect(deployment.redis_url)).create("app", tokens_per_day=100)
        api, _ = deployment.api(), deployment.scripted_worker()
        http = deployment.client(api, headers={"Authorization": f"Bearer {secret}"}).until_ready()
        shop = Shop(deployment, api.url, tokenspool_patience=0, tokenspool_api_key=secret)
        worker = shop.worker()
        http.until_tokens(running := http.submit(HELD, max_tokens=60), 1)

        result = shop.generate.delay("once", max_tokens=60)
        worker.says(r"Retry in .*reserved")
        http.cancel(running)
        assert result.get(60)["usage"]["completion_tokens"] == 60
        error = failure_of(shop.generate.delay("once", max_tokens=60))
        assert (type(error), error.code) == (ApiError, "budget_exceeded")

    def test_it_works_on_a_broker_of_files(self, deployment, http, tmp_path):
        folders = dict.fromkeys(("data_folder_in", "data_folder_out"), str(tmp_path))
        options = folders | {"control_folder": str(tmp_path / "control")}
        shop = Shop(
            deployment, http.url, broker_url="filesystem://", broker_transport_options=options
        )
        (tmp_path / "control").mkdir()
        shop.worker()
        header = [shop.generate.s(f"[pace:0.2]{say(text)}") for text in "ab"]
        flow = chord(header, shop.generate.s(max_tokens=3), app=shop.app).delay()
        assert flow.get(60)["text"] == undisturbed("a\n\nb", 3)
