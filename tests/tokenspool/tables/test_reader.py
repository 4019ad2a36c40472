import datetime
import json

import pytest

from tests.sheets import Opened, workbook
from tokenspool.errors import StartError

CLEAN = 'id,prompt\n1,"Café, “thé”"\n2,"two\nlines"\n3,"say ""no""; €5"\n'
PROMPTS = ["Café, “thé”", "two\nlines", 'say "no"; €5']
SEMICOLONS = CLEAN.replace("id,", "id;").replace(',"', ';"')
TABS = CLEAN.replace("id,", "id\t").replace(',"', '\t"')


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "crlf written as text": CLEAN.replace("\n", "\r\r\n"),
    "a space after each comma": CLEAN.replace("id,", "id, ").replace(',"', ', "'),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "a named separator": f"sep=;\n{SEMICOLONS}",
    "tabs": TABS,
    "blank rows": "\n" + CLEAN.replace("\n2,", "\n\n,\n2,") + " , \n",
    "a title": f"Export, March; all of it\n\n{SEMICOLONS}",
    "a title that is the column's name": f"Prompt\n{CLEAN}",
    "other case": CLEAN.replace("id,prompt", "ID, PROMPT "),
    "joined files": CLEAN.replace("\n3,", "\n\ufeffid,prompt\n3,"),
    "a code fence": f"```csv\n{CLEAN}```\n",
    "xlsx under another name": workbook(
        Notes=[["About"]],
        Data=[
            ["Title"],
            [],
            [None, "id", "Prompt"],
            *([None, n, p] for n, p in enumerate(PROMPTS, 1)),
        ],
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(way):
    rows = Opened("in.csv", SAVED[way]).rows
    assert [row.prompt for row in rows] == PROMPTS
    assert [[str(cell) for cell in row.columns.values()] for row in rows] == [
        [str(number), prompt] for number, prompt in enumerate(PROMPTS, 1)
    ]


OTHER_KINDS = {
    "lines": ("in.txt", 'a, b\r\n\r\n"c" d\u2028e\n', ["a, b", '"c" d\u2028e']),
    "unicode text": ("in.txt", TABS.encode("utf-16"), PROMPTS),
    "unicode text with a title": ("in.txt", f"Stock\t\n{TABS}".encode("utf-16"), PROMPTS),
    "one column with a title": ("in.csv", "Words\nprompt\na\nb\n", ["a", "b"]),
    "one column": ("in.csv", 'prompt\nyes, no; maybe\n"a\nb"\n', ["yes, no; maybe", "a\nb"]),
    "bare quotes": ("in.tsv", 'id\tprompt\n1\t"Hi" he said\n2\tb\n', ['"Hi" he said', "b"]),
    "typed quotes in one column": (
        "in.csv",
        'prompt\n"Cat" in Greek?\n"a, b"\n"c\n""d"""\n5" nails\n',
        ['"Cat" in Greek?', "a, b", 'c\n"d"', '5" nails'],
    ),
    "copied from a spreadsheet": (
        "in.tsv",
        'n\tprompt\r\n"1" a\t"Shorten:\r\n\r\nIt ""broke""."\r\n2\t"Cat" in Greek\r\n3\t"Hi"',
        ['Shorten:\n\nIt "broke".', '"Cat" in Greek', '"Hi"'],
    ),
    "code between tabs": ("in.tsv", 'n\tprompt\n1\t"if a:\n\tb"\n', ["if a:\n\tb"]),
    "a long cell": ("in.csv", f"prompt\n{'x' * 200_000}\n", ["x" * 200_000]),
    "an array": ("in.json", '["a", "b"]', ["a", "b"]),
    "indents": (
        "in.csv",
        'n,prompt\n1,  if a:\n2,"\tb\nSo: "\n3, \n',
        ["  if a:", "\tb\nSo: ", ""],
    ),
    "indented lines": ("in.txt", "  a\nb: \n", ["  a", "b: "]),
    "a sentence with the word": (
        "in.txt",
        "Define: quick, prompt, late\nWhy?\nHow?\n",
        ["Define: quick, prompt, late", "Why?", "How?"],
    ),
    "markdown": (
        "in.md",
        "| n | **Prompt** |\n|--:|:---|\n| 1 | a \\| b |\n| 2 | c<br>d, e |\n",
        ["a | b", "c\nd, e"],
    ),
    "markdown in a cell": (
        "in.csv",
        'n,prompt\n1,"| a | prompt |\n|-|-|\n| 1 | 2 |"\n2,b\n',
        ["| a | prompt |\n|-|-|\n| 1 | 2 |", "b"],
    ),
    "a comma in a column's name": ("in.csv", '"Name, first",prompt\nAnn,  a\n', ["  a"]),
    "markdown with no outer bars": ("in.txt", "n | prompt\n--- | ---\n1 | a\n", ["a"]),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_of_file_give_their_prompts(kind):
    name, content, prompts = OTHER_KINDS[kind]
    assert Opened(name, content).prompts == prompts


RECORDS = [{"n": 1, "ask": "a"}, {"n": 2, "ask": None}, {"n": 3, "ask": "c"}]
JSON_TABLES = {
    "lines": "\n".join(map(json.dumps, RECORDS)),
    "lines with NaN": "\n".join(map(json.dumps, RECORDS)).replace("null", "NaN"),
    "spread over lines": "".join(json.dumps(each, indent=1) for each in RECORDS),
    "an indented array": json.dumps(RECORDS, indent=2),
    "by columns": {"n": {"0": 1, "1": 2, "2": 3}, "ask": {"0": "a", "1": None, "2": "c"}},
    "by index": dict(enumerate(RECORDS)),
    "as lists": {"n": [1, 2, 3], "ask": ["a", None, "c"]},
    "split": {"columns": ["n", "ask"], "index": [0, 1, 2], "data": [[1, "a"], [2, None], [3, "c"]]},
    "wrapped": {"count": 3, "data": RECORDS},
}


@pytest.mark.parametrize("way", JSON_TABLES)
def test_a_table_in_json_is_read_by_rows_and_a_missing_value_is_no_prompt(way):
    content = JSON_TABLES[way]
    opened = Opened("in.json", content if isinstance(content, str) else json.dumps(content), "ask")
    assert ([row.columns for row in opened.rows], opened.prompts) == (RECORDS, ["a", "", "c"])


@pytest.mark.parametrize(
    "request_", [{"prompt": [5, 6]}, {"messages": [{"role": "user"}]}, {"body": {"prompt": "a"}}]
)
def test_a_lone_request_is_not_taken_for_a_table(request_):
    [row] = Opened("in.json", json.dumps(request_)).rows
    assert row.body == request_.get("body", request_)


INCHES = 'n\tprompt\n1\t"Thin, they say\n2\tA shelf\n3\tA plank of 2"\n4\tA nail\n'


def test_stray_quotes_between_tabs_are_text_unless_the_user_says_otherwise():
    opened = Opened("in.tsv", INCHES)
    assert opened.prompts == ['"Thin, they say', "A shelf", 'A plank of 2"', "A nail"]
    assert "line 2: a quote seems to be text" in opened.said
    assert len(Opened("in.tsv", INCHES, format="csv").rows) == 2


@pytest.mark.parametrize(
    ("name", "content", "hints", "note"),
    [
        (
            "in.csv",
            INCHES.replace("\t", ","),
            {},
            "one row of what look like several: lines 2 to 4",
        ),
        ("in.txt", "Prompt\nWhy?\n", {}, "in.txt is taken as a table"),
        ("in.md", "Ask:\n\n|prompt|\n|-|\n|a|\nThanks", {}, "left out: line 1, line 6"),
        ("in.csv", "prompt\na\n", {"sheet": "A"}, "--sheet does not apply"),
    ],
    ids=["quotes", "header", "markdown", "option"],
)
def test_what_had_to_be_assumed_is_said(name, content, hints, note):
    assert note in Opened(name, content, **hints).said


def test_a_key_that_some_records_lack_is_an_empty_cell():
    rows = Opened("in.jsonl", '{"a": "x"}\n{"a": "y", "b": "z"}\n{}', template="{a}{b}").rows
    assert [(row.prompt, list(row.gaps)) for row in rows] == [("x", ["b"]), ("yz", []), ("", [])]


def test_a_plain_file_needs_no_note():
    assert not Opened("in.csv", CLEAN + '4,"Dear Sir,\nwell, no"\n').notes


def test_rows_have_the_numbers_that_a_spreadsheet_shows():
    rows = Opened("in.csv", "sep=,\n" + CLEAN.replace("\n3,", "\n\n3,")).rows
    assert [(row.number, row.place) for row in rows[::2]] == [
        (2, "line 3 (row 2)"),
        (5, "line 7 (row 5)"),
    ]


def test_a_template_fills_in_cells_as_a_spreadsheet_shows_them():
    cells = [
        ["Due date", "Sum", "Note"],
        [datetime.datetime(2026, 3, 5), 0.1 + 0.2, "{Sum}"],
        [None, None, None, "x"],
        [None, 1, " "],
    ]
    template = '{due_date} {sum} {Note} {{x}} {"a": 1}'
    rows = Opened("in.xlsx", workbook(Data=cells), template=template).rows
    assert [row.prompt for row in rows[:2]] == ['2026-03-05 0.3 {Sum} {x} {"a": 1}', ""]
    assert rows[1].columns["column_4"] == "x"
    assert [list(row.gaps) for row in rows] == [[], [], ["due_date", "Note"]]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("in.csv", "id;body\n1;a\n", {}, "no column 'prompt'; there are 'id', 'body'.*--column"),
        ("in.csv", "id,body\n1,a\n", {"column": "bodi"}, "Did you mean 'body'"),
        ("in.csv", "prompt,prompt\na,b\n", {}, "2 columns are named 'prompt'"),
        ("in.csv", "id,prompt\n1,a\n2,b, c\n", {}, "line 3: it has 3 cells"),
        ("in.csv", 'id,prompt\n1,"a\n2,b\n', {}, "line 2: a quote is not closed"),
        ("in.csv", 'prompt\na\n"b\nc\n', {}, "line 3: a quote is not closed"),
        ("in.csv", 'n,prompt\n1,"Cat" in Greek\n', {}, "line 2: .* text follows the closing"),
        ("in.csv", CLEAN, {"separator": "colon"}, "'colon' is not one sign"),
        ("in.csv", CLEAN, {"encoding": "klingon"}, "not the name of an encoding"),
        ("in.csv", CLEAN, {"template": "no braces"}, "names no column"),
        ("in.md", "|prompt|\n|-|\n|a|b|\n", {}, "line 3: it has 2 cells"),
        ("in.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{}', {}, "line 3: it is not valid JSON"),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt":\n b}]', {}, "line 4: it is not valid JSON"),
        ("in.json", '[{"prompt": "a"},\n', {}, "line 1: the array is not closed"),
        ("in.jsonl", '{"text": "a"}', {"column": "body"}, "no column 'body'; there are 'text'"),
        ("in.txt", "a", {"column": "body", "format": "lines"}, "no column 'body'"),
        ("in.xls", b"\xd0\xcf\x11\xe0", {}, "old .xls"),
        ("in.xlsx", b"PK\x03\x04 cut short", {}, "cannot be read as xlsx"),
        ("in.xlsx", {"A": [["prompt"]], "B": [["prompt"]]}, {}, "'A', 'B' all have.*--sheet"),
        ("in.xlsx", {"A": [["prompt"]]}, {"sheet": "C"}, "no sheet 'C'"),
        ("in.xlsx", {"A": [["prompt"], ["=1&2"]]}, {}, "row 2: a formula has no stored value"),
        ("in.xlsx", {"A": [["prompt"], ["#N/A"]]}, {}, "row 2: .* is #N/A"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(name, content, options, cause):
    with pytest.raises(StartError, match=cause):
        Opened(name, workbook(**content) if isinstance(content, dict) else content, **options)
