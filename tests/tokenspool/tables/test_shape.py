"""The separator, header and sheet are found although no column is named."""

import csv
import io

import openpyxl
import pytest

from tests.sheets import Opened, workbook
from tokenspool.errors import StartError
from tokenspool.tables.reader import open_source
from tokenspool.tables.shape import NO_SEPARATOR, Hints
from tokenspool.tables.template import Template

REMARKS = ["It came late, but whole.", "Too loud; I sent it back!", "Fine, thanks, really."]
HEADS = ["Item", "Price", "Remark"]
ROWS = [[f"item {n}", f"{n},50", remark] for n, remark in enumerate(REMARKS)]
WORDS = [["Ann", remark] for remark in REMARKS]


def saved(rows, kind):
    """Save rows as a spreadsheet does: with each as long as the longest."""
    if kind == "xlsx":
        return workbook(Data=rows)
    width, text = max(map(len, rows)), io.StringIO()
    csv.writer(text, delimiter=kind).writerows([*row, *[""] * (width - len(row))] for row in rows)
    return text.getvalue().encode()


def shape_of(content, name="in.csv", **hints):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return open_source(file, name, Template(), Hints(**hints), print).shape


# The rows, the header's number, and the column that has the remarks.
TABLES = {
    "plain": ([HEADS, *ROWS], 1, "Remark"),
    "titles": ([["Feedback, May"], ["Shop", "Oslo"], [], HEADS, *ROWS], 4, "Remark"),
    "a title right above": ([["Feedback"], HEADS, *ROWS], 2, "Remark"),
    "a side note": ([HEADS, ROWS[0], [*ROWS[1], None, "call back"], ROWS[2]], 1, "Remark"),
    "a column with no heading": ([HEADS[:2], *ROWS], 1, "column_3"),
    "a lone heading": ([[None, "Remark"], *enumerate(REMARKS)], 1, "Remark"),
    "no numbers": ([["Name", "Remark"], *WORDS], 1, "Remark"),
    "questions as headings": ([["Item", "What did it cost?", "And?"], *ROWS], 1, "And?"),
    "prompt as data": ([[*HEADS, "Reply"], *([*row, "prompt"] for row in ROWS)], 1, "Remark"),
}


@pytest.mark.parametrize("kind", [",", ";", "\t", "|", "xlsx"])
@pytest.mark.parametrize("table", TABLES)
def test_a_table_is_found_and_naming_its_column_changes_nothing(table, kind):
    rows, header_row, column = TABLES[table]
    found = shape_of(content := saved(rows, kind))
    assert (found.header_row, found.separator or "xlsx") == (header_row, kind)
    opened = Opened("in.csv", content, column)
    assert (opened.prompts, opened.source.shape) == (REMARKS, found)


@pytest.mark.parametrize("kind", [";", "xlsx"])
@pytest.mark.parametrize(
    "rows",
    [
        [[each] for each in REMARKS],
        [["Hello"], *([each] for each in REMARKS)],
        [["Name a colour"], [REMARKS[0], "later"], [REMARKS[1]]],
        ROWS,
        WORDS,
        [["Question"], ["Name a colour", "easy"], *([each, "hard"] for each in REMARKS)],
    ],
    ids=["one column", "a short prompt", "a side note", "numbers", "words", "two may be"],
)
def test_a_row_that_may_be_data_is_not_taken_for_the_header(rows, kind):
    content = saved(rows, kind)
    assert shape_of(content).header_row is None
    with pytest.raises(StartError, match="no header, add --header-row 0"):
        Opened("in.csv", content)


@pytest.mark.parametrize("kind", [",", "xlsx"])
def test_without_a_header_every_row_is_run(kind):
    lone = saved([[each] for each in REMARKS], kind)
    assert Opened("in.csv", lone, header_row=0).prompts == REMARKS
    assert Opened("in.csv", saved(ROWS, kind), "column_3", header_row=0).prompts == REMARKS


def test_commas_in_typed_prose_separate_nothing():
    lines = ["Hi, you", "Well, what now?", "Why, oh why?"]
    assert shape_of("\n".join(lines)).separator == NO_SEPARATOR
    assert Opened("in.csv", "\n".join(lines), header_row=0).prompts == lines


def test_a_cell_of_data_that_is_the_columns_name_costs_no_rows():
    content = "word,kind\nquick,adjective\nprompt,verb\nlate,adverb\n"
    with pytest.raises(StartError, match="If row 3 is the header, add --header-row 3"):
        Opened("in.csv", content)
    assert Opened("in.csv", content, header_row=3).prompts == ["late"]


@pytest.mark.parametrize("start", ["", "Name;"])
def test_a_columns_name_between_the_commas_of_a_sentence_is_no_header(start):
    lines = ["Remark", "It came late.", "Quick, prompt, kind", "It broke.", "Loud, but it works."]
    found = shape_of("\n".join(start + line for line in lines))
    assert (found.separator, found.header_row) == ((";", 1) if start else (NO_SEPARATOR, None))


@pytest.mark.parametrize("kind", [";", "xlsx"])
def test_a_header_row_is_counted_as_a_spreadsheet_does(kind):
    content = saved([["Two\nlines"], *[["A note."]] * 60, [], HEADS, *ROWS], kind)
    assert Opened("in.csv", content, "Remark", header_row=63).prompts == REMARKS
    with pytest.raises(StartError, match="--header-row is 62, and that row is empty"):
        Opened("in.csv", content, "Remark", header_row=62, separator=";")


@pytest.mark.parametrize(
    ("name", "content", "separator", "prompts"),
    [
        ("in.txt", "n:prompt\n1:a,b\n", ":", ["a,b"]),
        ("in.csv", "n\tprompt\n1\ta\n", "tab", ["a"]),
        ("in.csv", "prompt\n1;a\n", "none", ["1;a"]),
        ("in.txt", 'n\tprompt\n"a"\n', "none", ["n\tprompt", '"a"']),
    ],
)
def test_the_user_may_name_the_separator(name, content, separator, prompts):
    assert Opened(name, content, separator=separator).prompts == prompts


def test_a_table_that_was_saved_as_unicode_text_is_not_run_as_lines():
    content = saved([HEADS, *ROWS], "\t").decode().encode("utf-16")
    with pytest.raises(StartError, match="there are 'Item', 'Price', 'Remark'"):
        Opened("in.txt", content)
    assert len(Opened("in.txt", content, header_row=0).prompts) == 4


def test_the_first_sheet_is_read_unless_only_another_has_the_named_column():
    content = workbook(Feedback=[HEADS, *ROWS], Offices=[["Town", "Staff"], *[["Oslo", 3]] * 40])
    assert shape_of(content).sheet == "Feedback"
    opened = Opened("in.xlsx", content, "Town")
    assert (len(opened.rows), "Only the sheet 'Offices' is read" in opened.said) == (40, True)


def test_csv_without_a_header_comes_back_with_one():
    opened = Opened("in.csv", "sep=;\n1;a\n2;b\n", column="column_2", header_row=0)
    assert opened.written(".csv", ["out"], [["x"], ["y"]]).decode("utf-8-sig").splitlines() == [
        "sep=;",
        '"column_1";"column_2";"out"',
        '1;a;"x"',
        '2;b;"y"',
    ]


def test_a_sheet_without_a_header_keeps_its_rows_where_they_are():
    opened = Opened("in.xlsx", workbook(Data=[["a"], ["b"]]), header_row=0)
    out = opened.written(".xlsx", ["out", "n"], [["x", 1], ["y", 2]])
    sheet = openpyxl.load_workbook(io.BytesIO(out))["Data"]
    assert list(sheet.values) == [("a", "x", 1), ("b", "y", 2)]
    assert "From column B, they are out, n." in opened.said
