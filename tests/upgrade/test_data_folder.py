"""A release fills a store and is stopped. The present code converts it, and serves it."""

import httpx
import pytest

from benchmarks.rig import wait_for
from tests import batching
from tests.deployment import text_of
from tests.receiver import Receiver
from tests.upgrade.history import FED_AT_ONCE, LINE_TOKENS, LINES, History
from tests.upgrade.installations import SLOTS, Scripted, WholeUp, token_ids
from tests.upgrade.releases import MixedDeployment

PRIORITIES = ("high", "normal", "low")


@pytest.fixture(
    scope="module",
    params=[
        "scripted-kill",
        pytest.param("scripted-terminate", marks=pytest.mark.slow),
        pytest.param("up-kill", marks=pytest.mark.slow),
    ],
)
def past(request, redis_program, old, new):
    """The history, once the present code has run the jobs that it left open."""
    kind, stop = request.param.split("-")
    with MixedDeployment() as deployment, Receiver() as receiver:
        if kind == "up":
            installation = WholeUp(deployment, request.getfixturevalue("long_model"))
        else:
            installation = Scripted(deployment)
        history = History(deployment, installation, old, receiver)
        getattr(installation, stop)()

        history.refused, receiver.then = len(receiver.arrivals), 200
        if request.param == "scripted-kill":
            assert installation.convert_with_kills(new) > 20
        if request.param == "scripted-terminate":
            archive = ("--database-url", f"sqlite:///{deployment.folder}/archive.db")
            installation.start(new, workers=False, options=(*archive, "--archive-after", "0"))
            installation.until_archived(each["id"] for each in history.finished.values())
        else:
            installation.start(new, workers=False)
        history.connect()
        history.later = [history.submit(history.body("later", priority=p)) for p in PRIORITIES]
        history.at_start = {job["id"]: job for job in all_jobs(history.alice)}
        installation.start_workers()
        cancel_once_they_go_on(history)
        for job_id in history.queued + history.later:
            history.alice.result(job_id)
        yield history


def cancel_once_they_go_on(history):
    def cancel_those_that_did():
        for job_id in list(left):
            job = history.admin.job(job_id)
            assert not job["finished_at"], job
            is_new = job["attempts"] > history.open[job_id]["attempts"]
            if is_new and job["attempt_history"][-1]["tokens"] >= 3:
                left.remove(history.admin.cancel(job_id)["id"])
        return not left

    left = set(history.begun)
    wait_for(cancel_those_that_did, what="the jobs that had begun to go on")


def all_jobs(http):
    return http.get("/v1/jobs", params={"limit": 1000}).raise_for_status().json()["data"]


def known_part(now, before):
    """`now` without the fields that `before` lacks, since a later version may add some."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {name: known_part(now[name], before[name]) for name in before if name in now}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(known_part, now, before))
    return now


def assert_kept(now, before):
    assert known_part(now, before) == before


def assert_undisturbed(past, job):
    events = past.admin.events(job["id"])
    assert text_of(events) == job["text"]
    ids = token_ids(events)
    assert ids == past.installation.undisturbed_ids(past.admin, job["request"], len(ids))
    assert sum(attempt["tokens"] for attempt in job["attempt_history"]) == len(ids)


def test_finished_jobs_have_the_same_bodies(past):
    assert {job["status"] for job in past.finished.values()} == {"completed", "failed", "cancelled"}
    for job in past.finished.values():
        assert_kept(past.alice.job(job["id"]), job)


def test_finished_jobs_give_the_same_events_from_any_offset(past):
    assert len(past.events[past.finished["logprobs"]["id"]][0]["top_logprobs"]) == 3
    for job in past.finished.values():
        events = past.events[job["id"]]
        for after in {*range(len(events))[:12], len(events) - 1}:
            assert_kept(past.alice.events(job["id"], after), events[after:])
        stream = f"/v1/jobs/{job['id']}/stream"
        assert past.alice.get(stream, params={"after": len(events)}).status_code == 204


def test_the_list_has_every_job_once_and_its_filters_work(past):
    submitted = [job_id for _, _, job_id in past.submits]
    listed = [job["id"] for job in all_jobs(past.alice)]
    assert [job_id for job_id in listed if job_id in submitted] == submitted[::-1]
    found = past.alice.get("/v1/jobs?status=completed&metadata.order=7").json()["data"]
    assert [job["id"] for job in found] == [past.finished["completed"]["id"]]


def test_jobs_that_had_begun_go_on_from_their_next_token(past):
    states = [(past.open[job_id]["status"], past.open[job_id]["priority"]) for job_id in past.begun]
    assert states[: SLOTS + 2] == [("queued", "low")] * SLOTS + [("running", "high")] * 2
    assert states[SLOTS + 2 :] == [("running", "low")] * bool(past.installation.second_model)
    for job_id in past.begun:
        job, seen, events = past.admin.job(job_id), past.events[job_id], past.admin.events(job_id)
        assert_kept(events[: len(seen)], seen)
        assert_kept(job["request"], past.open[job_id]["request"])
        for after in (1, len(seen), len(events) - 2):
            assert past.admin.events(job_id, after) == events[after:]
        assert_undisturbed(past, job)


def test_queued_jobs_run_once_with_the_undisturbed_text(past):
    for job_id in past.queued:
        before, job = past.open[job_id], past.alice.job(job_id)
        assert (before["status"], job["status"]) == ("queued", "completed")
        fixed = ("model", "priority", "request", "metadata", "created_at", "stream_url")
        assert_kept(job, {name: before[name] for name in fixed})
        outcomes = [attempt["outcome"] for attempt in job["attempt_history"]]
        assert [each for each in outcomes if each != "preempted"] == ["completed"]
        assert_undisturbed(past, job)


def test_the_queue_keeps_its_order_and_later_jobs_join_it_by_priority(past):
    order = sorted(past.queued, key=lambda job_id: past.open[job_id]["queue_position"])
    jobs = {job_id: past.alice.job(job_id) for job_id in order + past.later}
    starts = {job_id: job["attempt_history"][0]["started_at"] for job_id, job in jobs.items()}
    if isinstance(past.installation, Scripted):  # No worker ran before the later jobs came.
        order = sorted(jobs, key=lambda job_id: PRIORITIES.index(jobs[job_id]["priority"]))
        positions = [past.at_start[job_id]["queue_position"] for job_id in order]
        assert positions == sorted(set(positions))
    assert [starts[job_id] for job_id in order] == sorted(starts[job_id] for job_id in order)


def test_idempotency_keys_give_their_jobs_and_refuse_another_body(past):
    count = len(all_jobs(past.alice))
    for headers, body, job_id in past.submits:
        assert past.alice.post("/v1/jobs", json=body, headers=headers).json().get("id") == job_id
    headers, body, _ = past.submits[0]
    refusal = past.alice.post("/v1/jobs", json=body | {"seed": 6}, headers=headers)
    assert refusal.json()["error"]["code"] == "idempotency_key_reused"
    assert_kept(past.respond("one", {"Idempotency-Key": "response"}), past.responses[0])
    assert len(all_jobs(past.alice)) == count


def test_responses_are_kept_and_can_be_continued(past):
    def retrieve(response):
        return past.alice.get(f"/v1/responses/{response['id']}").raise_for_status().json()

    def gist(response):
        text = response["output"][0]["content"][0]["text"]
        return text, response["usage"]["input_tokens"], response["usage"]["output_tokens"]

    for response in past.responses:
        assert_kept(retrieve(response), response)
    _, second, third = past.responses
    assert_kept(past.replay(second["id"]), past.replayed)
    assert gist(past.respond("three", previous_response_id=second["id"])) == gist(third)
    assert past.queued_response["status"] == "queued"
    wait_for(lambda: retrieve(past.queued_response)["status"] == third["status"])
    assert gist(retrieve(past.queued_response)) == gist(third)


def test_api_keys_keep_their_limits_and_go_on_counting(past, new):
    wait_for(lambda: not batching.open_jobs(past.alice))
    listed = {key["name"]: key for key in past.keys(new, "list")["data"]}
    assert len(listed) == len(past.listed_keys)
    for key in past.listed_keys:
        assert_kept(listed[key["name"]], key if key["revoked_at"] else key | {"usage": {}})
    assert listed["gone"]["usage"]["jobs"] == 1
    jobs = all_jobs(past.alice)
    tokens = ("prompt_tokens", "completion_tokens")
    sums = {name: sum(job["usage"][name] for job in jobs if job["attempts"]) for name in tokens}
    assert_kept(listed["alice"]["usage"], sums | {"jobs": len(jobs)})
    refusal = past.bulk.post("/v1/jobs", json=past.body("urgent", priority="high"))
    assert refusal.json()["error"]["code"] == "priority_not_allowed"


def test_keys_and_job_tokens_open_what_they_opened_and_no_more(past):
    job = past.finished["completed"]
    codes = {
        name: http.get(f"/v1/jobs/{job['id']}").status_code for name, http in past.http.items()
    }
    assert codes == {"alice": 200, "admin": 200, "bulk": 404, "gone": 401}
    assert past.alice.get(f"/v1/batches/{past.finished_batch['id']}").status_code == 404
    assert past.alice.get(f"/v1/files/{past.files[0][0]['id']}").status_code == 404
    with httpx.Client(base_url=past.alice.url, trust_env=False) as keyless:
        assert keyless.get(f"{job['stream_url']}&format=text").text == job["text"]
        assert keyless.post(job["cancel_url"]).json()["status"] == "completed"
        assert keyless.get(job["stream_url"].partition("?")[0]).status_code == 401
        assert keyless.get(past.revoked_job["stream_url"]).status_code == 401


def test_files_and_a_finished_batch_are_the_same(past):
    assert len(past.files) == 4  # An input, its output, its errors, and one that is not used.
    listed = {file["id"]: file for file in past.bulk.get("/v1/files").json()["data"]}
    for file, content in past.files:
        assert_kept(listed[file["id"]], file)
        assert past.bulk.get(f"/v1/files/{file['id']}/content").content == content
    assert_kept(batching.batch_of(past.bulk, past.finished_batch["id"]), past.finished_batch)


def line_text(past, name, number):
    return past.admin.run(**past.line(name, number))["text"]


def assert_batch_completes(past, name):
    before, results_before = past.batches_so_far[name]
    assert (before["status"], len(results_before)) == ("in_progress", FED_AT_ONCE)
    batch = batching.ended(past.bulk, before["id"])
    output, errors = batching.each_once(past.bulk, batch, LINES[name])
    assert (batch["status"], errors, output[:FED_AT_ONCE]) == ("completed", [], results_before)
    for line in output[FED_AT_ONCE:]:
        assert line["response"]["body"]["text"] == line_text(past, name, line["custom_id"][1:])


def test_a_half_done_batch_runs_each_other_line_once(past):
    assert_batch_completes(past, "half-done")


def test_a_paused_batch_stays_paused_until_it_is_resumed(past):
    batching.ended(past.bulk, past.batches["half-done"])  # By now it would have run too.
    before, _ = past.batches_so_far["paused"]
    assert before["paused_at"]
    assert_kept(batching.batch_of(past.bulk, before["id"]), before)
    batching.steer(past.bulk, before["id"], "resume")
    assert_batch_completes(past, "paused")


def test_the_batch_command_goes_on_from_its_progress_file(past, new):
    done = [row for row in past.rows_so_far if row["status"] == "completed"]
    assert len(done) == FED_AT_ONCE
    _, rows = past.batch_command(new)
    assert_kept(rows[:FED_AT_ONCE], done)
    assert [(row["status"], row["output"]) for row in rows[FED_AT_ONCE:]] == [
        ("completed", line_text(past, "command", n)) for n in range(FED_AT_ONCE, LINES["command"])
    ]
    batches = past.bulk.get("/v1/batches").json()["data"]
    assert {each["id"] for each in batches} == {past.finished_batch["id"], *past.batches.values()}


def test_no_line_of_any_batch_ran_twice(past, new):
    past.bulk.post(f"/v1/batches/{past.batches['paused']}/resume")
    for batch_id in past.batches.values():
        batching.ended(past.bulk, batch_id)
    [usage] = [key["usage"] for key in past.keys(new, "list")["data"] if key["name"] == "bulk"]
    others = sum(past.bulk.job(each)["usage"]["completion_tokens"] for each in past.begun[:SLOTS])
    assert usage["completion_tokens"] - others == (1 + sum(LINES.values())) * LINE_TOKENS


def test_webhooks_that_were_due_are_delivered_and_no_other(past):
    def accepted():
        return past.receiver.arrivals[past.refused :]

    wait_for(lambda: {"/pending", "/queued", "/batch"} <= {each.path for each in accepted()})
    assert sorted((each.path, each.event["type"]) for each in accepted()) == [
        ("/batch", "batch.completed"),
        ("/pending", "job.cancelled"),
        ("/queued", "job.completed"),
    ]
    tries = [each for each in past.receiver.arrivals if each.path == "/pending"]
    assert len(tries) > 1
    assert len({(each.headers["webhook-id"], each.body) for each in tries}) == 1
    wait_for(lambda: past.alice.job(past.untold)["webhook"]["status"] == "delivered")
