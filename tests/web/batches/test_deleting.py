"""A batch can be deleted, with all that it holds."""

from benchmarks.rig import wait_for
from tests.batching import create, ended, lines_of, open_jobs
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect


def start_table(http, content, **fields):
    table = {"file": ("table.csv", content)}
    file_id = http.post("/v1/files", files=table, data={"purpose": "table"}).json()["id"]
    response = http.post("/v1/tables/batches", json={"file_id": file_id, "max_tokens": 2, **fields})
    assert http.delete(f"/v1/files/{file_id}").status_code == 200
    return response


def files(http):
    return http.get("/v1/files").json()["data"]


def test_nothing_is_left_of_a_table_or_a_running_batch_and_a_table_keeps_to_its_quota(deployment):
    deployment.simple(worker=("--concurrency", "32"))
    keys = Keys(connect(deployment.redis_url))
    secret, key = keys.create("ann", max_storage=10**6)
    http = deployment.client(deployment.first_api, headers={"Authorization": f"Bearer {secret}"})

    refused = start_table(http, b"prompt\n" + b"hi\n" * 2000, system="long " * 500)
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "storage_full")

    batch = ended(http, start_table(http, b"prompt\nhi\nho\n").json()["id"])
    assert {each["expires_at"] for each in files(http)} == {files(http)[0]["expires_at"]}
    assert http.delete(f"/v1/batches/{batch['id']}").json()["deleted"]
    assert (files(http), keys.stored_bytes(key)) == ([], 0)

    batch_id = create(http, lines_of([{"prompt": "[hold:1]", "max_tokens": 9}] * 60))
    wait_for(lambda: len(open_jobs(http)) > 25)
    http.delete(f"/v1/batches/{batch_id}").raise_for_status()
    assert http.get(f"/v1/batches/{batch_id}").status_code == 404
    wait_for(lambda: not http.get("/v1/jobs").json()["data"])
    assert [each["filename"] for each in files(http)] == ["in.jsonl"]
