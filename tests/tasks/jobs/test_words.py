import json

import pytest

from tokenspool.tasks.jobs import words
from tokenspool.tasks.jobs.words import Search, searched_text

# Each is a search, a text, and whether the one finds the other.
CASES = [
    ("filler 41", "41: a filler", True),
    ("filler 41", "filler 141", False),
    ("fill", "filler", False),
    ('"filler 41"', "Filler,\n41!", True),
    ("“filler 41”", "41 filler", False),
    ('"filler 41', "filler 41", True),
    ("zx-81", "zx 80 81", False),
    ("job", "see job_0123abcd", False),
    ("italic", "_italic_", True),
    ("CAFE zurich", "Café Zu\u0308rich", True),
    ("café", "cafe", True),
    ("STRASSE", "Straße", True),
    ("οδος", "ΟΔΌΣ", True),
    ("東京", "私は東京に住む", True),
    ("東京", "京都の東", False),
    ("gpu", "这个ＧＰＵ很快", True),
    ("がっこう", "かっこう", False),
    ("서울", "서울에서", True),
    ("भारत", "भारतीय", False),
    ("👍", "good👍", True),
    ("?!", "what?!", False),
]


@pytest.mark.parametrize(("wanted", "text", "is_found"), CASES)
def test_a_search_finds_whole_words_and_phrases_in_any_script(wanted, text, is_found):
    assert Search(wanted).finds(text) is is_found


def test_a_phrase_lies_within_one_string_and_the_names_of_a_request_are_not_searched():
    request = json.dumps({"messages": ["one", "two"], "seed": 77}, separators=(",", ":"))
    text = searched_text(request, '{"ticket":12,"a":[true]}', "three")
    assert Search("one two three ticket 12").finds(text)
    assert not any(Search(each).finds(text) for each in ('"one two"', "seed", "77"))


def test_a_phrase_is_found_wherever_a_long_text_is_cut(monkeypatch):
    monkeypatch.setattr(words, "CHARACTERS_PER_PACE", 2)
    assert Search('"bébé two three"').finds("zero bébé . . . . two three")
