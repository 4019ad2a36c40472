import csv
import io
import json
import zipfile

import pytest

from tests.batching import ended
from tests.pictures import picture
from tests.scripted_worker import undisturbed


def uploaded(http, name, content, purpose="table"):
    files = {"file": (name, content)}
    return http.post("/v1/files", files=files, data={"purpose": purpose}).json()["id"]


@pytest.mark.slow
def test_a_preview_says_how_it_read_the_table_and_takes_other_choices(http):
    file_id = uploaded(http, "asks.csv", b"Why, then?;easy\nHow so?;hard\n")

    def preview(**choices):
        return http.post("/v1/tables/preview", json={"file_id": file_id, **choices}).json()

    found = preview()
    assert (found["separator"], found["header_row"], found["wordiest_column"]) == (";", None, None)
    assert found["first_rows"][0] == {"row": 1, "text": "Why, then? · easy"}
    assert preview(header_row=0)["wordiest_column"] == "column_1"
    whole = preview(header_row=0, separator="none")
    assert whole["first_prompts"] == ["Why, then?;easy", "How so?;hard"]


@pytest.mark.slow
def test_answers_stay_with_their_rows_though_the_table_was_read_otherwise_at_the_start(http):
    table = uploaded(http, "asks.tsv", b'prompt\tn\n"a\nb"\t1\n"c" d\t2\ne\t3\n')
    lines = [
        json.dumps({"custom_id": str(n), "body": {"prompt": prompt, "max_tokens": 4}})
        for n, prompt in enumerate(['"a', 'b"', '"c" d', "e"])
    ]
    batch = {
        "input_file_id": uploaded(http, "asks.tsv", "\n".join(lines).encode(), "batch"),
        "endpoint": "/v1/jobs",
        "metadata": {"table": {"file_id": table, "raw": True, "max_tokens": 4}},
    }
    ended(http, batch_id := http.post("/v1/batches", json=batch).json()["id"])
    text = http.get(f"/v1/tables/batches/{batch_id}/results").content.decode("utf-8-sig")
    assert [
        (row["n"], row["output"]) for row in csv.DictReader(text.splitlines(), delimiter="\t")
    ] == [
        ("1", ""),
        ("2", undisturbed('"c" d', 4)),
        ("3", undisturbed("e", 4)),
    ]


@pytest.mark.slow
def test_a_retry_with_an_idempotency_key_gets_the_same_batch_and_leaves_no_files(http):
    file_id = uploaded(http, "twice.csv", b"prompt\nhi\n")
    asked = {"json": {"file_id": file_id, "max_tokens": 1}, "headers": {"Idempotency-Key": "table"}}
    first, second = (http.post("/v1/tables/batches", **asked).json() for _ in range(2))
    assert first["id"] == second["id"]
    assert ended(http, first["id"])["request_counts"]["completed"] == 1
    files = [
        each for each in http.get("/v1/files").json()["data"] if each["filename"] == "twice.csv"
    ]
    assert sorted(each["purpose"] for each in files) == ["batch", "table", "table"]


@pytest.mark.slow
def test_a_file_that_is_nested_deeply_fits_the_readers_small_stack(http):
    def preview(name, content):
        return http.post("/v1/tables/preview", json={"file_id": uploaded(http, name, content)})

    assert preview("deep.jsonl", b'{"prompt": ' + b"[" * 10**5).json()["problem"]
    assert preview("fine.csv", b"prompt\nhi\n").json()["first_prompts"] == ["hi"]


def rows_of(http, batch, *names):
    text = http.get(f"/v1/tables/batches/{batch['id']}/results").content.decode("utf-8-sig")
    return [tuple(row[name] for name in names) for row in csv.DictReader(text.splitlines())]


def rest(http, batch, **asked):
    return http.post(f"/v1/tables/batches/{batch['id']}/rest", json=asked)


@pytest.mark.slow
def test_a_sample_and_its_rest_run_each_row_once_and_leave_one_batch_to_delete(http):
    prompts = ["same", "[fail:0]", "same", "same", "last"]
    file_id = uploaded(http, "rest.csv", "\n".join(["prompt", *prompts]).encode())
    asked = {"file_id": file_id, "max_tokens": 2, "raw": True, "sample": 3}
    first = ended(http, http.post("/v1/tables/batches", json=asked).json()["id"])
    http.delete(f"/v1/files/{file_id}")
    assert "as scripted" in first["first_failure"]
    statuses = [status for [status] in rows_of(http, first, "status")]
    assert statuses == ["completed", "failed", "completed", "pending", "pending"]

    second, again = (rest(http, first).json() for _ in range(2))
    assert (again["id"], second["metadata"]["answered_before"]) == (second["id"], 2)
    assert http.get(f"/v1/batches/{first['id']}").status_code == 404
    assert ended(http, second["id"])["request_counts"] == {"total": 3, "completed": 2, "failed": 1}
    assert rows_of(http, second, "output") == [
        ("" if "fail" in each else undisturbed(each, 2),) for each in prompts
    ]
    http.delete(f"/v1/batches/{second['id']}")
    assert "rest.csv" not in [each["filename"] for each in http.get("/v1/files").json()["data"]]


@pytest.mark.slow
def test_only_its_own_key_runs_a_batch_s_rest_and_only_once_it_has_ended(locked, user):
    ann, bob = user(), user()
    asked = {"file_id": uploaded(ann, "held.csv", b"prompt\n[hold:1]\n")}
    batch = ann.post("/v1/tables/batches", json=asked).json()
    refusals = [rest(each, batch).json()["error"]["code"] for each in (ann, bob, locked.admin)]
    assert refusals == ["batch_open", "batch_not_found", "not_owner"]
    assert ann.delete(f"/v1/batches/{batch['id']}").json()["deleted"]


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.slow
def test_a_zip_of_images_is_read_from_itself_alone_and_within_its_limit(seeing_deployment):
    http = seeing_deployment.http

    def preview(content):
        asked = {"file_id": uploaded(http, "scans.zip", content), "template": "What?"}
        return http.post("/v1/tables/preview", json=asked).json()

    names = ["/nowhere/a.png", "../b.png", "__MACOSX/._c.png", "~/d.png", "notes.pdf"]
    found = preview(zipped(dict.fromkeys(names, picture())))
    assert [each["images"] for each in found["first_requests"]] == [[names[0]], [names[3]]]
    assert "left out: notes.pdf" in found["notes"][0]
    assert "over 104,857,600 bytes" in preview(zipped({"a.png": bytes(101 * 2**20)}))["problem"]
    assert "not a whole zip file" in preview(zipped({"a.png": picture()})[:-9])["problem"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ([{"name": "City"}, {"name": "city"}], "Two fields are named 'City'"),
        ([{"name": "size", "kind": "choice"}], "List the choices of 'size'"),
        ([{"name": str(n), "description": "x" * 1000} for n in range(17)], "limit is 16,384"),
    ],
)
def test_fields_that_cannot_be_columns_are_refused_with_the_cure(http, fields, words):
    refusal = http.post("/v1/tables/preview", json={"file_id": "", "fields": fields})
    assert (refusal.status_code, words in refusal.json()["error"]["message"]) == (400, True)
