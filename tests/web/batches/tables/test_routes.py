import csv
import json

import pytest

from tests.batching import ended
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
