import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenspool.web.http.request import parsing
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.parsing import (
    MAX_COSTLY_VALUES,
    MAX_VALUES,
    PIECE_BYTES,
    check_values,
    parse_json,
)


def array(item, count):
    return b"[" + b",".join([item] * count) + b"]"


@pytest.mark.parametrize(
    ("item", "most", "cause"),
    [
        (b"7", MAX_VALUES, "over 1,200,000 values"),
        *((item, MAX_COSTLY_VALUES - 1, "over 150,000") for item in (b'""', b"[]", b"0.5", b"1e9")),
    ],
)
def test_values_are_counted_before_any_is_parsed(item, most, cause):
    assert len(parse_json(array(item, most))) == most
    with pytest.raises(ApiError, match=cause) as refusal:
        parse_json(b"no JSON " + array(item, most + 1))
    assert (refusal.value.status, refusal.value.code) == (413, "body_too_large")


def test_a_long_number_is_refused_but_not_as_text():
    digits = "9" * 200_000
    assert parse_json(f'"{digits}"') == digits
    with pytest.raises(ApiError, match="19 digits or more"):
        parse_json(f"[{digits}]")


@given(st.lists(st.text('"\\,[.é'), min_size=1), st.integers(1, 9))
def test_what_strings_hold_never_counts_wherever_a_piece_ends(texts, piece_bytes):
    raw = json.dumps(texts, ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "PIECE_BYTES", piece_bytes)
        patch.setattr(parsing, "MAX_VALUES", len(texts))
        patch.setattr(parsing, "MAX_COSTLY_VALUES", len(texts) + 1)
        assert parse_json(raw + b" " * 9) == texts
        with pytest.raises(ApiError):
            parse_json(raw + b'""' + b" " * 9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_a_large_body_reads_as_a_small_one_does(encoding):
    value = {"text": "é😀\n" * PIECE_BYTES, "numbers": [2**64, -0.1, 1e-7, None, True]}
    assert parse_json(json.dumps(value, ensure_ascii=False).encode(encoding)) == value


def test_the_arguments_of_all_tool_calls_are_counted_together():
    calls = [{"arguments": array(b"[]", 1000).decode()}] * 100
    check_values({"calls": calls})
    with pytest.raises(ApiError, match="arguments has over 150,000"):
        check_values({"calls": 2 * calls})
