import pytest

from tokenspool.workers.outside.engines.split_characters import SplitCharacters

BIRD = "🦜".encode()
PIECES = [b"a", *(bytes([byte]) for byte in range(128, 256)), b" \xf0", BIRD[:2], BIRD[1:3]]
SPLIT = SplitCharacters(PIECES.__getitem__, len(PIECES))


def spellings(text, missing, last):
    return [[PIECES[t] for t in way] for way in SPLIT.spellings(text, missing, PIECES.index(last))]


def test_the_text_and_the_count_tell_which_tokens_were_left_out():
    assert spellings("é", 1, b"\xa9") == [[b"\xc3", b"\xa9"]]
    assert spellings("🦜", 3, BIRD[3:]) == [[bytes([byte]) for byte in BIRD]]
    assert spellings(" 🦜", 2, BIRD[3:]) == [[b" \xf0", BIRD[1:3], BIRD[3:]]]


def test_two_ways_to_split_a_character_are_both_found():
    assert spellings("🦜", 2, BIRD[3:]) == [
        [BIRD[:2], BIRD[2:3], BIRD[3:]],
        [BIRD[:1], BIRD[1:3], BIRD[3:]],
    ]


@pytest.mark.parametrize(
    ("text", "missing", "last"),
    [("\ufffd", 2, b"\xbd"), ("é", 2, b"\xa9"), ("é", 1, b"a"), ("éé", 3, b"\xa9")],
    ids=["no text", "too few bytes", "another ending", "a whole character would have been sent"],
)
def test_no_tokens_are_guessed(text, missing, last):
    assert spellings(text, missing, last) == []
