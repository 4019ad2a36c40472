"""Two keys on one server, as their users see it."""

import json

import pytest

from benchmarks.rig import wait_for
from tests.deployment import Deployment
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def user(redis_program):
    with Deployment() as deployment:
        limits = ("--max-queued", "4", "--max-readers", "1")
        http = deployment.simple(*limits, worker=("--concurrency", "2"))

        def user(name, **limits):
            secret, _ = Keys(connect(deployment.redis_url)).create(name, **limits)
            return {"Authorization": f"Bearer {secret}"}

        user("first")
        wait_for(lambda: http.get("/v1/jobs").status_code == 401)
        yield http, user


def test_a_job_runs_while_another_key_has_every_slot_the_queue_and_the_readers(user):
    http, create = user
    hog, bob, jobs = create("hog"), create("bob"), []
    for count in range(6):
        jobs.append(http.post("/v1/jobs", json={"prompt": "[hold:1]"}, headers=hog).json()["id"])
        if count < 2:
            wait_for(lambda: http.get(f"/v1/jobs/{jobs[-1]}", headers=hog).json()["text"])
    assert http.post("/v1/jobs", json={"prompt": "x"}, headers=hog).status_code == 429
    with http.stream("GET", f"/v1/jobs/{jobs[0]}/stream", headers=hog) as reading:
        lines = reading.iter_lines()
        next(lines)
        assert http.get(f"/v1/jobs/{jobs[0]}?wait=1", headers=hog).status_code == 429
        answer = http.post("/v1/completions", json={"prompt": "x", "max_tokens": 1}, headers=bob)
        assert answer.json()["usage"]["completion_tokens"] == 1
    for job_id in jobs:
        http.delete(f"/v1/jobs/{job_id}", headers=hog)


def test_a_quota_refuses_uploads_jobs_and_batch_lines_and_says_why(user):
    http, create = user
    ann = create("ann", max_storage=50_000)

    def upload(content):
        form = {"data": {"purpose": "batch"}, "files": {"file": content}}
        return http.post("/v1/files", headers=ann, **form)

    large = {"prompt": "x", "max_tokens": 5000}
    for refused in (upload(b"x" * 60_000), http.post("/v1/jobs", json=large, headers=ann)):
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "storage_full")
    # The last two fit only one after the other.
    bodies = [large | {"max_tokens": tokens} for tokens in (2, 5000, 700, 700)]
    lines = [{"custom_id": str(n), "url": "/v1/jobs", "body": b} for n, b in enumerate(bodies)]
    file_id = upload("\n".join(map(json.dumps, lines)).encode()).json()["id"]
    asked = {"input_file_id": file_id, "endpoint": "/v1/jobs", "completion_window": "24h"}
    path = f"/v1/batches/{http.post('/v1/batches', json=asked, headers=ann).json()['id']}"
    wait_for(lambda: http.get(path, headers=ann).json()["status"] == "completed")
    batch = http.get(path, headers=ann).json()
    assert batch["request_counts"] == {"total": 4, "completed": 3, "failed": 1}
    assert (
        "storage_full" in http.get(f"/v1/files/{batch['error_file_id']}/content", headers=ann).text
    )
