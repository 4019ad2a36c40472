"""The archive in a running server: every dialect's routes, and a database that is away."""

import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.postgres import Postgres
from benchmarks.rig import is_alive, wait_for
from tests import batching
from tests.deployment import SHORT_LEASE, text_of
from tests.pictures import inline, picture
from tests.scripted_worker import undisturbed

pytestmark = pytest.mark.slow


def until_moved(deployment):
    def has_moved():
        client = deployment.server.client
        files = client.scan_iter("tokenspool:file:*")
        are_moved = all(client.hget(each, "is_archived") for each in files)
        return are_moved and not any(client.scan_iter("tokenspool:job:*"))

    wait_for(has_moved, what="the moves")


def archiving(deployment, url):
    return deployment.simple("--database-url", url, "--archive-after", "0", *SHORT_LEASE)


def test_every_dialect_answers_for_an_archived_job_as_it_did_before(deployment, database_url):
    deployment.server = deployment.redis()
    first = deployment.api("--database-url", database_url)
    for options in (["--vision", "--name", "chat"], ["--task", "embed"], ["--task", "rerank"]):
        assert deployment.scripted_worker(*options).id
    http = deployment.client(first).until_ready()
    assert "alembic" not in first.output
    chat = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
    seen = [{"role": "user", "content": [inline(picture())]}]
    calls = [
        ("/v1/chat/completions", chat | {"n": 2, "logprobs": True}),
        ("/v1/chat/completions", chat | {"stream": True}),
        ("/v1/completions", {"model": "chat", "prompt": "a b", "echo": True, "logprobs": 1}),
        ("/v1/messages", chat),
        ("/v1/responses", {"model": "chat", "input": "Hi", "max_output_tokens": 16}),
        ("/v1/embeddings", {"model": "embedder", "input": ["a", "b"] * 40}),
        ("/v1/rerank", {"model": "reranker", "query": "a", "documents": ["a", "b"]}),
        ("/api/chat", chat | {"stream": False, "options": {"num_predict": 5}}),
        ("/v2/models/chat/generate", {"text_input": "a", "max_tokens": 5}),
    ]

    def repeated():
        keyed = (http.post(p, json=b, headers={"Idempotency-Key": str(b)}) for p, b in calls)
        return [each.raise_for_status() for each in keyed]

    answers = repeated()
    completion, earlier = answers[0].json()["id"], answers[4].json()["id"]

    def follow(previous, text):
        asked = {"model": "chat", "input": text, "previous_response_id": previous}
        return http.post("/v1/responses", json=asked | {"max_output_tokens": 16}).json()["id"]

    response, job = follow(earlier, "More"), http.run(model="chat", messages=seen)
    batch = batching.ended(http, batching.create(http, batching.lines_of([chat] * 40 + [{}])))
    files = [batch[f"{each}_file_id"] for each in ("input", "output", "error")]
    paths = [
        *("/v1/jobs", "/v1/jobs?limit=3", "/v1/jobs?search=more", f"/v1/jobs?search={response}"),
        *(f"/v1/jobs/{job['id']}{rest}" for rest in ("", "?wait=5", "/stream", "/stream?after=1")),
        *(job["stream_url"], f"/v1/jobs/{job['id']}/stream?deltas=true&after=2"),
        *(f"/v1/responses/{response}{rest}" for rest in ("", "/input_items", "?stream=true")),
        *(f"/v1/chat/completions/{completion}", "/v1/files", f"/v1/batches/{batch['id']}"),
        *(f"/v1/files/{each}/content" for each in files),
    ]

    def everything():
        answers = repeated() + [http.get(each).raise_for_status() for each in paths]
        return [
            re.sub('"created_at":"[^"]*"', "", each.text) for each in answers
        ]  # Ollama's is now.

    before = everything()
    http = deployment.client(deployment.api("--database-url", database_url, "--archive-after", "0"))
    until_moved(deployment)
    for now, then in zip(everything(), before, strict=True):
        assert now == then

    assert http.cancel(job["id"])["status"] == "completed"
    assert http.run(**job["request"])["text"] == "red:20x10"
    last = follow(response, "Last")
    for each in (earlier, response):
        http.delete(f"/v1/responses/{each}").raise_for_status()
        assert http.get(f"/v1/responses/{each}").status_code == 404
    assert len(http.get(f"/v1/responses/{last}/input_items").json()["data"]) == 5
    again = http.post("/v1/batches", json={"input_file_id": files[0], "endpoint": "/v1/jobs"})
    batching.each_once(http, batching.ended(http, again.json()["id"]), 41)
    http.delete(f"/v1/batches/{batch['id']}").raise_for_status()
    assert http.get(f"/v1/files/{files[1]}/content").status_code == 404


def test_while_postgresql_is_away_jobs_run_and_stay_and_reads_of_the_archive_say_so(deployment):
    postgres = Postgres(deployment)
    http, body = archiving(deployment, postgres.url), {"prompt": "a", "max_tokens": 3}
    old = http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "old"}).json()["id"]
    file_id = batching.upload(http, batching.lines_of([body])).json()["id"]
    until_moved(deployment)
    postgres.kill()
    deployment.first_api.kill()
    deployment.first_api.start()  # It starts without the database too.

    http.until_ready()
    new = http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "new"}).json()["id"]
    assert text_of(http.events(new)) == undisturbed("a", 3)
    deleted = http.run(**body)["id"]
    http.delete(f"/v1/jobs/{deleted}").raise_for_status()
    batch = http.post("/v1/batches", json={"input_file_id": file_id, "endpoint": "/v1/jobs"}).json()
    refused = [
        http.get(each) for each in (f"/v1/jobs/{old}", "/v1/jobs", f"/v1/files/{file_id}/content")
    ]
    refused.append(http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "old"}))
    assert {(each.status_code, each.json()["error"]["code"]) for each in refused} == {
        (503, "database_unavailable")
    }
    assert batching.open_jobs(http) == []
    deployment.first_api.says("Ended jobs stay in Redis for now: cannot use the database")
    with http.follow(old) as waiting:
        postgres.start()
        assert text_of([each for each in waiting if "id" in each]) == undisturbed("a", 3)
    batching.each_once(http, batching.ended(http, batch["id"]), 1)
    until_moved(deployment)
    assert [each["id"] for each in http.get("/v1/jobs").json()["data"]] == [new, old]

    postgres.signal_all(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(httpx.get, f"{http.url}/v1/jobs/{old}", timeout=60, trust_env=False)
        assert (http.run(**body)["status"], read.done()) == ("completed", False)
        assert read.result().status_code == 503
    postgres.signal_all(signal.SIGCONT)
    until_moved(deployment)


def test_while_sqlites_file_is_away_jobs_run_and_stay_and_no_new_file_is_made(deployment, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    http = archiving(deployment, f"sqlite:///{folder}/a.db")
    old = http.run("a", max_tokens=1)["id"]
    until_moved(deployment)
    folder.rename(tmp_path / "unmounted")

    new = http.run("b", max_tokens=3)
    deployment.first_api.says("Ended jobs stay in Redis for now: the database at .* is missing")
    assert (http.job(new["id"]), new["text"]) == (new, undisturbed("b", 3))
    assert (http.get(f"/v1/jobs/{old}").status_code, folder.exists()) == (503, False)
    assert "\ntokenspool_unarchived_jobs 1.0\n" in http.get("/metrics").text
    (tmp_path / "unmounted").rename(folder)
    until_moved(deployment)
    assert "\ntokenspool_unarchived_jobs 0.0\n" in http.get("/metrics").text
    assert [each["id"] for each in http.get("/v1/jobs").json()["data"]] == [new["id"], old]


def test_a_running_server_drops_a_deleted_jobs_text_and_image_from_sqlites_files(
    deployment, tmp_path
):
    deployment.server = deployment.redis()
    api = deployment.api("--database-url", f"sqlite:///{tmp_path}/a.db", "--archive-after", "0")
    assert deployment.scripted_worker("--vision").id
    http, image = deployment.client(api).until_ready(), picture()
    content = [{"type": "text", "text": "confidential"}, inline(image)]
    job = http.run(messages=[{"role": "user", "content": content}], metadata={"a": "classified"})
    until_moved(deployment)
    traces = {b"confidential", b"classified", job["text"].encode(), image[-30:]}

    def on_disk():
        stored = b"".join(each.read_bytes() for each in tmp_path.glob("a.db*"))
        return {each for each in traces if each in stored}

    assert on_disk() == traces
    http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    wait_for(lambda: not on_disk(), what="the text to go")


def test_many_jobs_are_moved_by_a_process_of_its_own_which_ends_with_the_api(
    deployment, database_url
):
    http = archiving(deployment, database_url)
    family = deployment.first_api.family()
    body = {"prompt": ["a"] * 120, "max_tokens": 1}
    http.post("/v1/completions", json=body).raise_for_status()
    until_moved(deployment)
    [mover] = set(deployment.first_api.family()) - set(family)
    assert len(http.get("/v1/jobs?limit=1000").json()["data"]) == 120
    family[-1].kill()
    wait_for(lambda: not is_alive(mover))


def test_a_call_that_waits_in_sqlite_holds_up_no_other_request(deployment, tmp_path):
    http = archiving(deployment, f"sqlite:///{tmp_path}/a.db")
    old = http.run("a", max_tokens=1)["id"]
    until_moved(deployment)
    (rival := sqlite3.connect(tmp_path / "a.db")).execute("BEGIN IMMEDIATE")
    with ThreadPoolExecutor() as pool:
        delete = pool.submit(httpx.delete, f"{http.url}/v1/jobs/{old}", timeout=60, trust_env=False)
        wait_for(lambda: http.get(f"/v1/jobs/{old}").status_code == 404)
        assert text_of(http.events(http.submit("b", max_tokens=9))) == undisturbed("b", 9)
        assert not delete.done()
        rival.close()
        assert delete.result().status_code == 204
