import io
import json
import sqlite3
from contextlib import closing, contextmanager
from hashlib import sha256

import pytest

from tests.sheets import workbook
from tokenspool.cli import parser_for
from tokenspool.commands.client.batch import older_formats, remote
from tokenspool.commands.client.batch.input import Input
from tokenspool.commands.client.batch.journal import Journal
from tokenspool.commands.client.batch.ledger import Ledger
from tokenspool.errors import StartError


@pytest.fixture
def planned(tmp_path):
    @contextmanager
    def plan(content, *options):
        arguments = parser_for("batch").parse_args(["in.txt", *options])
        given = Input(io.BytesIO(content.encode() if type(content) is str else content), arguments)
        with closing(Journal(tmp_path / "out.csv")) as journal:
            ledger = Ledger(journal, given.pairs())
            older_formats.convert(journal, given)
            yield journal, ledger

    return plan


def result(line, text, reason="stop", tokens=3):
    usage = {"prompt_tokens": 1, "completion_tokens": tokens}
    body = {"text": text, "finish_reason": reason, "usage": usage}
    return json.dumps({"line": line, "response": {"body": body}, "error": None}).encode()


def unsent(plan):
    return [json.loads(each.body)["prompt"] for each in plan.unsent()[1]]


def outputs(plan):
    return [entry.answer and entry.answer["output"] for entry in plan.entries()]


def answer(journal, plan, *results):
    record = journal.add_batch("token", {}, [each.key for each in plan.unsent()[1]])
    journal.add_results(record, [result(n, *each) for n, each in enumerate(results, 1)])
    journal.forget_batch(record)


def test_a_rows_answer_outlasts_edits_of_other_rows(planned):
    with planned("a\na\nb\n", "--raw") as (journal, plan):
        answer(journal, plan, ["first a"], ["second a"], ["b"])
    with planned("new\nb\na\na\na\n", "--raw") as (_, plan):
        assert (outputs(plan), unsent(plan)) == (
            [None, "b", "first a", "second a", None],
            ["new", "a"],
        )


@pytest.mark.parametrize(
    ("limit", "again"), [("8", []), ("20", ["cut"]), (None, ["cut"]), ("4", ["cut", "long"])]
)
def test_another_token_limit_runs_only_the_rows_that_it_would_change(planned, limit, again):
    with planned("cut\nlong\nshort", "--raw", "--max-tokens", "8") as (journal, plan):
        answer(journal, plan, ["", "length", 8], ["", "stop", 6], ["", "stop", 2])
    with planned("cut\nlong\nshort", "--raw", *(["--max-tokens", limit] if limit else [])) as made:
        assert unsent(made[1]) == again


def test_rows_with_one_opening_go_together_and_the_others_keep_their_order(planned):
    rows = ["z", "B" * 90 + "1", "y", "A" * 90 + "1", "B" * 90 + "2", "x", "A" * 90 + "2"]
    with planned(
        "\n".join(rows), "--raw", "--template", "Shared by all. " * 20 + "{prompt}"
    ) as made:
        order = [prompt.rpartition(" ")[2] for prompt in unsent(made[1])]
    assert order == [rows[i] for i in (0, 1, 4, 2, 3, 6, 5)]


def test_a_sample_is_spread_over_the_input(planned):
    with planned("\n".join(map(str, range(100))), "--raw") as (_, plan):
        plan.limit_to_sample(4)
        assert unsent(plan) == ["0", "25", "50", "75"]


@pytest.mark.parametrize(("limit", "value"), [("REQUESTS", 2), ("BYTES", 150)])
def test_a_big_file_is_split_within_the_servers_limits(planned, monkeypatch, limit, value):
    monkeypatch.setattr(remote, f"MAX_{limit}_PER_BATCH", value)
    with planned("a\nb\nc", "--raw") as (_, plan):
        parts = [
            (
                len(part.keys),
                part.file.seek(0),
                [json.loads(x)["body"]["prompt"] for x in part.file],
            )
            for part in remote.split_batches(plan.unsent()[1])
        ]
    assert parts == [(2, 0, ["a", "b"]), (1, 0, ["c"])]


def old_key(body, number=1):
    digest = sha256(json.dumps(["/v1/jobs", body], sort_keys=True).encode()).hexdigest()
    return f"{digest[:24]}-{number}"


def save_format_1(folder, results, sent=()):
    with closing(sqlite3.connect(folder / "out.csv.progress")) as db, db:
        db.executescript("""
            CREATE TABLE results (key TEXT PRIMARY KEY, failed INTEGER, line TEXT);
            CREATE TABLE batches (token TEXT PRIMARY KEY, body TEXT, keys TEXT);
            PRAGMA user_version = 1""")
        db.executemany("INSERT INTO results VALUES (?, 0, ?)", results.items())
        if sent:
            db.execute("INSERT INTO batches VALUES ('token', '{}', ?)", [" ".join(sent)])


def padded(sheet):
    sheet["A2"].number_format = "000"


@pytest.mark.parametrize(
    ("content", "options", "old_body"),
    [
        ("  a \n", ["--raw"], {"prompt": "a"}),
        ('{"prompt": "a"}', ["--system", "Dropped"], {"prompt": "a"}),
        ('{"a": "x", "b": NaN}', ["--raw", "--template", "{a} {b}"], {"prompt": "x nan"}),
        (workbook(padded, Data=[["prompt"], [7]]), ["--raw"], {"prompt": "7"}),
    ],
    ids=["blanks", "system", "nan", "format"],
)
def test_a_row_that_format_1_read_otherwise_keeps_its_result_and_is_named_once(
    planned, tmp_path, capsys, content, options, old_body
):
    save_format_1(tmp_path, {old_key(old_body): result(1, "kept")})
    for _ in range(2):
        with planned(content, *options) as (_, plan):
            assert (outputs(plan), unsent(plan)) == (["kept"], [])
    assert capsys.readouterr().err.count("results of an earlier release") == 1


def test_format_1_opens_whole_even_after_a_run_with_other_options(planned, tmp_path, capsys):
    a, b = ({"prompt": text, "max_tokens": 8} for text in "ab")
    done = {old_key(a): result(1, "one"), old_key(a, 2): result(2, "two", "length", 8)}
    save_format_1(tmp_path, done, sent=[old_key(b)])
    with planned("a\na\nb", "--raw", "--seed", "1") as (_, plan):
        assert outputs(plan) == [None] * 3
    with planned("a\na\nb", "--raw", "--max-tokens", "8") as (journal, plan):
        assert (unsent(plan), plan.unfitting()) == ([], set())
        journal.add_results(record := journal.batches()[0], [result(1, "three")])
        journal.forget_batch(record)
    with planned("a\na\nb", "--raw", "--max-tokens", "9") as (_, plan):
        assert outputs(plan) == ["one", None, "three"]
    assert not capsys.readouterr().err


def test_the_progress_of_a_later_release_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "out.csv.progress")) as db:
        db.execute("PRAGMA user_version = 4")
    with pytest.raises(StartError, match="from a later release"):
        Journal(tmp_path / "out.csv")
