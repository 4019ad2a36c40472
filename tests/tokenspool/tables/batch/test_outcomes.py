import pytest

from tokenspool.commands.client.batch.results import Summary
from tokenspool.tables.batch.answers import answer_of
from tokenspool.tables.batch.outcomes import Columns, Entry, outcome


def judged(body, wants_json=False, error=None):
    answer = answer_of({"error": error, "response": {"body": {"usage": {}, **body}}})
    return outcome(Entry(0, 1, "line 1", True, wants_json, answer))


def job(text, reason):
    return {"text": text, "finish_reason": reason}


def chat_call(arguments, reason):
    message = {"content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"choices": [{"message": message, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("body", "wants_json", "status", "kind"),
    [
        (job("Once upon", "length"), False, "completed", "cut_short"),
        (job('{"a": "b', "length"), True, "cut_short", "cut_short"),
        (job('{"a": "b', "stop"), True, "cut_short", "cut_short"),
        (job("12", "length"), True, "cut_short", "cut_short"),
        (job('{"a": 1}', "length"), True, "completed", "completed"),
        (chat_call('{"a', "length"), False, "cut_short", "cut_short"),
        (chat_call("{}", "tool_calls"), True, "completed", "completed"),
    ],
)
def test_broken_json_is_never_completed(body, wants_json, status, kind):
    found = judged(body, wants_json)
    assert (found.columns["status"], found.kind) == (status, kind)


def test_calls_and_every_choice_have_columns():
    columns = Columns(["status"], [], {"tool_calls", "choice_10", "choice_2"}, ".csv")
    call = {"type": "function_call", "name": "f", "arguments": '{"a": 1}'}
    bodies = [
        chat_call('{"a": 1}', "tool_calls"),
        {"status": "completed", "output": [call]},
        {"choices": [job(str(number), "stop") for number in range(1, 11)]},
    ]
    *calls, many = (
        dict(zip(columns.names, columns.values(judged(b)), strict=True)) for b in bodies
    )
    assert [each["tool_calls"] for each in calls] == [[{"name": "f", "arguments": {"a": 1}}]] * 2
    assert calls[0]["output"] == '[{"name": "f", "arguments": {"a": 1}}]'
    assert (many["output"], many["choice_2"], many["choice_10"]) == ("1", "2", "10")
    assert (columns.names[1], columns.names[-3:]) == (
        "status_2",
        ["choice_2", "choice_10", "tool_calls"],
    )


def test_the_summary_has_the_commonest_reasons_whatever_their_numbers():
    summary = Summary()
    errors = ["It broke.", *(f"Line {n}: It has {n},000 tokens." for n in (9, 10, 11))]
    for number, message in enumerate(errors, 1):
        summary.add(f"row {number}", judged({}, error={"message": message}))
    for reason in ("length", "length", "stop"):
        summary.add("row 7", judged(job("text", reason)))
    assert summary.totals() == "3 completed (2 of them cut short), 4 failed"
    assert [str(reason)[:48] for reason in summary.reasons()] == [
        "Failed, row 2 and 2 more: It has 9,000 tokens.",
        "Cut short, row 7 and 1 more: It reached the toke",
        "Failed, row 1: It broke.",
    ]


@pytest.mark.parametrize(
    ("vectors", "output"), [([[0.5, 1]], "[0.5, 1]"), ([[0.5], [1]], "[[0.5], [1]]")]
)
def test_the_output_of_an_embeddings_line_is_its_vectors(vectors, output):
    data = [{"embedding": each} for each in vectors]
    body = {"object": "list", "data": data, "usage": {"prompt_tokens": 3}}
    answer = answer_of({"error": None, "response": {"body": body}})
    assert (answer["output"], answer["finish_reason"]) == (output, "stop")
