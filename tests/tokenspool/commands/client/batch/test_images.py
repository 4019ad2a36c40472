import asyncio
import csv
import json

import openpyxl
import pytest

from tests.command_line import tokenspool
from tests.pictures import picture
from tests.scripted_worker import say
from tokenspool import AsyncClient, Client, image_part
from tokenspool.cli import main
from tokenspool.commands.client.batch import runner


@pytest.fixture
def url(seeing_deployment):
    return seeing_deployment.http.url


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "scans" / "more").mkdir(parents=True)
    files = {
        "10.png": picture("red"),
        "2.JPG": picture("blue", kind="JPEG"),
        "more/a.webp": picture("green", kind="WEBP"),
        "._2.JPG": b"what macOS leaves",
        "notes.pdf": b"%PDF-",
    }
    for name, data in files.items():
        (folder.parent / name).write_bytes(data)
    return folder.parent


def rows_of(path, *names):
    with path.open(encoding="utf-8-sig") as file:
        return [tuple(row[name] for name in names) for row in csv.DictReader(file)]


def test_a_folder_and_a_schema_give_a_spreadsheet_with_a_row_for_each_image(url, scans, tmp_path):
    (scans / "torn.png").write_bytes(picture()[:45])
    schema = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}
    out, answer = tmp_path / "out.xlsx", ("--system", say('{"total": 4.5}'))
    done = tokenspool(url, "batch", scans, "--schema", json.dumps(schema), "--out", out, *answer)
    assert (done.returncode, "left out: notes.pdf." in done.stderr) == (1, True), done.stderr
    assert "row 5 (torn.png): messages, image 1: its file is damaged" in done.stderr
    heads, *rows = openpyxl.load_workbook(out).active.values
    found = [(row[0], row[heads.index("total")]) for row in rows]
    assert found == [("2.JPG", 4.5), ("10.png", 4.5), ("more/a.webp", 4.5), ("torn.png", None)]


def test_images_go_a_few_at_a_time_and_only_a_changed_one_is_run_again(
    url, scans, tmp_path, monkeypatch, capsys
):
    def run():
        out = tmp_path / "out.csv"
        command = ["batch", str(scans), "--template", "What?", "--out", str(out), "--json"]
        assert main([*command, "--url", url]) == 0
        return rows_of(out, "output"), len(json.loads(capsys.readouterr().out)["batches"])

    monkeypatch.setattr(runner, "MAX_OPEN_IMAGE_BATCHES", 1)
    monkeypatch.setattr(runner, "BYTES_PER_IMAGE_BATCH", 1300)
    seen, batches = run()
    assert (seen, batches) == ([("blue:20x10",), ("red:20x10",), ("green:20x10",)], 2)
    (scans / "2.JPG").rename(scans / "3.jpg")
    assert run() == (seen, 0)
    (scans / "10.png").write_bytes(picture("white"))
    assert run() == ([seen[0], ("white:20x10",), seen[2]], 1)


def test_columns_name_images_from_the_table_s_own_folder(url, scans, tmp_path):
    (table := scans / "in.csv").write_text(
        "front,Back,prompt\n10.png,more/a.webp,Compare.\n,,\n2.JPG,,Describe.\n"
    )
    columns, out = ("--image-column", "front", "--image-column", "back"), tmp_path / "out.csv"
    shown = tokenspool(url, "batch", table, *columns, "--dry-run")
    assert shown.stdout == '["10.png", "more/a.webp", "Compare."]\n["2.JPG", "Describe."]\n'
    assert tokenspool(url, "batch", table, *columns, "--out", out).returncode == 0
    assert [each for each in rows_of(out, "output") if each[0]] == [
        ("red:20x10 green:20x10",),
        ("blue:20x10",),
    ]


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        ("photo\n10.png\nnone.png\n", ["--system", "Look."], "line 3: cannot send the image"),
        ("photo\n10.png\n", [], "say what to do"),
        ("picture\n10.png\n", [], "there is no column 'photo'"),
        ("photo\n10.png\n", ["--raw"], "cannot go with --raw"),
    ],
    ids=range(4),
)
def test_a_fault_in_the_input_is_told_before_any_row_is_sent(scans, capsys, table, options, words):
    (scans / "in.csv").write_text(table)
    command = ["batch", str(scans / "in.csv"), "--image-column", "photo", "--dry-run", *options]
    assert main(command) == 2
    assert words in capsys.readouterr().err


def test_no_image_is_sent_to_a_model_that_takes_none(http, scans, tmp_path):
    done = tokenspool(http.url, "batch", scans, "--system", "Look.", "--out", tmp_path / "out.csv")
    assert "no row was sent: messages: this model takes no images" in done.stderr


def test_submit_and_both_clients_take_image_files(url, scans):
    both = ("--image", scans / "10.png", "--image", scans / "2.JPG")
    assert tokenspool(url, "submit", "Which?", *both).stdout.strip() == "red:20x10 blue:20x10"
    assert "[image_url] [image_url] Which?" in tokenspool(url, "jobs", "--limit", 1).stdout
    assert "cannot read none.png" in tokenspool(url, "submit", "?", "--image", "none.png").stderr

    async def ask():
        async with AsyncClient(url) as client:
            return await client.wait((await client.submit("What?", images=[picture()])).id)

    assert asyncio.run(ask()).text == "red:20x10"
    with Client(url) as client:
        earlier = [{"role": "user", "content": [image_part(picture("green"))]}]
        job = client.submit("And this?", messages=earlier, images=[scans / "10.png"])
        assert client.wait(job.id).text == "green:20x10 red:20x10"
