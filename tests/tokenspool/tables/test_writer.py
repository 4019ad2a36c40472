import csv
import io
import json
import zipfile

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

from tests.sheets import Opened, workbook
from tokenspool.errors import StartError
from tokenspool.tables.writer import check_output

FORMULAS = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " \n=1"]
PLAIN = ["-5", "a\r\nb\u2028c", "#N/A", "007", "bell\x07 _x0041_", "🦊", "<a> & 'b'"]
TYPED = [3, 0.1 + 0.2, True, None, ["é"], 10**20]


def written(suffix, values, kind="json"):
    records = [{"prompt": "theirs", "=n": number} for number in range(len(values))]
    content = json.dumps(records)
    if kind == "xlsx":
        content = workbook(Data=[["prompt", "n"], *(list(each.values()) for each in records)])
    return Opened(f"in.{kind}", content).written(suffix, ["output"], zip(values))


def csv_rows(data, separator=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), ""), delimiter=separator))


def last_sheet(data):
    return openpyxl.load_workbook(io.BytesIO(data)).worksheets[-1]


def test_csv_has_no_added_cell_that_a_spreadsheet_would_calculate():
    head, *rows = csv_rows(written(".csv", FORMULAS + PLAIN))
    assert head == ["prompt", "'=n", "output"]
    assert [row[2] for row in rows] == [f"'{text}" for text in FORMULAS] + PLAIN


@pytest.mark.parametrize("kind", ["json", "xlsx"])
def test_the_users_text_stays_text_when_it_goes_into_csv(kind):
    content = '[{"prompt": "+1+1", "n": -2}]'
    if kind == "xlsx":
        content = workbook(Data=[["prompt", "n"], ["+1+1", -2]])
    out = Opened(f"in.{kind}", content).written(".csv", ["out"], [["a"]])
    assert csv_rows(out)[1] == ["'+1+1", "-2", "a"]


def test_the_lines_of_a_csv_file_come_back_as_they_were():
    lines = [
        "Stock, May",
        "",
        "sku;tel;price;prompt;note",
        '0042;+33 1;2,75;"a\r\nb";  =x',
        "7;@;;c",
    ]
    opened = Opened("in.csv", "\n".join(lines))
    assert opened.written(".csv", ["out", "n"], [["=1", 0.5], ["d", None]]).decode().split(
        "\n"
    ) == [
        "\ufeffStock, May",
        "",
        'sku;tel;price;prompt;note;"out";"n"',
        '0042;+33 1;2,75;"a\r',
        'b";  =x;"\'=1";"0,5"',
        '7;@;;c;;"d";""',
        "",
    ]


def test_a_space_after_each_separator_does_not_let_a_spreadsheet_split_a_cell():
    out = Opened("in.csv", 'n, prompt\n1, "a, b"\n').written(".csv", ["out"], [["c,=1+1\n=2"]])
    assert csv_rows(out) == [["n", "prompt", "out"], ["1", "a, b", "c,=1+1\n=2"]]


@pytest.mark.parametrize(("suffix", "separator"), [(".tsv", "\t"), (".csv", ",")])
def test_a_quote_that_was_text_does_not_swallow_the_added_cells(suffix, separator):
    opened = Opened("in.tsv", 'n\tprompt\t\n+1\t"open\t\t\n2\tshut\n')
    rows = csv_rows(opened.written(suffix, ["out"], [["a"], ["b"]]), separator)
    assert [[*row[:2], row[-1]] for row in rows] == [
        ["n", "prompt", "out"],
        ["+1", '"open', "a"],
        ["2", "shut", "b"],
    ]
    assert len(set(map(len, rows))) == 1


@pytest.mark.parametrize("kind", ["json", "xlsx"])
class TestWorkbook:
    def test_it_has_the_very_text_as_text(self, kind):
        sheet = last_sheet(written(".xlsx", FORMULAS + PLAIN, kind))
        assert {cell.data_type for cell in (*sheet["C"], *sheet[1])} == {"s"}
        assert [unescape(cell.value) for cell in sheet["C"][1:]] == FORMULAS + PLAIN
        assert sheet["B3"].value == 1

    def test_it_has_no_date_so_the_same_results_make_the_same_file(self, kind):
        opened = Opened("in", workbook(Data=[["prompt"], ["a"]]) if kind == "xlsx" else "a")
        with zipfile.ZipFile(io.BytesIO(opened.written(".xlsx", ["out"], [["b"]]))) as archive:
            assert {part.date_time[0] for part in archive.infolist()} == {1980}
            assert (b"modified" in archive.read("docProps/core.xml")) == (kind == "xlsx")

    def test_values_keep_their_types_where_a_cell_has_them(self, kind):
        values = [cell.value for cell in last_sheet(written(".xlsx", TYPED, kind))["C"][1:]]
        assert values == [3, pytest.approx(0.3), True, None, '["é"]', str(10**20)]
        assert values[2] is True

    def test_text_too_long_for_a_cell_goes_on_in_further_cells(self, kind):
        text = "long 🦊 " * 9000
        pieces = [cell.value for cell in last_sheet(written(".xlsx", [text], kind))[2][2:]]
        assert "".join(pieces) == text
        assert max(len(piece.encode("utf-16-le")) for piece in pieces) <= 2 * 32767


def test_json_lines_has_the_very_values_on_one_line_each():
    lines = written(".jsonl", FORMULAS + PLAIN + TYPED).decode().splitlines()
    assert [json.loads(line)["output"] for line in lines] == FORMULAS + PLAIN + TYPED
    assert json.loads(lines[0])["prompt"] == "theirs"


@pytest.mark.parametrize(
    ("rows", "suffix", "cause"), [(2**20, ".xlsx", "a sheet holds"), (1, ".xlsm", "macros")]
)
def test_a_workbook_that_could_not_be_opened_is_refused_beforehand(rows, suffix, cause):
    with pytest.raises(StartError, match=cause):
        check_output(Opened("in.txt", "a").source, rows, suffix, 6, print)
