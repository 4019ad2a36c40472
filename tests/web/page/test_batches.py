import csv

import openpyxl
import pytest
from playwright.sync_api import expect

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
    with downloaded(page, row, tmp_path).open(encoding="utf-8-sig", newline="") as text:
        rows = list(csv.DictReader(text, delimiter=";"))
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
    expect(row).to_contain_text("1 of 2 done · 1 without an answer")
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
