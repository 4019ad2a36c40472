"""Finding the markup in a model's text, for the API's parser and a worker's stop strings alike."""

from typing import TypedDict

import regex

from tokenspool.tasks.jobs.view import ThinkingSyntax

# A noncharacter, which Unicode keeps for a program's own use.
SPELLED = "\ufdd2"


class Markup(TypedDict, total=False):
    """The part of a job's parser settings that tells its answer from the rest of its text."""

    thinking: ThinkingSyntax
    ignored: str
    lead: str
    marks: dict[str, str]


def search(pattern: str, text: str, is_last: bool) -> regex.Match[str] | None:
    """Find the pattern in the text, or, if more may come, the start of it at the text's end."""
    match = regex.search(pattern, text, regex.DOTALL, partial=not is_last) if pattern else None
    return match if match and match[0] else None


class Marks:
    """The tags that are special tokens, which have no text in a log.

    Only the token is the tag: where other tokens spell it, it stays text.
    """

    def __init__(self, spellings: dict[str, str]):
        self._spellings = spellings
        self._tags = tuple(spellings.values())
        self._longest = max(map(len, self._tags), default=0)
        self._tail = ""

    def restore(self, text: str, token_id: int | None) -> str:
        """Return a token's text as the patterns must see it."""
        mark = self._spellings.get(str(token_id), "")
        if self._tags:
            joined = self._tail + text
            text = "".join(
                SPELLED + character if joined.endswith(self._tags, 0, end) else character
                for end, character in enumerate(text, len(self._tail) + 1)
            )
            self._tail = "" if mark else joined[-self._longest :]
        return text + mark

    def remove(self, text: str) -> str:
        """Undo `restore` for text that is given out."""
        for tag in self._tags:
            text = text.replace(tag, "")
        return text.replace(SPELLED, "") if self._tags else text
