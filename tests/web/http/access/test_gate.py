import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from benchmarks.rig import wait_for
from tests.deployment import logged, text_of
from tests.scripted_worker import say, undisturbed
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

PUBLIC = {"/health", "/ready", "/", "/client.js", "/page/<path:name>"}
PUBLIC |= {"/v2/health/live", "/v2/health/ready", "/openapi.json", "/page@<version>/<path:name>"}
# In a process of its own, since the application is made for gevent.
LIST_ROUTES = """
import json, sys
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.web.app import create_app
from tokenspool.web.http.services import Services
app = create_app(Services(ApiSettings(redis_url=sys.argv[1])))
print(json.dumps([(m, rule.rule) for rule in app.url_map.iter_rules() for m in rule.methods]))
"""


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def token_of(url):
    return url.partition("?token=")[2]


@pytest.fixture(scope="module")
def routes(locked):
    listing = [sys.executable, "-c", LIST_ROUTES, locked.redis_url]
    found = json.loads(subprocess.run(listing, capture_output=True, check=True).stdout)
    assert ["POST", "/v1/jobs"] in found
    return [(method, rule) for method, rule in found if rule not in PUBLIC]


def opened(http, routes, job_id, **how):
    """The routes that answer with anything but a 401."""
    paths = ((method, rule, re.sub("<[^>]+>", job_id, rule)) for method, rule in routes)
    return {(m, rule) for m, rule, path in paths if http.request(m, path, **how).status_code != 401}


def test_no_route_is_open_by_accident(locked, routes):
    job_id = locked.admin.run("a", max_tokens=1)["id"]
    for headers in ({}, bearer("wrong"), bearer("tsp_wrong"), {"Authorization": "the-admin-key"}):
        assert opened(locked.anonymous, routes, job_id, headers=headers) == set()
    refused = locked.anonymous.get("/no/such/route")
    assert code_of(refused) == (401, "missing_api_key")
    assert refused.headers["WWW-Authenticate"] == "Bearer"
    assert locked.anonymous.get("/health").status_code == 200


def test_a_token_opens_one_route_of_one_job(locked, routes, user):
    alice = user()
    job, other = alice.run("a", max_tokens=1), alice.run("b", max_tokens=1)
    for use, methods in (("stream", ("GET", "HEAD")), ("cancel", ("POST",))):
        query = {"token": token_of(job[f"{use}_url"])}
        found = opened(locked.anonymous, routes, job["id"], params=query)
        assert found == {(m, f"/v1/jobs/<job_id>/{use}") for m in (*methods, "OPTIONS")}
        assert opened(locked.anonymous, routes, other["id"], params=query) == set()


def test_a_browser_streams_and_cancels_with_no_key_but_reads_nothing_by_cancelling(locked, user):
    for owner in (user(), locked.admin):
        job = owner.job(owner.submit("[hold:3]"))
        owner.until_tokens(job["id"], 3)
        cancelled = locked.anonymous.post(job["cancel_url"]).json()
        assert cancelled == {"id": job["id"], "status": "cancelled", "finish_reason": "cancelled"}
        lines = locked.anonymous.get(job["stream_url"] + "&format=ndjson").iter_lines()
        assert text_of(logged(map(json.loads, lines))) == undisturbed("[hold:3]", 3)
        assert owner.post(job["cancel_url"]).json()["text"]


def test_an_altered_token_is_refused(locked, user):
    alice, bob = user(), user()
    job = alice.run("a", max_tokens=1)
    token = token_of(job["stream_url"])
    for wrong in (token[:32], token[:32] + bob.key.id[4:], token[1:], "é" * 48, "\0"):
        response = locked.anonymous.get(f"/v1/jobs/{job['id']}/stream", params={"token": wrong})
        assert code_of(response) == (401, "invalid_token")


def test_a_key_sees_only_its_own_jobs_and_an_admin_all(locked, user):
    alice, bob, root = user(), user(), user(admin=True)
    job_id = alice.submit("[hold:1]")
    path = f"/v1/jobs/{job_id}"
    for method, end in (("GET", ""), ("GET", "/stream"), ("POST", "/cancel"), ("DELETE", "")):
        assert code_of(bob.request(method, path + end)) == (404, "job_not_found")
    assert bob.get("/v1/jobs").json()["data"] == []
    for client in (alice, root, locked.admin):
        assert client.get("/v1/jobs").json()["data"][0]["id"] == job_id
    assert root.cancel(job_id)["status"] == "cancelled"


def test_a_key_sees_only_its_own_responses_files_and_batches(locked, routes, user):
    alice, bob = user(), user()
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": chat}
    upload = {"files": {"file": ("in.jsonl", json.dumps(line))}, "data": {"purpose": "batch"}}
    file_id = alice.post("/v1/files", **upload).json()["id"]
    batch = {"input_file_id": file_id, "endpoint": line["url"], "completion_window": "24h"}
    made = {
        "/v1/files": file_id,
        "/v1/batches": alice.post("/v1/batches", json=batch).json()["id"],
        "/v1/responses": alice.post("/v1/responses", json={"input": say("a")}).json()["id"],
    }
    for kind, made_id in made.items():
        for method, rule in routes:
            if rule.startswith(f"{kind}/<") and method != "OPTIONS":
                path = re.sub("<[^>]+>", made_id, rule)
                assert bob.request(method, path).status_code == 404, (method, rule)
        assert [c.get(f"{kind}/{made_id}").status_code for c in (alice, locked.admin)] == [200, 200]
    assert [bob.get(kind).json()["data"] for kind in ("/v1/files", "/v1/batches")] == [[], []]
    assert bob.post("/v1/batches", json=batch).status_code in (400, 404)
    follow_up = {"input": say("b"), "previous_response_id": made["/v1/responses"]}
    assert bob.post("/v1/responses", json=follow_up).status_code in (400, 404)
    [item] = alice.get(f"/v1/responses/{made['/v1/responses']}").json()["output"]
    reference = {"input": [{"type": "item_reference", "id": item["id"]}]}
    counts = [each.post("/v1/responses/input_tokens", json=reference) for each in (alice, bob)]
    assert [each.status_code for each in counts] == [200, 404]
    wait_for(lambda: alice.get(f"/v1/batches/{made['/v1/batches']}").json()["completed_at"])
    assert locked.keys.usage(alice.key)["jobs"] == 2


def test_a_key_may_come_as_anthropics_clients_send_it(locked, user):
    def count(secret):
        body, headers = {"messages": [{"role": "user", "content": "a"}]}, {"x-api-key": secret}
        return locked.anonymous.post("/v1/messages/count_tokens", json=body, headers=headers)

    assert count(user().secret).status_code == 200
    refused = count("wrong").json()
    assert (refused["type"], refused["error"]["type"]) == ("error", "authentication_error")


def test_keys_share_neither_idempotency_keys_nor_a_cache_scope(locked, user):
    alice, bob = user(), user()
    how = {"json": {"prompt": "a", "max_tokens": 1}, "headers": {"Idempotency-Key": "same"}}
    first, again, other = (c.post("/v1/jobs", **how).json()["id"] for c in (alice, alice, bob))
    assert first == again != other
    store = Store(connect(locked.redis_url))
    assert [store.spec(each).cache_scope for each in (first, other)] == [alice.key.id, bob.key.id]


def test_a_key_is_held_to_its_unfinished_jobs_and_its_usage_is_counted(locked, user):
    alice = user(max_jobs=1)
    job_id = alice.submit("[hold:2]")
    alice.until_tokens(job_id, 2)
    assert code_of(alice.post("/v1/jobs", json={"prompt": "a"})) == (429, "too_many_jobs")
    jobs = [alice.cancel(job_id), alice.run("a", max_tokens=5)]
    prompts = sum(job["usage"]["prompt_tokens"] for job in jobs)
    expected = {"jobs": 2, "prompt_tokens": prompts, "completion_tokens": 7}
    assert locked.keys.usage(alice.key) == expected


def test_a_low_key_gets_low_unasked_and_an_error_when_it_asks_for_more(user):
    alice = user(highest_priority="low")
    assert alice.run("a", max_tokens=1)["priority"] == "low"
    answered = alice.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
    assert alice.job(answered.headers["X-Job-Id"])["priority"] == "low"
    refused = alice.post("/v1/jobs", json={"prompt": "a", "priority": "normal"})
    assert code_of(refused) == (400, "priority_not_allowed")
    assert user(highest_priority="normal").run("a", max_tokens=1)["priority"] == "normal"


def test_revoking_a_key_ends_it_and_its_tokens(locked, user):
    alice = user()
    job = alice.run("a", max_tokens=1)
    locked.keys.revoke(alice.key)
    # The revocation closes the key's connections, even under a request.
    with suppress(httpx.TransportError):
        wait_for(lambda: alice.get("/v1/jobs").status_code == 401)
    assert code_of(alice.get("/v1/jobs")) == (401, "invalid_api_key")
    assert code_of(locked.anonymous.get(job["stream_url"])) == (401, "invalid_token")
    assert locked.admin.job(job["id"])["status"] == "completed"


def test_keys_tokens_prompts_and_outputs_are_not_logged_nor_keys_stored(locked, user):
    alice = user()
    job = alice.run("confidential " + say("classified"))
    assert locked.anonymous.get(job["stream_url"] + "&format=text").text == "classified"
    locked.anonymous.put(job["cancel_url"])
    # gunicorn quotes what it cannot parse.
    for head in (f"GET {job['stream_url']}", f"GET / HTTP/1.1\r\nBearer {alice.secret}"):
        with socket.create_connection(("127.0.0.1", alice.base_url.port)) as raw:
            raw.sendall(f"{head}\r\n\r\n".encode())
            assert b" 400 " in raw.recv(100)
    locked.first_worker.says(f"{job['id']} Attempt 1 is over")
    logs = locked.first_api.output + locked.first_worker.output
    tokens = [token_of(job[name]) for name in ("stream_url", "cancel_url")]
    for private in (alice.secret, "the-admin-key", "confidential", "classified", *tokens):
        assert private not in logs
    written = b"".join(file.read_bytes() for file in locked.server.folder.rglob("*.aof"))
    assert alice.key.digest.encode() in written
    assert alice.secret.encode() not in written
    assert b"the-admin-key" not in written


def test_streams_wait_for_redis_and_show_a_job_only_to_those_who_may_see_it(locked, user):
    alice, bob = user(), user()
    job = alice.run("a", max_tokens=4)
    path = f"/v1/jobs/{job['id']}/stream?format=ndjson"
    asks = [(alice, path, {}), (locked.anonymous, job["stream_url"] + "&format=ndjson", {})]
    asks += [(bob, path, {}), (locked.anonymous, path, bearer("tsp_unknown"))]
    locked.server.terminate()
    try:
        streams = [c.send(c.build_request("GET", p, headers=h), stream=True) for c, p, h in asks]
        assert [each.status_code for each in streams] == [200] * 4
        assert locked.anonymous.get(path).status_code == 401
        assert locked.anonymous.get("/v1/jobs", headers=bearer("tsp_unknown")).status_code == 503
    finally:
        locked.server.start()
    for each in streams[:2]:
        assert text_of(logged(map(json.loads, each.iter_lines()))) == job["text"]
    for each in streams[2:]:
        events = map(json.loads, each.iter_lines())
        assert next(e for e in events if e["event"] != "status")["event"] == "error"


def test_the_first_key_locks_the_api_and_nothing_opens_it_again(deployment):
    http = deployment.simple()
    assert "?" not in http.run("a", max_tokens=1)["stream_url"]
    keys = Keys(connect(deployment.redis_url))
    secret, key = keys.create("only")
    assert http.get("/v1/jobs", headers=bearer(secret)).json()["data"] == []
    assert http.get("/v1/jobs").status_code == 401

    keys.revoke(key)
    assert deployment.client(deployment.api()).get("/v1/jobs").status_code == 401
    deployment.server.client.flushall()
    wait_for(lambda: deployment.server.client.hget("tokenspool:store", "secret"))
    assert http.get("/v1/jobs", headers=bearer(secret)).status_code == 401
    deployment.first_api.kill()
    deployment.first_api.start()
    deployment.first_api.says("Redis has lost its API keys.* delete (.*locked) and")
    assert deployment.client(deployment.first_api).get("/v1/jobs").status_code == 401


def test_revoking_a_key_closes_its_streams_and_waits_and_no_other_key_s(locked, user):
    ann, bob = user(), user()
    job, others = ann.job(ann.submit("[hold:1]")), bob.submit("[hold:1]")
    by_token = locked.anonymous.stream("GET", job["stream_url"])
    with ThreadPoolExecutor() as pool, bob.follow(others) as kept:
        waiting = pool.submit(ann.job, job["id"], wait=600)
        with ann.follow(job["id"]) as events, by_token as response:
            wait_for(lambda: "tokenspool_open_streams 4" in locked.admin.get("/metrics").text)
            locked.keys.revoke(ann.key)
            for read in (lambda: list(events), response.read, waiting.result):
                with pytest.raises(httpx.TransportError):
                    read()
        bob.cancel(others)
        assert logged(kept)[-1]["status"] == "cancelled"
    assert locked.admin.cancel(job["id"])["status"] == "cancelled"
