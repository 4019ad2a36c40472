import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenspool.web.http.request import answers
from tokenspool.web.http.request.answers import MAX_HELD_BYTES, JsonArray, json_line, json_response

TEXT = st.text('a"\\\0\n\x7fé\u2028😀')
VALUES = st.recursive(
    TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=3),
)


def with_arrays(value):
    if isinstance(value, dict):
        return {name: with_arrays(item) for name, item in value.items()}
    return JsonArray(map(with_arrays, value)) if isinstance(value, list) else value


@given(VALUES, st.integers(1, 9))
def test_an_answer_is_the_same_ascii_json_wherever_it_is_cut_or_spilled(value, size):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PIECE_BYTES", "MAX_HELD_BYTES", "ITEMS_PER_WRITE"):
            patch.setattr(answers, name, size)
        response = json_response(with_arrays(value))
        body = response.get_data()
    assert json.loads(body.decode("ascii")) == value
    assert response.content_length == len(body)


def test_a_long_answer_takes_little_memory():
    tracemalloc.start()
    try:
        line = json_line({"items": JsonArray("x" * 1000 for _ in range(30_000))})
        size = sum(map(len, line.pieces()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == line.size > 30_000_000
    assert peak < 4 * MAX_HELD_BYTES
