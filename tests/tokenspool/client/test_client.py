import asyncio
import inspect
import pickle
import subprocess
import sys
import uuid
from datetime import date

import pytest

import tokenspool
from tests.flaky_line import FlakyLine, answer, dead_url
from tests.scripted_worker import say, undisturbed
from tokenspool import (
    ApiError,
    BatchFailedError,
    End,
    JobFailedError,
    UnreachableError,
    WaitTimeoutError,
)
from tokenspool.client import calls
from tokenspool.client.data import JobFields
from tokenspool.tasks import start
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Supervision
from tokenspool.web.dialects.jobs.request import JobRequest


class Blocking:
    """An AsyncClient behind the methods of a Client, so that one test serves both."""

    def __init__(self, runner, client):
        self._runner, self._client = runner, client

    def __getattr__(self, name):
        def call(*arguments, **named):
            made = getattr(self._client, name)(*arguments, **named)
            return self._each(made) if inspect.isasyncgen(made) else self._runner.run(made)

        return call

    def _each(self, items):
        async def step():
            return await anext(items, None)

        return iter(lambda: self._runner.run(step()), None)


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    made = []

    def make(url, *arguments, **options):
        if request.param == "blocking":
            made.append(tokenspool.Client(url, *arguments, **options))
        else:
            made.append(Blocking(runner, tokenspool.AsyncClient(url, *arguments, **options)))
        return made[-1]

    with asyncio.Runner() as runner:
        yield make
        for client in made:
            client.close()


def whole_text(events):
    assert [event.id for event in events] == list(range(1, len(events) + 1))
    assert isinstance(events[-1], End)
    return "".join(event.text for event in events)


def test_a_job_is_submitted_streamed_and_waited_for(http, connect):
    client, text = connect(f"{http.url}/v1/"), "Zoë 🦊\u2028a\r\nb EN"
    job = client.submit(say(text), stop="END", metadata={"n": 1})
    assert whole_text(list(client.stream(job.id))) == text
    done = client.wait(job.id)
    assert (done.status, done.text, done.metadata) == ("completed", text, {"n": 1})
    assert done.usage.completion_tokens == done.last_event_id - 1
    assert next(client.stream(job.id, after=3)).id == 4
    assert list(client.stream(job.id, after=done.last_event_id)) == []


def test_a_stream_gives_each_token_once_through_cuts_stalls_and_gateway_errors(http, connect):
    prompt = "[pace:0.002] flaky"
    job_id = http.submit(prompt, max_tokens=120)
    cuts = [("cut", size) for size in (0, 40, 555, 901, 1234)]
    with FlakyLine(http.url, *cuts, answer("502 Bad Gateway"), ("stall", 777)) as line:
        events = list(connect(line.url, stall=0.5).stream(job_id))
        assert not line.mishaps
    assert whole_text(events) == undisturbed(prompt, 120)


def test_a_submit_whose_answer_is_lost_makes_one_job(http, connect):
    mark = {"test": uuid.uuid4().hex}
    with FlakyLine(http.url, ("cut", 0), ("cut", 30)) as line:
        client = connect(line.url)
        job = client.submit("once", max_tokens=2, metadata=mark)
        assert len(line.arrivals) == 3
        assert [each.id for each in client.list(metadata=mark)] == [job.id]


def test_a_key_of_ones_own_gives_the_same_job_to_another_client(http, connect):
    key = f"größe {uuid.uuid4()}"
    ids = {connect(http.url).submit("a", max_tokens=1, idempotency_key=key).id for _ in range(2)}
    assert len(ids) == 1


def test_a_submit_waits_as_long_as_retry_after_says(http, connect):
    with FlakyLine(http.url, answer("429 Too Many Requests", "Retry-After: 0.7\r\n")) as line:
        assert connect(line.url).submit("later", max_tokens=1).id
    assert line.arrivals[1] - line.arrivals[0] >= 0.7


def test_a_retry_after_beyond_the_patience_raises_at_once(http, connect):
    with FlakyLine(http.url, answer("429 Too Many Requests", "Retry-After: 999\r\n")) as line:
        with pytest.raises(ApiError) as caught:
            connect(line.url).submit("later")
        assert (caught.value.status, len(line.arrivals)) == (429, 1)


def test_a_failed_job_raises_after_its_tokens(http, connect):
    client, events = connect(http.url), []
    job = client.submit("[fail:3]")
    with pytest.raises(JobFailedError, match="as scripted") as caught:
        events.extend(client.stream(job.id))
    assert whole_text(events) == client.get(job.id).text == undisturbed("[fail:3]", 3)
    assert pickle.loads(pickle.dumps(caught.value)).job_id == job.id
    with pytest.raises(JobFailedError):
        client.wait(job.id)
    with pytest.raises(JobFailedError):
        list(client.stream(job.id, after=4))


def test_a_wait_that_times_out_leaves_the_job_and_a_cancel_ends_it(http, connect):
    client = connect(http.url)
    job = client.submit("[hold:2]")
    with pytest.raises(WaitTimeoutError):
        client.wait(job.id, timeout=0.1)
    assert not client.get(job.id).has_ended
    assert client.cancel(job.id).status == client.wait(job.id).status == "cancelled"
    assert list(client.stream(job.id))[-1].status == "cancelled"


def test_a_stream_that_the_server_cannot_go_on_with_raises(http, connect):
    lost = '{"event": "error", "error": {"code": "log_rewritten", "message": "Start again."}}\n'
    mishap = answer("200 OK", "Content-Type: application/x-ndjson\r\n", lost)
    with FlakyLine(http.url, mishap) as line, pytest.raises(ApiError, match="Start again"):
        next(connect(line.url).stream("job_1"))


def test_a_list_goes_on_over_pages_newest_first(http, connect, monkeypatch):
    monkeypatch.setattr(calls, "MAX_JOBS_PER_PAGE", 2)
    client, mark = connect(http.url), {"test": uuid.uuid4().hex, "n": 7}
    ids = [http.run("x", max_tokens=1, metadata=mark)["id"] for _ in range(5)][::-1]
    assert [job.id for job in client.list(metadata=mark)] == ids
    assert [job.id for job in client.list("completed", metadata=mark, limit=3)] == ids[:3]
    assert not list(client.list(["queued", "failed"], metadata=mark))


def test_a_list_goes_on_after_an_empty_page():
    pages = calls.PageCursor((), None, "rare", None)
    assert pages.advance({"data": [], "has_more": True, "next_after": "job_7"}) == []
    assert next(pages.calls()).options["params"]["after"] == "job_7"


def test_a_chat_has_its_deltas_and_its_message_until_it_is_deleted(http, connect):
    client = connect(http.url)
    job = client.submit(messages=[{"role": "user", "content": say("the cat")}])
    assert client.wait(job.id).message == {"role": "assistant", "content": "the cat"}
    deltas = [event.delta for event in client.stream(job.id, after=1, deltas=True)]
    assert "".join(each.get("content", "") for each in deltas) == "he cat"
    with FlakyLine(http.url, ("cut", 0)) as line:
        connect(line.url).delete(job.id)
    with pytest.raises(ApiError, match="There is no job"):
        client.get(job.id)


def test_a_batch_gives_a_result_for_each_request(http, connect):
    client = connect(http.url)
    requests = {"good": {"prompt": say("Zoë")}, "bad": {"prompt": "a", "max_tokens": 0}}
    batch = client.wait_batch(client.submit_batch(requests, metadata={"a": 1}).id)
    assert (batch.status, batch.metadata) == ("completed", {"a": 1})
    good, bad = client.batch_results(batch.id)
    assert (good.custom_id, good.job.text, good.error) == ("good", "Zoë", None)
    assert (bad.custom_id, bad.job, bad.error["param"]) == ("bad", None, "max_tokens")
    with pytest.raises(BatchFailedError, match="custom_id must be"):
        client.wait_batch(client.submit_batch({"": {}}).id)


@pytest.mark.slow
def test_a_batch_is_paused_resumed_and_cancelled(http, connect):
    client = connect(http.url)
    # The route is spelt as Azure does.
    batch = client.submit_batch([{"prompt": "[hold:1]"}], endpoint="/completions")
    assert batch.endpoint == "/v1/completions"
    with pytest.raises(WaitTimeoutError):
        client.wait_batch(batch.id, timeout=0)
    assert client.pause_batch(batch.id).paused_at
    assert not client.resume_batch(batch.id).paused_at
    client.cancel_batch(batch.id)
    assert client.wait_batch(batch.id).status == "cancelled"


def test_a_refusal_raises_with_its_code_and_field(http, connect):
    client = connect(http.url)
    with pytest.raises(ApiError, match="Did you mean 'max_tokens'") as caught:
        client.submit("x", max_token=1)
    assert (caught.value.status, caught.value.param) == (400, "max_token")
    for job_id in ("job_unknown", "", ".."):
        with pytest.raises(ApiError, match="There is no job"):
            client.get(job_id)
    with pytest.raises(ApiError, match="There is no job"):
        next(client.stream("job_unknown"))


def test_an_address_with_no_tokenspool_behind_it_is_named(http, connect):
    with dead_url() as url, pytest.raises(UnreachableError, match=url):
        connect(url, first_patience=0.2).get("job_1")
    with FlakyLine(http.url, answer("200 OK")) as line, pytest.raises(ApiError, match="not as"):
        next(connect(line.url).stream("job_1"))


def test_streams_go_on_through_a_restart_of_an_api_that_has_a_key(deployment):
    key, prompt = "a-key-of-the-tests-own-0123456789", "[pace:0.01] restart"
    url = deployment.simple("--api-key", key).url
    with asyncio.Runner() as runner, tokenspool.Client(url, key) as client:
        other = Blocking(runner, tokenspool.AsyncClient(url, key))
        job = client.submit(prompt, max_tokens=300)
        streams = [client.stream(job.id), other.stream(job.id)]
        firsts = [next(stream) for stream in streams]
        deployment.first_api.kill()
        deployment.first_api.start()
        for first, stream in zip(firsts, streams, strict=True):
            assert whole_text([first, *stream]) == undisturbed(prompt, 300)
        other.close()
    with tokenspool.Client(url, "wrong") as stranger, pytest.raises(ApiError) as caught:
        stranger.get(job.id)
    assert caught.value.status == 401


def test_the_client_knows_every_field_of_a_job():
    assert JobFields.__annotations__.keys() | {"prompt", "stream"} == JobRequest.model_fields.keys()


def test_importing_the_client_loads_nothing_of_the_server():
    script = (
        "import sys, tokenspool; assert not {'httpx2', 'ssl'} & sys.modules.keys()\n"
        "from tokenspool import AsyncClient, Client\n"
        "print(*{'torch', 'flask', 'redis', 'tasks', 'web', 'workers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_an_admin_manages_keys_and_models_and_a_key_reads_its_usage(deployment, connect):
    url = deployment.simple("--api-key", "admin-key").url
    admin = connect(url, "admin-key")
    made = admin.create_key(
        "a.n/n", tokens_per_day=50, models=["typo"], expires_at=date(2099, 1, 1)
    )
    assert ("typo" in made.notice, made.expires_at, made.key in repr(made)) == (
        True,
        4070908800,
        False,
    )
    assert admin.update_key(made.id, models=None).models is None
    ann = connect(url, made.key)
    ann.wait(ann.submit([1, 2], max_tokens=40).id)
    with pytest.raises(ApiError, match="has used 42"):
        ann.submit([1, 2], max_tokens=40)
    [used] = ann.usage(start=date(2020, 1, 1))
    assert (used.key_name, used.completion_tokens, admin.usage(key="a.n/n")) == (
        "a.n/n",
        40,
        [used],
    )
    assert ann.current_key().today == admin.get_key("a.n/n").today
    assert admin.revoke_key(made.id) == admin.list_keys()[0]

    supervisor = Supervision(start.connect(deployment.redis_url))
    supervisor.report({"scripted": Status("loaded", is_configured=True, order=10**15)})
    assert admin.load_model("scripted").id == admin.unload_model("scripted").id == "scripted"
    assert admin.add_model("org/new", name="new").id == admin.list_models()[-1].id == "new"
