import os

import openai
import pytest

from benchmarks.rig import wait_for
from tests.batching import upload


def test_the_openai_package_uploads_lists_reads_and_deletes(http):
    files, data = (
        openai.OpenAI(base_url=f"{http.url}/v1", api_key="none").files,
        os.urandom(700_000),
    )
    made = [files.create(file=("größe\r\n.jsonl", data), purpose="batch") for _ in range(3)]
    ids = [file.id for file in made]
    assert (made[0].bytes, made[0].expires_at - made[0].created_at) == (len(data), 7 * 86400)
    assert files.wait_for_processing(ids[0]) == made[0]
    assert files.content(ids[0]).content == data
    assert [file.id for file in files.list(limit=2, purpose="batch")][:3] == ids[::-1]
    assert [file.id for file in files.list(order="asc", after=ids[0])] == ids[1:]
    assert all(files.delete(file_id).deleted for file_id in ids)
    with pytest.raises(openai.NotFoundError):
        files.content(ids[0])


def test_a_file_expires_when_it_asked_to(http):
    file_id = upload(http, b"x", **{"expires_after[seconds]": "1"}).json()["id"]
    wait_for(lambda: http.get(f"/v1/files/{file_id}").status_code == 404)


def test_an_upload_that_is_refused_says_why_and_leaves_nothing(http, shared_deployment, tmp_path):
    def chunks():
        return set(shared_deployment.server.client.keys("*:chunks:*"))

    before, data = chunks(), b"x" * 600_000
    with (big := tmp_path / "big").open("wb") as file:
        file.truncate(201 * 2**20)
    with big.open("rb") as file:
        answers = {
            "over 209,715,200 bytes": upload(http, file),
            "purpose: Input should be": upload(http, data, purpose="fine-tune"),
            "empty": upload(http, b""),
            "several files": http.post("/v1/files", files=[("file", data), ("file", data)]),
            "multipart": http.post("/v1/files", json={"file": "x"}),
        }
    for cause, response in answers.items():
        assert response.status_code == (413 if "over" in cause else 400)
        assert cause in response.json()["error"]["message"]
    assert chunks() <= before
