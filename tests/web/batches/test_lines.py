import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batching import lines_of
from tokenspool.web.batches import lines
from tokenspool.web.batches.lines import split_lines, validate_lines

GOOD = b'{"custom_id": "a", "method": "POST", "url": "/v1/jobs", "body": {"model": "m"}}'


def validation(content):
    return validate_lines(split_lines([content]), "/v1/jobs")


@given(st.lists(st.text("a\n", max_size=5).map(str.encode)))
def test_lines_do_not_depend_on_where_chunks_end(chunks):
    whole, found = b"".join(chunks), list(split_lines(chunks))
    assert [line.data for line in found] == whole.splitlines(keepends=True)
    for line in found:
        assert next(split_lines([whole[line.start :]], line.number, line.start)) == line


def test_a_route_may_lack_its_version_as_on_azure():
    assert validation(GOOD.replace(b"/v1/jobs", b"/jobs")) == ({"m": 1}, [])


def test_lines_are_counted_for_each_of_the_first_256_models():
    names = [*map(str, range(300)), "0", None]
    counted = validation(lines_of({"model": name} for name in names).encode()).lines
    assert (len(counted), counted["0"], counted[""], counted.total()) == (257, 2, 45, 302)


def test_a_mark_crlf_and_blank_lines_are_fine():
    assert validation(b"\xef\xbb\xbf" + GOOD + b"\r\n \r\n" + GOOD.replace(b'"a"', b'"b"')) == (
        {"m": 2},
        [],
    )


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b'{"custom_id": "b", ', "invalid_json_line"),
        (b"[]", "invalid_json_line"),
        pytest.param(b"[" * 100_000, "invalid_json_line", id="deep"),
        (b'{"custom_id": "caf\xe9"}', "invalid_encoding"),
        (b'{"body": {}}', "invalid_custom_id"),
        (b'{"custom_id": "\\ud800", "body": {}}', "invalid_request"),
        (GOOD, "duplicate_custom_id"),
        (GOOD.replace(b"POST", b"GET"), "invalid_method"),
        (GOOD.replace(b"jobs", b"completions"), "mismatched_endpoint"),
        (b'{"custom_id": "b", "body": "hi"}', "invalid_body"),
        pytest.param(b" " * (2**25 + 9) + GOOD, "line_too_long", id="long"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(line, code):
    [fault] = validation(GOOD + b"\n\n" + line).faults
    assert (fault["line"], fault["code"], fault["message"][:7]) == (3, code, "Line 3:")


@pytest.mark.slow
def test_a_batch_has_from_one_to_fifty_thousand_requests():
    most = lines_of([{}] * 50_000).encode()
    assert validation(most + b"\n") == ({"": 50_000}, [])
    assert [(each["code"], each["line"]) for each in validation(most + GOOD).faults] == [
        ("too_many_requests", 50_001)
    ]
    assert validation(b"\n").faults[0]["code"] == "empty_file"
    assert len(validation(b"x\n" * 999).faults) == lines.MAX_FAULTS_LISTED
