import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.rig import wait_for
from tests.deployment import text_of
from tests.scripted_worker import say, undisturbed
from tokenspool.tasks.jobs.job import new_job_id


def test_a_submit_answers_202_with_the_job_and_its_place(http):
    response = http.post("/v1/jobs", json={"prompt": "hi", "max_tokens": 4, "metadata": {"n": 1}})
    job = http.result(response.json()["id"])
    assert (response.status_code, response.headers["Location"]) == (202, f"/v1/jobs/{job['id']}")
    assert job.keys() == response.json().keys()
    assert (job["status"], job["finish_reason"], job["error"]) == ("completed", "length", None)
    assert (job["text"], job["metadata"], job["attempts"]) == (undisturbed("hi", 4), {"n": 1}, 1)
    assert job["usage"] == {"prompt_tokens": 3, "completion_tokens": 4, "cached_tokens": 0}
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    assert job["expires_at"] == pytest.approx(job["finished_at"] + 86400, abs=0.01)
    assert job["worker"] == http.workers()[0]["id"]
    assert (job["request"]["prompt"], type(job["request"]["seed"])) == ("hi", int)


def test_wait_gives_up_after_its_seconds_with_the_text_so_far(http):
    job_id = http.submit("[hold:2]")
    http.until_tokens(job_id, 2)
    job = http.job(job_id, wait=0.1)
    assert (job["status"], job["text"]) == ("running", undisturbed("[hold:2]", 2))
    http.cancel(job_id)


def test_cancel_frees_the_slot_keeps_the_text_and_can_be_repeated(http):
    job_id = http.submit(f"[hold:3]{say('ab<x')}", stop="<xy")
    http.until_tokens(job_id, 3)
    assert http.job(job_id)["text"] == "ab"
    job = http.cancel(job_id)
    assert (job["status"], job["finish_reason"], job["text"]) == ("cancelled", "cancelled", "ab<")
    assert http.cancel(job_id) == job
    assert text_of(http.events(job_id)) == "ab<"
    wait_for(lambda: [(w["running"], w["sequences"]) for w in http.workers()] == [(0, 0)])


def test_cancel_after_the_end_changes_nothing(http):
    job = http.run("hi", max_tokens=2)
    assert http.cancel(job["id"]) == job


def test_a_timeout_ends_a_running_job_and_keeps_its_text(http):
    job = http.run("[hold:2]", timeout=1.5)
    assert (job["status"], job["finish_reason"]) == ("failed", "timeout")
    assert (job["error"]["code"], job["text"]) == ("timeout", undisturbed("[hold:2]", 2))


def test_one_job_s_failure_leaves_its_batch_alone(http):
    prompt = "[pace:0.01]"
    healthy, broken = http.submit(prompt, max_tokens=30), http.run("[fail:3]")
    assert (broken["status"], broken["usage"]["completion_tokens"]) == ("failed", 3)
    assert "as scripted" in broken["error"]["message"]
    assert http.result(healthy)["text"] == undisturbed(prompt, 30)


def test_delete_ends_the_job_and_erases_its_prompt_and_output(http, shared_deployment):
    job_id = http.submit("[hold:1]")
    with http.follow(job_id) as events:
        next(event for event in events if event["event"] == "token")
        assert http.delete(f"/v1/jobs/{job_id}").status_code == 204
        assert next(events)["event"] in ("end", "error")
    assert http.get(f"/v1/jobs/{job_id}").status_code == 404
    assert shared_deployment.server.client.keys(f"*{job_id}*") == []


@pytest.mark.parametrize("job_id", [new_job_id(), "nope", "job_*"], ids=len)
@pytest.mark.parametrize("route", ["GET {}", "GET {}/stream", "POST {}/cancel", "DELETE {}"])
def test_an_unknown_id_is_a_404(http, route, job_id):
    method, path = route.format(f"/v1/jobs/{job_id}").split()
    response = http.request(method, path)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "job_not_found")


def test_a_wrong_method_has_the_usual_error_shape(http):
    response = http.put("/v1/jobs")
    assert (response.status_code, response.json()["error"]["code"]) == (405, "method_not_allowed")
    assert "POST" in response.headers["Allow"]


def test_jobs_are_listed_newest_first_by_status_and_metadata_in_pages(http):
    tag = secrets.token_hex(4)
    ids = [http.run("hi", max_tokens=1, metadata={"tag": tag, "n": n})["id"] for n in range(4)]
    failed = http.run("[fail:0]", metadata={"tag": tag})["id"]

    def listed(**query):
        page = http.get("/v1/jobs", params={"metadata.tag": tag, **query}).json()
        return [job["id"] for job in page["data"]], page["has_more"]

    assert listed(limit=2) == ([failed, ids[3]], True)
    assert listed(limit=3, after=ids[3]) == (ids[2::-1], False)
    assert listed(status="failed,cancelled") == ([failed], False)
    assert listed(**{"metadata.n": "2"}) == ([ids[2]], False)


@pytest.mark.parametrize("query", ["status=done", "limit=0", "limit=x", "after=5", "stauts=failed"])
def test_a_bad_filter_is_a_400(http, query):
    response = http.get(f"/v1/jobs?{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.split("=")[0])


def test_racing_retries_with_one_idempotency_key_make_one_job(http):
    key = secrets.token_hex(8)
    body, headers = (
        {"prompt": "hi", "max_tokens": 3, "metadata": {"k": key}},
        {"Idempotency-Key": key},
    )
    with ThreadPoolExecutor(12) as pool:
        answers = list(
            pool.map(lambda _: http.post("/v1/jobs", json=body, headers=headers), range(24))
        )
    [job] = http.get("/v1/jobs", params={"metadata.k": key}).json()["data"]
    assert {(each.status_code, each.json()["id"]) for each in answers} == {(202, job["id"])}

    streamed = http.post("/v1/jobs?format=text", json=body | {"stream": True}, headers=headers)
    assert (streamed.headers["X-Job-Id"], streamed.text) == (job["id"], undisturbed("hi", 3))
    other = http.post("/v1/jobs", json=body | {"max_tokens": 4}, headers=headers)
    assert (other.status_code, other.json()["error"]["code"]) == (422, "idempotency_key_reused")


def test_a_page_of_large_jobs_ends_early_and_says_that_there_are_more(http):
    tag, messages = secrets.token_hex(4), [{"role": "user", "content": "hi", "x": "y" * 9_000_000}]
    ids = [http.submit(messages=messages, max_tokens=1, metadata={"tag": tag}) for _ in range(3)]
    page = http.get("/v1/jobs", params={"metadata.tag": tag}).json()
    assert ([job["id"] for job in page["data"]], page["has_more"]) == (ids[:0:-1], True)
    for job_id in ids:
        http.delete(f"/v1/jobs/{job_id}")
