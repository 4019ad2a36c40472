"""A release's `tokenspool batch` is stopped, and the present one goes on from its progress file."""

import json
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.batching import batch_of, until_completed
from tests.scripted_worker import undisturbed
from tests.sheets import workbook

pytestmark = pytest.mark.slow

HELD = "[hold:1]"
KILLED = Path(__file__).with_name("killed_batch.py")
# The last statement of each step, and one between two that belong together.
FATAL = {
    1: ["PRAGMA user_version = 2", "UPDATE OR REPLACE sent", "PRAGMA user_version = 3"],
    2: ["PRAGMA user_version = 3"],
}


@pytest.fixture
def batch(http, tmp_path):
    def run(version, source, *more, status=0):
        """Return the ids of the batches that it waited for, and each row's prompt and output."""
        options = ("--out", out := tmp_path / "out.jsonl", "--raw", "--max-tokens", 4, "--json")
        said = version.command("batch", source, *options, "--url", http.url, *more, status=status)
        rows = map(json.loads, out.read_text().splitlines())
        return json.loads(said)["batches"], [(row["prompt"], row["output"]) for row in rows]

    return run


def answered(*prompts):
    return [(prompt, undisturbed(prompt, 4)) for prompt in prompts]


def format_of(progress):
    with closing(sqlite3.connect(progress)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


ROWS = [["Tickets"], [], ["n", "prompt"], [1, "Zu spät"], [2, "b"], [3, "b"], [4, HELD]]
SAME = {
    "csv": "\r\n".join(";".join(map(str, row)) for row in ROWS).encode("cp1252"),
    "xlsx": workbook(About=[["Read me"]], Data=ROWS),
}


@pytest.mark.parametrize("kind", SAME)
def test_a_run_goes_on_with_the_same_batch(old, new, batch, http, tmp_path, kind):
    (source := tmp_path / f"in.{kind}").write_bytes(SAME[kind])
    [batch_id], _ = batch(old, source, "--detach")
    try:
        until_completed(http, batch_id, 3)
        rows = [*answered("Zu spät", "b", "b"), (HELD, None)]
        assert batch(new, source, "--detach") == ([batch_id], rows)
    finally:
        http.post(f"/v1/batches/{batch_id}/cancel")


def test_only_the_rows_that_are_now_read_otherwise_run_again(old, new, batch, http, tmp_path):
    (source := tmp_path / "in.tsv").write_text('prompt\tn\na\t1\n"b\nc"\t2\n"d" e\t3\na\t4\nf\t5\n')
    assert batch(old, source)[1] == answered("a", '"b', 'c"', '"d" e', "a", "f")
    [batch_id], rows = batch(new, source)
    assert rows == answered("a", "b\nc", '"d" e', "a", "f")
    assert batch_of(http, batch_id)["request_counts"]["total"] == 1


def test_a_garbled_row_of_a_running_batch_runs_again_and_the_others_are_kept(
    old, new, batch, http, tmp_path
):
    prompts = ["a", "Der Drucker läuft nicht, bitte überprüfen Sie ihn", "b"]
    (source := tmp_path / "in.txt").write_bytes("\n".join([*prompts, HELD]).encode("mac-roman"))
    [first], _ = batch(old, source, "--detach", "--encoding", "cp1252")
    until_completed(http, first, 3)
    [second], _ = batch(new, source, "--detach")
    until_completed(http, second, 1)
    assert batch(new, source, "--cancel", status=3)[1] == [*answered(*prompts), (HELD, None)]
    assert batch_of(http, first)["status"] == "cancelled"
    assert batch_of(http, second)["request_counts"]["total"] == 2


def test_a_refusal_leaves_the_progress_for_the_option_that_it_names(old, new, batch, tmp_path):
    (source := tmp_path / "in.csv").write_text("By,Ann\nkind,prompt\nx,a\ny,b\n")
    batch(old, source)
    refused = new.python("-m", "tokenspool", "batch", source, "--out", tmp_path / "out.jsonl")
    assert (refused.returncode, "add --header-row 2" in refused.stderr) == (2, True)
    assert batch(new, source, "--header-row", 2) == ([], answered("a", "b"))


def test_a_conversion_that_is_killed_loses_no_answer_and_no_running_batch(
    old, new, batch, http, tmp_path
):
    source, progress = tmp_path / "in.txt", tmp_path / "out.jsonl.progress"
    done = [f"row {n % 150}" for n in range(200)]
    source.write_text("\n".join(done))
    batch(old, source)
    source.write_text("\n".join(["new", *done, HELD]))
    [batch_id], _ = batch(old, source, "--detach")
    try:
        until_completed(http, batch_id, 1)
        run = ("batch", source, "--out", tmp_path / "out.jsonl", "--raw", "--max-tokens", 4)
        for statement in FATAL[format_of(progress)]:
            killed = new.python(KILLED, statement, *run, "--url", http.url, "--detach")
            assert killed.returncode == -signal.SIGKILL, statement
        rows = [*answered("new", *done), (HELD, None)]
        assert batch(new, source, "--detach") == ([batch_id], rows)
        assert format_of(progress) == 3
    finally:
        http.post(f"/v1/batches/{batch_id}/cancel")


def test_a_first_run_with_other_options_leaves_the_old_answers_for_a_later_one(
    old, new, batch, tmp_path
):
    (source := tmp_path / "in.txt").write_text("a\nb")
    batch(old, source)
    assert len(batch(new, source, "--seed", 1)[0]) == 1
    assert batch(new, source) == ([], answered("a", "b"))
    assert format_of(tmp_path / "out.jsonl.progress") == 3
