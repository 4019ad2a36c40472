import io
import json

import pytest

from tokenspool.cli import parser_for
from tokenspool.commands.client.batch.input import Input
from tokenspool.errors import StartError

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
USER = {"role": "user", "content": "a"}


def bodies(lines, *options):
    arguments = parser_for("batch").parse_args(["in.txt", *options])
    content = lines if isinstance(lines, str) else "\n".join(map(json.dumps, lines))
    pairs = Input(io.BytesIO(content.encode()), arguments).pairs()
    return [request and json.loads(request.body) for _, request in pairs]


def test_json_lines_keep_their_own_fields_over_the_options_and_that_is_said(capsys):
    lines = [
        {"id": 7, "Prompt": "a", "max_tokens": 3.0},
        {"custom_id": "x", "url": "/v1/responses", "body": {"input": "b"}},
        {"custom_id": "y", "body": {"messages": [], "max_completion_tokens": 4}},
        {"prompt": "c", "max_tokens": float("nan")},
    ]
    made = bodies(lines, "--max-tokens", "9", "--seed", "1")
    assert made == [
        {"prompt": "a", "max_tokens": 3, "seed": 1},
        {"input": "b", "max_output_tokens": 9, "seed": 1},
        {"messages": [], "max_completion_tokens": 4, "seed": 1},
        {"prompt": "c", "max_tokens": 9, "seed": 1},
    ]
    assert type(made[0]["max_tokens"]) is int
    assert "holds over --max-tokens: line 1, line 3." in capsys.readouterr().err


def test_the_model_option_replaces_that_of_a_file_made_for_another_server():
    [body] = bodies([{"body": {"model": "theirs", "prompt": "a"}}], "--model", "ours")
    assert body["model"] == "ours"


def test_the_system_option_applies_to_every_kind_of_line_or_stops_the_run():
    lines = [
        {"prompt": "a"},
        {"messages": [USER]},
        {"body": {"messages": [{"role": "system", "content": "Own."}, USER]}},
        {"body": {"input": "a"}},
    ]
    assert bodies(lines, "--system", "Ours.") == [
        *[{"messages": [{"role": "system", "content": "Ours."}, USER]}] * 2,
        {"messages": [{"role": "system", "content": "Ours.\n\nOwn."}, USER]},
        {"instructions": "Ours.", "input": "a"},
    ]
    with pytest.raises(StartError, match="line 5: --system cannot apply"):
        bodies([*lines, {"body": {"prompt": "a"}}], "--system", "Ours.")


def test_options_are_spelled_as_each_route_has_them():
    lines = [{"body": {"messages": [USER]}}, {"body": {"input": "a"}}]
    chat, response = bodies(lines, "--logprobs", "2", "--response-format", json.dumps(CITY))
    assert (chat["logprobs"], chat["top_logprobs"], response["top_logprobs"]) == (True, 2, 2)
    assert chat["response_format"]["json_schema"]["schema"] == CITY
    assert response["text"]["format"] == {"type": "json_schema", "name": "answer", "schema": CITY}


def test_a_whole_response_format_is_sent_as_it_is():
    form = {"type": "json_schema", "json_schema": {"name": "anything", "schema": {}}}
    assert bodies("a", "--response-format", json.dumps(form))[0]["response_format"] == form


def test_rows_without_a_prompt_or_with_a_gap_are_named(capsys):
    made = bodies("n,a,b\n1,x,y\n2,,\n3,x,\n", "--template", "{a}{b}", "--raw")
    assert made == [{"prompt": "xy"}, None, {"prompt": "x"}]
    assert capsys.readouterr().err.splitlines() == [
        "Skipped, for want of a prompt: line 3.",
        "{b} is empty, and the prompt goes without it: line 4.",
    ]


def test_a_template_may_be_a_file_or_start_with_an_at_sign(tmp_path):
    (file := tmp_path / "ask.txt").write_bytes("Résumé:\r\n  {prompt}\r\n".encode("utf-8-sig"))
    assert bodies("a", "--template", f"@{file}", "--raw") == [{"prompt": "Résumé:\n  a"}]
    assert bodies("a", "--template", "@{prompt} hi", "--raw") == [{"prompt": "@a hi"}]


def test_a_schema_binds_the_answer_and_tells_the_model_its_fields(tmp_path):
    item = {"properties": {"sku": {"type": "string"}, "parts": {"$ref": "#/$defs/Mood"}}}
    fields = {
        "total": {
            "anyOf": [{"type": "number", "minimum": 0}, {"type": "null"}],
            "description": "Net",
        },
        "mood": {"allOf": [{"$ref": "#/$defs/Mood"}]},
        "items": {"type": "array", "items": item | {"type": "object"}},
    }
    schema = {"$defs": {"Mood": {"enum": ["glad", "sad"]}}, "properties": fields}
    (file := tmp_path / "order.json").write_text(json.dumps(schema), "utf-16")
    [body] = bodies("a", "--schema", str(file), "--system", "Be exact.")
    assert body["messages"][0]["content"].splitlines() == [
        "Be exact.",
        "",
        "Answer with one JSON object that has these fields:",
        "- total (number, at least 0 or null): Net",
        '- mood (one of "glad", "sad")',
        "- items (array, each object)",
        "  - sku (string)",
        '  - parts (one of "glad", "sad")',
    ]
    sent = body["response_format"]["json_schema"]["schema"]
    assert (sent, list(sent["properties"])) == (
        schema | {"additionalProperties": False},
        list(fields),
    )
    [raw] = bodies("a", "--schema", json.dumps({"name": "x", "schema": CITY}), "--raw")
    assert raw["prompt"].endswith("- city (string)\n\na")


def test_a_schema_that_refers_to_itself_is_described_to_a_depth():
    [body] = bodies("a", "--schema", json.dumps({"properties": {"next": {"$ref": "#"}}}))
    assert body["messages"][0]["content"].count("- next") == 5


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--schema", "absent.json", "No such file"),
        ("--schema", '{"city": "string"}', "not a JSON Schema"),
        ("--schema", '{"type": "array"}', "needs properties"),
        ("--schema", '{"properties": {"city": "string"}}', "city must be a schema"),
        ("--schema", '{"properties": {"n": {"type": "int"}}}', "n has the type 'int'"),
        ("--schema", '{"properties": {"n": {"$ref": "other.json"}}}', "not in it"),
        ("--response-format", '{"type": "json_schema"}', "has no schema"),
        ("--template", "@absent.txt", "cannot read absent.txt"),
        ("--redo", "9-2", "'9-2' is not a row's number"),
    ],
)
def test_a_faulty_option_is_refused_with_the_cause(option, value, cause):
    with pytest.raises(StartError, match=cause):
        bodies("a", option, value)
