import json

import pytest

from tokenspool.web.chat.turn.calls import Piece
from tokenspool.web.chat.turn.custom_tools import CustomInputs

TEXT = 'a "b" \\ é 😀\n\t/'


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": TEXT}), TEXT),
        (json.dumps({"input": TEXT, "more": "x"}, ensure_ascii=False, indent=1), TEXT),
        (json.dumps({"patch": TEXT}), TEXT),
        ('{"input": "a\nb \\d+ \\ud83d"}', "a\nb \\d+ \\ud83d"),
        ('{"input": "cut of', "cut of"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
    ],
)
def test_an_input_is_the_same_wherever_its_arguments_are_split(arguments, text):
    for cut in range(len(arguments) + 1):
        inputs = CustomInputs(["edit"])
        pieces = inputs.read([Piece("call", "edit"), Piece("arguments", arguments[:cut])], False)
        other = [Piece("call", "clock"), Piece("arguments", '{"input": "x"}')]
        pieces += inputs.read([Piece("arguments", arguments[cut:]), *other], True)
        assert "".join(each.text for each in pieces[1:-2]) == text
        assert pieces[-2:] == other
