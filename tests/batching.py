"""Short ways to run batches over HTTP."""

import json

from benchmarks.rig import wait_for

ENDS = ("completed", "failed", "cancelled", "expired")


def lines_of(bodies):
    return "".join(
        json.dumps({"custom_id": f"r{i}", "body": b}) + "\n" for i, b in enumerate(bodies)
    )


def upload(http, content, **form):
    return http.post(
        "/v1/files", data={"purpose": "batch", **form}, files={"file": ("in.jsonl", content)}
    )


def create(http, content, endpoint="/v1/jobs", **fields):
    file_id = upload(http, content).raise_for_status().json()["id"]
    response = http.post(
        "/v1/batches", json={"input_file_id": file_id, "endpoint": endpoint, **fields}
    )
    assert response.status_code == 200, response.text
    return response.json()["id"]


def batch_of(http, batch_id):
    return http.get(f"/v1/batches/{batch_id}").raise_for_status().json()


def steer(http, batch_id, verb):
    return http.post(f"/v1/batches/{batch_id}/{verb}").raise_for_status().json()


def until_completed(http, batch_id, count):
    wait_for(lambda: batch_of(http, batch_id)["request_counts"]["completed"] >= count)


def ended(http, batch_id):
    return wait_for(lambda: (batch := batch_of(http, batch_id))["status"] in ENDS and batch, 120)


def results(http, batch, which="output"):
    if not (file_id := batch[f"{which}_file_id"]):
        return []
    content = http.get(f"/v1/files/{file_id}/content").raise_for_status().content
    return [json.loads(line) for line in content.splitlines()]


def each_once(http, batch, count):
    """The output and the errors, which between them must have every line once."""
    output, errors = results(http, batch), results(http, batch, "error")
    assert sorted(line["custom_id"] for line in output + errors) == sorted(
        f"r{i}" for i in range(count)
    )
    assert batch["request_counts"] == {
        "total": count,
        "completed": len(output),
        "failed": len(errors),
    }
    return output, errors


def open_jobs(http, status="queued,running"):
    return http.get("/v1/jobs", params={"status": status, "limit": 1000}).json()["data"]
