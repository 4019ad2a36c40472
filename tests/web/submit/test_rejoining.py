"""A client's own retry, after the API process that held its call was killed."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from benchmarks.rig import wait_for
from tests.deployment import Deployment
from tests.scripted_worker import undisturbed
from tests.web.dialects.openai.clients import CHAT_TOOLS, client_of, job_id, user
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

pytestmark = pytest.mark.slow

PATH = "/v1/chat/completions"


@pytest.fixture(scope="module")
def own(redis_program):
    with Deployment() as made:
        made.http = made.simple()
        yield made


def running(http):
    return {job["id"] for job in http.get("/v1/jobs?status=running").json()["data"]}


def notes(own):
    client = own.server.client
    return sum(map(client.hlen, client.keys("tokenspool:calls:*")))


def test_the_openai_package_s_retry_rejoins_its_job(own):
    api, prompt = own.api(), "[pace:0.1]"
    client = client_of(own.client(api).until_ready()).with_options(max_retries=20)
    asked = {"model": "scripted", "messages": user(prompt), "max_tokens": 20}
    with ThreadPoolExecutor() as threads:
        call = threads.submit(client.chat.completions.create, **asked)
        wait_for(lambda: notes(own))
        api.kill()
        [first] = own.http.get("/v1/jobs").json()["data"]
        api.start()
        answer = call.result()
    assert answer.choices[0].message.content == undisturbed(f"user\n{prompt}\nassistant\n", 20)
    assert [job["id"] for job in own.http.get("/v1/jobs").json()["data"]] == [job_id(answer)]
    assert job_id(answer) == first["id"]
    wait_for(lambda: not notes(own))


@pytest.mark.parametrize("is_agent", [False, True])
def test_each_orphan_goes_to_one_retry_and_a_waiting_call_s_job_to_none(own, is_agent):
    body = {"messages": user("[hold:1]"), "stream": True} | (
        {"tools": CHAT_TOOLS} if is_agent else {}
    )
    api, streams = own.api(), []
    doomed = own.client(api).until_ready()

    def call(http, count, **other):
        headers = {} if is_agent else {"x-stainless-retry-count": str(count)}
        request = http.build_request("POST", PATH, json=body | other, headers=headers)
        streams.append(http.send(request, stream=True))
        return streams[-1].headers["X-Job-Id"]

    orphans = {call(doomed, 0), call(doomed, 0)}
    others = {call(own.http, 1)}
    api.kill()
    others.add(call(own.http, 1, temperature=0.5))
    others |= set() if is_agent else {call(own.http, 0)}
    assert {call(own.http, 1), call(own.http, 2)} == orphans
    others.add(call(own.http, 1))
    assert len(orphans | others) == len(streams) - 2
    for stream in streams:
        stream.close()
    wait_for(lambda: not (running(own.http) or notes(own)))


def opened(http, body, count, **headers):
    headers |= {"x-stainless-retry-count": str(count)}
    request = http.build_request("POST", PATH, json=body | {"stream": True}, headers=headers)
    return http.send(request, stream=True)


def test_a_process_that_seemed_dead_does_not_cancel_the_job_that_a_retry_has_rejoined(own):
    api, apis = own.api(), own.server.client
    doomed, body = own.client(api).until_ready(), {"messages": user("[hold:2]")}
    first, witness = opened(doomed, body, 0), opened(doomed, body | {"seed": 1}, 0)
    [process] = {each for name in apis.keys("tokenspool:calls:*") for each in apis.hvals(name)}
    api.signal_all(signal.SIGSTOP)
    apis.zrem("tokenspool:apis", process)  # as five seconds of silence would
    first.close()
    retry = opened(own.http, body, 1)
    witness.close()
    api.signal_all(signal.SIGCONT)
    wait_for(lambda: own.http.job(witness.headers["X-Job-Id"])["status"] == "cancelled")
    api.terminate()
    assert running(own.http) == {first.headers["X-Job-Id"]} == {retry.headers["X-Job-Id"]}
    retry.close()
    wait_for(lambda: not (running(own.http) or notes(own)))


def test_just_after_an_outage_an_equal_request_does_not_share_a_live_calls_job(own):
    api, redis = own.api(), own.server.client
    slow, body = own.client(api).until_ready(), {"messages": user("[hold:3]")}
    first = opened(slow, body, 0)
    [process] = {each for name in redis.keys("tokenspool:calls:*") for each in redis.hvals(name)}
    # The first call's process is the last to subscribe again.
    api.signal_all(signal.SIGSTOP)
    redis.client_kill_filter(_type="pubsub")
    wait_for(lambda: not redis.hexists("tokenspool:present", process))
    wait_for(lambda: redis.hlen("tokenspool:present") == 2)
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(opened, own.http, body, 1)
        wait([asking], timeout=0.3)
        api.signal_all(signal.SIGCONT)
        second = asking.result()
    assert second.headers["X-Job-Id"] != first.headers["X-Job-Id"]
    second.close()
    wait_for(lambda: running(own.http) == {first.headers["X-Job-Id"]})
    first.close()
    wait_for(lambda: not (running(own.http) or notes(own)))
    api.terminate()


def test_a_key_at_its_limit_rejoins_its_own_job_and_another_key_does_not(redis_program):
    body = {"messages": user("[hold:1]"), "response_format": {"type": "json_object"}}
    with Deployment() as made:
        http, keys = made.simple(), Keys(connect(made.redis_url))
        ann, bob = (f"Bearer {keys.create(name, max_jobs=1)[0]}" for name in ("ann", "bob"))
        doomed = made.client(api := made.api()).until_ready()
        first = opened(doomed, body, 0, Authorization=ann)
        api.kill()
        streams = [opened(http, body, 1, Authorization=each) for each in (ann, bob)]
        own, other = (each.headers.get("X-Job-Id") for each in streams)
        assert own == first.headers["X-Job-Id"]
        assert other not in (own, None)
