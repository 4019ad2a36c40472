import json
import subprocess

import pytest

from benchmarks.rig import TOKENSPOOL, clean_environment, wait_for
from tests.batching import (
    batch_of,
    create,
    each_once,
    ended,
    lines_of,
    open_jobs,
    steer,
    until_completed,
)
from tests.deployment import SHORT_LEASE
from tests.scripted_worker import undisturbed
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.start import connect


@pytest.mark.slow
def test_each_line_has_one_result_though_the_api_a_worker_and_redis_are_killed(deployment):
    server, first = deployment.redis(), deployment.api(*SHORT_LEASE)
    prompts = [f"[pace:0.02] p{n}" for n in range(600)]
    http = deployment.client(first)
    # There is no model yet, so the batch must wait for one.
    batch_id = create(http, lines_of({"prompt": each, "max_tokens": 6} for each in prompts))
    second = deployment.api()
    worker = deployment.scripted_worker("--concurrency", "32", *SHORT_LEASE)
    until_completed(http, batch_id, 50)
    for process in (first, worker, server):
        process.kill()
    server.start()
    http = deployment.client(second)
    wait_for(lambda: http.get(f"/v1/batches/{batch_id}").is_success)
    assert batch_of(http, batch_id)["status"] == "in_progress"
    worker.start()
    output, _ = each_once(http, ended(http, batch_id), 600)
    found = {line["custom_id"]: line["response"]["body"] for line in output}
    assert [found[f"r{n}"]["text"] for n in range(600)] == [undisturbed(p, 6) for p in prompts]
    assert not open_jobs(http)


def test_a_batch_is_its_keys_own_and_leaves_room_in_the_queue_the_key_and_the_slots(deployment):
    def key(*arguments):
        command = [*TOKENSPOOL, "keys", "create", *arguments, "--redis-url", deployment.redis_url]
        made = subprocess.check_output([*command, "--json"], env=clean_environment())
        return {"Authorization": f"Bearer {json.loads(made)['key']}"}

    deployment.redis()
    deployment.scripted_worker("--low-slots", "2")
    keys = [key("ann", "--max-jobs", "8"), key("bob")]
    api = deployment.api("--max-queued", "10")
    ann, bob = (deployment.client(api, headers=each).until_ready() for each in keys)
    lines, store = lines_of([{"prompt": "[hold:1]"}] * 40), Store(connect(deployment.redis_url))
    for http, queued in ((ann, 2), (bob, 5)):
        batch_id = create(http, lines)
        wait_for(lambda h=http, q=queued: len(open_jobs(h)) == 2 + q)
        assert http.run("[pace:0.1] chat", max_tokens=5)["status"] == "completed"
        assert (len(open_jobs(http, "running")), len(open_jobs(http, "queued"))) == (2, queued)
        job = store.get(open_jobs(http)[0]["id"])
        assert store.spec(job.id).cache_scope == job.owner != ""
        steer(http, batch_id, "cancel")
        batch = ended(http, batch_id)
    file_id = batch["error_file_id"]
    for method, path in [
        ("GET", f"/v1/batches/{batch_id}"),
        ("POST", f"/v1/batches/{batch_id}/pause"),
        ("GET", f"/v1/files/{file_id}/content"),
        ("DELETE", f"/v1/files/{file_id}"),
    ]:
        assert ann.request(method, path).status_code == 404
    body = {"input_file_id": batch["input_file_id"], "endpoint": "/v1/jobs"}
    assert ann.post("/v1/batches", json=body).status_code == 404
    assert [len(ann.get(path).json()["data"]) for path in ("/v1/batches", "/v1/files")] == [1, 2]
