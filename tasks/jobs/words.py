"""What a search takes for a word or a phrase, wherever a job is kept.

A word is a run of letters and digits, with any underscores inside it. Case and accents do not
count. In a script that puts no space between words, each character is one, and so is an emoji.
"""

import json
import re
import unicodedata
from collections.abc import Iterator

import regex

from tokenspool.tasks.pacing import pace

# Of each of a job's request, metadata and text.
MAX_SEARCHED_CHARACTERS = 2**20
CHARACTERS_PER_PACE = 2**14
# It stands between two strings as a word that no search has, so no phrase reaches across.
BETWEEN = "\x00"

_SINGLE = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{So}]"
_RUN = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_SINGLE}]+"
_WORD = regex.compile(rf"(?V1){_RUN}(?:_+{_RUN})*|[{_SINGLE}--\p{{P}}]|\x00")
_ASCII_WORD = re.compile(r"[a-z0-9]+(?:_+[a-z0-9]+)*|\x00")
# Accents, the optional vowel signs of Hebrew and Arabic, and the variation selectors.
_IGNORED = re.compile("[\u0300-\u036f\u05b0-\u05bd\u05c1\u05c2\u064b-\u0652\ufe00-\ufe0f]")
_PAUSE = re.compile("[\\s,.\x00\u3001\u3002\uff0c]|$")
_QUOTES = re.compile('["\u201c\u201d\u201e]')
_JSON_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+")(:?)')
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^,:{}\[\]]+')


class Search:
    def __init__(self, wanted: str):
        """Read words, and phrases in quotes. Words with no space between them are a phrase too."""
        parts = _QUOTES.split(wanted.replace(BETWEEN, " "))
        pieces = [*" ".join(parts[::2]).split(), *parts[1::2]]
        self.phrases = [words for each in pieces if (words := _words(_folded(each)))]

    def finds(self, text: str) -> bool:
        """Tell whether a text has every phrase. A search with no word in it finds nothing."""
        pieces = list(_folded_pieces(text))
        # Most texts fail this test, which is far quicker than finding their words.
        whole = "".join(pieces)
        if not self.phrases or not all(word in whole for each in self.phrases for word in each):
            return False
        spaced = " ".join(["", *filter(None, (" ".join(_words(each)) for each in pieces)), ""])
        return all(f" {' '.join(each)} " in spaced for each in self.phrases)


def searched_text(request: str, metadata: str, text: str) -> str:
    """Join what is searched of a job, whose request and metadata are given as compact JSON."""
    pace()
    # The request's values only, or "seed" would find every job.
    asked = [each for each, is_name in _JSON_STRING.findall(request) if not is_name]
    noted = [each if each[0] == '"' else f'"{each}"' for each in _JSON_VALUE.findall(metadata)]
    parts = (BETWEEN.join(json.loads(f"[{','.join(each)}]")) for each in (asked, noted))
    return BETWEEN.join(each[:MAX_SEARCHED_CHARACTERS] for each in (*parts, text))


def words_of(text: str) -> Iterator[list[str]]:
    """Yield a text's words, a few thousand at a time."""
    return map(_words, _folded_pieces(text))


def _folded_pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        pause = _PAUSE.search(text, start + CHARACTERS_PER_PACE)
        end = pause.end() if pause else len(text)
        yield _folded(text[start:end])
        start = end


def _folded(text: str) -> str:
    pace()
    if text.isascii():
        return text.lower()
    bare = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare)


def _words(folded: str) -> list[str]:
    pace()
    return _ASCII_WORD.findall(folded) if folded.isascii() else _WORD.findall(folded)
