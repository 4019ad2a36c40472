import csv
import json
import os

import openpyxl
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.rig import wait_for
from tests.batching import steer, until_completed
from tests.command_line import tokenspool
from tests.pictures import picture
from tests.programs import plain_proxy
from tests.scripted_worker import say
from tests.sheets import workbook
from tests.web.page.using import button, fits_its_width, tab_to

pytestmark = pytest.mark.slow


def choose(page, site, file):
    page.goto(f"{site.http.url}/#/batches")
    page.get_by_label("Drop in").set_input_files(file)


def downloaded(page, row, folder):
    with page.expect_download() as waiting:
        button(row, "Download").click()
    waiting.value.save_as(path := folder / waiting.value.suggested_filename)
    return path


def listed(page, name):
    return page.locator("#batches .batches > li", has_text=name)


def write_prompts(file, prompts):
    with file.open("w", newline="") as text:
        csv.writer(text).writerows([each] for each in ["prompt", *prompts])
    return file


def downloaded_rows(page, row, folder, separator=","):
    with downloaded(page, row, folder).open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text, delimiter=separator))


def add_field(page, name, kind, description=""):
    button(page, "Add a field").click()
    page.keyboard.type(name)
    field = page.locator("#fields li").last
    field.get_by_label("Kind").select_option(label=kind)
    field.get_by_label("Description").fill(description)
    return field


def batches_of(http, name):
    return [each for each in http.get("/v1/batches").json()["data"] if each["filename"] == name]


def test_a_workbook_is_run_by_a_template_and_comes_back_in_another_browser(site, page, tmp_path):
    book = openpyxl.Workbook()
    for cells in (["Code", "Word"], [2134, "=1+1 é"], [7, None], [8, "two words"]):
        book.active.append(cells)
    book.active["B2"].data_type, book.active["A2"].number_format = "s", "00000"
    book.create_sheet("Other")
    book.save(file := tmp_path / "words.xlsx")
    choose(page, site, file)
    expect(page.get_by_label("The prompt is in")).to_have_value("Word")
    page.get_by_label("The prompt is in").select_option("Code")
    expect(page.locator("#prompts li")).to_have_text(["02134", "7", "8"])
    page.get_by_label("The prompt is in").select_option(label="A template of several columns")
    page.get_by_label("Template, with").fill("{Wort}")
    expect(page.locator("#batch-error")).to_contain_text("Did you mean 'Word'?")
    page.get_by_label("Template, with").fill('[say:"{Word}"]')
    expect(page.locator("#prompts li")).to_have_text(['[say:"=1+1 é"]', '[say:"two words"]'])
    expect(page.locator("#batch-state")).to_contain_text("want of a prompt: row 3")
    button(page, "Start").click()
    expect(page.locator("#batch-state")).to_contain_text("It has started")
    page.close()

    with page.context.browser.new_page() as later:
        later.set_default_timeout(90_000)
        later.goto(f"{site.http.url}/#/batches")
        row = later.locator("#batches .batches li", has_text="words.xlsx")
        expect(row).to_contain_text("2 of 2 done")
        results = openpyxl.load_workbook(path := downloaded(later, row, tmp_path))
    assert (path.name, results.sheetnames) == ("words-results.xlsx", ["Sheet", "Other"])
    assert [cells[:4] for cells in results.active.iter_rows(values_only=True)] == [
        ("Code", "Word", "output", "status"),
        (2134, "=1+1 é", "=1+1 é", "completed"),
        (7, None, None, "skipped"),
        (8, "two words", "two words", "completed"),
    ]
    assert (results.active["A2"].number_format, results.active["C2"].data_type) == ("00000", "s")


def test_a_batch_shows_its_progress_on_jobs_and_is_paused_resumed_and_cancelled(
    site, page, tmp_path
):
    with (file := tmp_path / "rows.csv").open("w", newline="") as text:
        prompts = ["prompt", say("one"), "[fail:0]", "[hold:1]", say("last")]
        csv.writer(text, delimiter=";").writerows(enumerate(prompts))
    choose(page, site, file)
    button(page, "Start").click()
    expect(page.locator("#batch-state")).to_contain_text("It has started")
    page.get_by_role("link", name="Jobs").click()
    row = page.locator("#jobs .batches li")
    expect(row).to_contain_text("1 of 4 done · 1 failed")
    for verb, status in (("Pause", "paused"), ("Resume", "running")):
        button(row, verb).click()
        expect(row.locator(".badge")).to_have_text(status)
    rows = downloaded_rows(page, row, tmp_path, ";")
    assert [each["status"] for each in rows] == ["completed", "failed", "pending", "pending"]
    assert rows[0]["output"] == "one"
    page.on("dialog", lambda question: question.accept())
    button(row, "Cancel").click()
    expect(row).to_have_count(0)


def test_the_keyboard_alone_runs_a_batch_on_a_phone_behind_nginx(site, page, tmp_path):
    def press(selector):
        tab_to(page, selector)
        page.keyboard.press("Enter")

    long = "w" * 80
    (large := tmp_path / "large.csv").write_text("prompt\n" + "a\n" * 2**20)
    (file := tmp_path / f"{long}.csv").write_text(f"n,{long}\n1,a {long}\n2,[hold:1]\n")
    picks = iter([large, file])
    page.on("filechooser", lambda chooser: chooser.set_files(next(picks)))
    page.set_viewport_size({"width": 340, "height": 680})
    page.goto(plain_proxy(site, site.first_api, setting="proxy_set_header Host $http_host;"))
    press("#to-batches")
    tab_to(page, ".drop input")
    page.keyboard.press("Space")
    expect(page.locator("#batch-error")).to_contain_text("too large for the proxy")
    page.keyboard.press("Space")
    expect(page.locator("#prompts li")).to_have_text([f"a {long}", "[hold:1]"])
    press("#new-batch summary")
    tab_to(page, "#new-batch [name=max_tokens]")
    page.keyboard.type("2")
    expect(button(page, "Start")).to_be_enabled()
    assert fits_its_width(page)
    press("[name=start]")

    row = page.locator("#batches .batches li", has_text=long)
    expect(row).to_contain_text("1 of 2 done")
    assert fits_its_width(page)
    press("#batches [name=Pause]")
    expect(button(row, "Resume")).to_be_focused()
    page.on("dialog", lambda question: question.accept())
    press("#batches [name=Cancel]")
    expect(row.locator(".badge")).to_have_text("cancelled")
    expect(row).to_contain_text("1 of 2 done · 1 cut short by the token limit · 1 pending")
    expect(button(row, "Download")).to_be_focused()
    with page.expect_download() as waiting:
        page.keyboard.press("Enter")
    rows = csv.DictReader(waiting.value.path().read_text("utf-8-sig").splitlines())
    assert [each["completion_tokens"] for each in rows] == ["2", ""]


def test_a_windows_export_is_read_by_its_semicolons_and_comes_back_whole(site, page, tmp_path):
    rows = [[f"K {n}", f"{n},50", f"Zu spät, aber heil. {say(str(n))}"] for n in range(3)]
    table = [["Eingänge", "", ""], ["", "", ""], ["Name", "Preis", "Text"], *rows]
    with (file := tmp_path / "export.csv").open("w", newline="", encoding="cp1252") as text:
        text.writelines(";".join(cells) + "\r\n" for cells in table)
    choose(page, site, file)
    expect(page.locator("#prompts li")).to_have_text([cells[2] for cells in rows])
    expect(page.get_by_label("Header row")).to_have_value("3")
    expect(separator := page.get_by_label("Separator")).to_have_value(";")
    separator.select_option("none")
    expect(page.locator("#batch-error")).to_contain_text("Does a row name the columns?")
    separator.select_option(";")
    page.get_by_label("Encoding").fill("cp1251")
    expect(page.locator("#prompts li").first).to_contain_text("Zu spдt")
    page.get_by_label("Encoding").fill("")
    expect(page.locator("#prompts li").first).to_contain_text("Zu spät")
    button(page, "Start").click()
    row = page.locator("#batches .batches li", has_text="export.csv")
    expect(row).to_contain_text("3 of 3 done")
    with downloaded(page, row, tmp_path).open(encoding="utf-8-sig", newline="") as text:
        back = list(csv.reader(text, delimiter=";"))
    assert [cells[:3] for cells in back] == table
    assert [cells[3] for cells in back[2:]] == ["output", "0", "1", "2"]


def test_the_first_sheet_is_shown_and_a_doubtful_header_is_asked_about(site, page, tmp_path):
    asks = [["n", "Ask"], [1, "Who is it?"]]
    lone = [["Why?"], ["How so?"], ["Since when?"]]
    (file := tmp_path / "sheets.xlsx").write_bytes(workbook(A=asks, B=asks + asks[1:], C=lone))
    choose(page, site, file)
    expect(prompts := page.locator("#prompts li")).to_have_text(["Who is it?"])
    expect(sheet := page.get_by_label("Sheet")).to_have_value("A")
    page.get_by_text("Settings").click()
    page.get_by_label("Longest answer").fill("2")
    sheet.select_option("C")
    expect(page.locator("#batch-error")).to_contain_text("Does a row name the columns?")
    expect(button(page, "Start")).to_be_disabled()
    page.get_by_label("Header row").select_option(label="Row 1: Why?")
    expect(prompts).to_have_text(["How so?", "Since when?"])
    page.get_by_label("Header row").select_option("0")
    expect(prompts).to_have_text(["Why?", "How so?", "Since when?"])
    button(page, "Start").click()
    row = page.locator("#batches .batches li", has_text="sheets.xlsx")
    expect(row).to_contain_text("3 of 3 done")
    results = openpyxl.load_workbook(downloaded(page, row, tmp_path))
    assert [cells[2] for cells in results["C"].values] == ["completed"] * 3


def test_a_file_that_cannot_be_read_is_explained_and_cannot_be_started(site, page, tmp_path):
    (file := tmp_path / "report.pdf").write_bytes(b"%PDF-1.7")
    choose(page, site, file)
    expect(page.locator("#batch-error")).to_contain_text("report.pdf is a PDF")
    expect(button(page, "Start")).to_be_disabled()


def test_fields_from_the_form_are_tried_on_five_rows_and_then_fill_their_columns(
    site, page, tmp_path
):
    answers = [
        {"<b>city</b>": f"<i>{n}</i>", "2": n / 2, "late": n > 3, "size": "big"} for n in range(7)
    ]
    choose(page, site, write_prompts(tmp_path / "orders.csv", map(say, map(json.dumps, answers))))
    add_field(page, "<b>city</b>", "Text", "Where it goes")
    add_field(page, "2", "Number").get_by_label("May be left empty").check()
    add_field(page, "late", "Yes or no")
    size = add_field(page, "size", "One of a list")
    expect(page.locator("#batch-error")).to_have_text("List the choices of 'size'.")
    size.get_by_label("Choices").fill("big, small")
    button(add_field(page, "spare", "Date"), "Remove").click()
    expect(page.locator("#shared .text")).to_have_text(
        "Answer with one JSON object that has these fields: - <b>city</b> (string): Where it goes"
        ' - 2 (number or null) - late (boolean) - size (one of "big", "small")'
    )
    size.get_by_label("Choices").press("Enter")
    button(page, "Try the first 5").click()
    expect(page.locator("#trial th")).to_have_text(["Row", "Asked", *answers[0]])
    expect(page.locator("#trial tbody tr")).to_have_count(5)
    expect(page.locator("#trial tbody tr").last).to_contain_text("<i>4</i>2truebig")
    expect(page.locator("#trial tbody tr").last).to_be_in_viewport()
    expect(row := listed(page, "orders.csv")).to_have_count(0)

    button(page, "Start").click()
    expect(row).to_contain_text("7 of 7 done")
    [batch] = batches_of(site.http, "orders.csv")
    assert batch["request_counts"]["total"] == 2
    rows = downloaded_rows(page, row, tmp_path)
    assert list(rows[0])[:6] == ["prompt", *answers[0], "output"]
    assert [(each["<b>city</b>"], float(each["2"])) for each in rows] == [
        (f"<i>{n}</i>", n / 2) for n in range(7)
    ]
    button(row, "First answers").click()
    expect(row.locator("tbody tr")).to_have_count(7)
    assert page.locator("main b, main i").count() == 0


def test_the_next_file_s_preview_shows_the_instructions_that_stay_and_a_stale_trial_goes(
    site, page, tmp_path
):
    choose(page, site, write_prompts(tmp_path / "one.csv", ["First?"]))
    page.get_by_text("Settings").click()
    page.get_by_label("Longest answer").fill("2")
    button(page, "Try the first 5").click()
    expect(page.locator("#trial tbody tr")).to_have_count(1)
    page.get_by_label("Instructions for").fill("Answer in French.")
    button(page, "Start").click()
    expect(listed(page, "one.csv")).to_contain_text("1 of 1 done")
    [batch] = batches_of(site.http, "one.csv")
    assert batch["metadata"]["table"]["system"] == "Answer in French."

    page.get_by_label("Drop in").set_input_files(write_prompts(tmp_path / "two.csv", ["Next?"]))
    expect(page.locator("#shared p")).to_have_text(
        ["Answered by scripted · at most 2 tokens", "Instructions", "Answer in French."]
    )
    page.get_by_label("Raw:").check()
    expect(page.locator("#prompts li")).to_have_text(["Answer in French. Next?"])


def test_a_batch_whose_every_row_fails_says_why_and_is_deleted_with_its_files(site, page, tmp_path):
    choose(page, site, write_prompts(tmp_path / "doomed.csv", ["[fail:0]"] * 3))
    button(page, "Start").click()
    row = listed(page, "doomed.csv")
    expect(row.locator(".badge")).to_have_text("failed")
    expect(row).to_contain_text("0 of 3 done · 3 failed")
    expect(row).to_contain_text("sampling failed: as scripted")
    expect(button(row, "Retry the failed rows")).to_be_visible()
    page.on("dialog", lambda question: question.accept())
    button(row, "Delete").click()
    expect(row).to_have_count(0)
    expect(page.locator("#batches h2")).to_be_focused()
    assert "doomed.csv" not in site.http.get("/v1/files").text


def test_fields_that_the_token_limit_cuts_off_are_not_called_completed(site, page, tmp_path):
    choose(page, site, write_prompts(tmp_path / "tight.csv", [say('{"city": "Rome"}')] * 6))
    add_field(page, "city", "Text")
    page.get_by_text("Settings").click()
    page.get_by_label("Longest answer").fill("2")
    expect(page.locator("#shared")).to_contain_text("temperature 0 · at most 2 tokens")
    button(page, "Try the first 5").click()
    expect(page.locator("#trial td.error").last).to_contain_text("before its last field")
    button(page, "Start").click()
    expect(row := listed(page, "tight.csv")).to_contain_text("6 cut short by the token limit")
    expect(row.locator(".badge")).to_have_text("cut short")


def test_a_cancel_leaves_rows_pending_and_the_rest_runs_each_of_them_once(site, page, tmp_path):
    prompts = [say(f"r{n}") + "[read:4]" * (n == 45) for n in range(120)]
    choose(page, site, write_prompts(tmp_path / "many.csv", prompts))
    button(page, "Start").click()
    expect(page.locator("#batch-state")).to_contain_text("It has started")
    [batch] = batches_of(site.http, "many.csv")
    until_completed(site.http, batch["id"], 45)
    steer(site.http, batch["id"], "cancel")
    row = listed(page, "many.csv")
    expect(row).to_contain_text("45 of 120 done · 75 pending")
    assert row.locator("progress").evaluate("bar => bar.position") == 45 / 120
    statuses = [each["status"] for each in downloaded_rows(page, row, tmp_path)]
    assert statuses == ["completed"] * 45 + ["pending"] * 75

    button(row, "Run the rest").click()
    expect(row).to_contain_text("120 of 120 done")
    expect(row).to_be_focused()
    [rest] = batches_of(site.http, "many.csv")
    assert rest["request_counts"] == {"total": 75, "completed": 75, "failed": 0}
    outputs = [each["output"] for each in downloaded_rows(page, row, tmp_path)]
    assert outputs == [f"r{n}" for n in range(120)]


def test_a_batch_of_the_command_has_its_file_s_name_and_says_where_its_results_went(
    site, page, tmp_path
):
    file = write_prompts(tmp_path / "by hand é.csv", [say("a")])
    assert tokenspool(site.http.url, "batch", file, "--out", tmp_path / "out.csv").returncode == 0
    page.goto(f"{site.http.url}/#/batches")
    button(row := listed(page, "by hand é.csv"), "Download").click()
    expect(row).to_contain_text("does that once it has saved them")


def test_a_preview_or_a_start_that_fails_is_tried_again_and_makes_one_batch(site, page, tmp_path):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    page.route("**/v1/tables/*", lose_the_reply, times=1)
    choose(page, site, write_prompts(tmp_path / "once.csv", [say("a")]))
    button(page, "Try again").click()
    expect(page.locator("#prompts li")).to_have_count(1)
    page.route("**/v1/tables/*", lose_the_reply, times=1)
    button(page, "Start").click()
    expect(page.locator("#batch-error")).to_have_text("The server cannot be reached.")
    expect(button(page, "Start")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#batch-state")).to_contain_text("It has started")
    assert len(batches_of(site.http, "once.csv")) == 1


def test_images_that_are_chosen_together_get_a_row_each_and_a_photo_is_scaled_down(
    seeing_deployment, site, page, tmp_path
):
    photo = Image.frombytes("RGB", (4000, 2000), os.urandom(24_000_000))
    photo.paste("blue", (0, 0, 200, 200))
    photo.save(tmp_path / "10 é.jpg")
    (tmp_path / "2.png").write_bytes(picture("red"))
    (tmp_path / "notes.txt").write_text("No image")
    files = sorted(tmp_path.iterdir())
    choose(page, site, files)
    expect(page.locator("#batch-error")).to_contain_text("This model takes no images")

    choose(page, seeing_deployment, files)
    expect(page.locator("#batch-error")).to_contain_text("Say what to do with each image")
    page.get_by_label("What to do").fill("What is it?")
    expect(page.locator("#prompts li")).to_have_text(["2.pngWhat is it?", "10 é.jpgWhat is it?"])
    expect(page.locator("#batch-state")).to_contain_text("left out: notes.txt")
    expect(page.locator("#prompts img").last).to_have_js_property("naturalWidth", 2828)
    button(page, "Try the first 5").click()
    expect(page.locator("#trial tbody tr").first).to_contain_text("red")
    expect(page.locator("#trial tbody tr").last).to_contain_text("2828x1414")

    page.get_by_label("What to do").fill(say('{"total": 4.5}'))
    add_field(page, "total", "Number")
    button(page, "Start").click()
    expect(row := listed(page, "2 images.zip")).to_contain_text("2 of 2 done")
    sheet = openpyxl.load_workbook(downloaded(page, row, tmp_path)).active
    found = [cells[:2] for cells in sheet.values]
    assert found == [("file", "total"), ("2.png", 4.5), ("10 é.jpg", 4.5)]


def test_a_dropped_workbook_keeps_every_row_although_a_column_has_no_heading(site, page):
    rows = [["n", "Question"], *([n, f"What is {n} and {n}?"] for n in range(9))]
    rows[4].append("ask Ann")
    page.goto(f"{site.http.url}/#/batches")
    dropped = page.evaluate_handle(
        """bytes => {
          const dropped = new DataTransfer();
          dropped.items.add(new File([new Uint8Array(bytes)], "noted.xlsx"));
          return dropped;
        }""",
        list(workbook(A=rows)),
    )
    page.dispatch_event("aside", "drop", {"dataTransfer": dropped})
    expect(page.locator("#batch-state")).to_have_text("9 prompts, sent like this:")
    expect(page.get_by_label("Header row")).to_have_value("1")


def test_a_batch_takes_a_model_that_suits_its_file_and_says_when_that_has_no_worker(
    deployment, page, tmp_path
):
    deployment.http = http = deployment.simple(worker=("--name", "usual"))
    seeing = deployment.scripted_worker("--name", "seeing", "--vision")
    wait_for(lambda: len(http.workers()) == 2)
    http.post("/v1/default_model", json={"model": "usual"}).raise_for_status()
    (image := tmp_path / "a.png").write_bytes(picture("red"))
    table, shared = write_prompts(tmp_path / "table.csv", [say("a")]), page.locator("#shared p")
    choose(page, deployment, table)
    page.get_by_label("Instructions for").fill("For rows only.")
    page.get_by_label("Drop in").set_input_files(image)
    page.get_by_label("What to do").fill("Look")
    expect(shared).to_have_text(["Answered by seeing"])
    page.get_by_label("Drop in").set_input_files(table)
    expect(shared).to_have_text(["Answered by usual", "Instructions", "For rows only."])

    page.get_by_text("Settings").click()
    page.get_by_label("Answered by").select_option("seeing")
    seeing.terminate()
    expect(page.locator("#health")).to_have_text("seeing has no worker")
    button(page, "Start").click()
    row = listed(page, "table.csv")
    expect(row.locator(".wait")).to_have_text("It waits for seeing, which has no worker.")
    seeing.start()
    expect(row).to_contain_text("1 of 1 done")


def test_batches_beyond_the_first_hundred_are_shown_on_request(site, page):
    file = site.http.post("/v1/files", files={"file": ("old", "{")}, data={"purpose": "batch"})
    asked = {"input_file_id": file.json()["id"], "endpoint": "/v1/jobs"}
    for _ in range(101):
        wait_for(lambda: site.http.post("/v1/batches", json=asked).is_success)
    page.goto(f"{site.http.url}/#/batches")
    expect(rows := listed(page, "old")).to_have_count(100)
    button(page, "Show older batches").click()
    expect(rows).to_have_count(101)
    expect(button(page, "Show older batches")).to_be_hidden()
