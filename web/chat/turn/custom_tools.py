"""OpenAI's custom tools, whose input is free text. A model sees a function with one string."""

import json
import re
from collections.abc import Iterator

from tokenspool.web.chat.turn.calls import Piece

INPUT = "input"
HEAD = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
# The characters of a JSON string that are whole. Half of a surrogate pair waits for the other.
WHOLE = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4})'
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))*+"
)
LONGEST_ESCAPE = 12


class CustomInputs:
    """Replaces the arguments of each call to a custom tool by the string in them, as it comes."""

    def __init__(self, names: list[str]):
        self._names = names
        self._state = "other"  # or "head", "string", "after"
        self._rest = ""

    def read(self, pieces: list[Piece], is_last: bool) -> list[Piece]:
        return [piece for piece in self._read(pieces, is_last) if piece != ("arguments", "")]

    def _read(self, pieces: list[Piece], is_last: bool) -> Iterator[Piece]:
        for piece in pieces:
            if piece.kind == "arguments" and self._state != "other":
                self._rest += piece.text
                yield Piece("arguments", self._string(is_over=False))
                continue
            yield Piece("arguments", self._end())
            if piece.kind == "call" and piece.text in self._names:
                self._state = "head"
            yield piece
        if is_last:
            yield Piece("arguments", self._end())

    def _string(self, is_over: bool) -> str:
        if self._state == "head" and (head := HEAD.match(self._rest)):
            self._state, self._rest = "string", self._rest[head.end() :]
        text = ""
        while self._state == "string" and (whole := WHOLE.match(self._rest)):
            text += json.loads(f'"{whole[0]}"', strict=False)
            self._rest = self._rest[whole.end() :]
            if self._rest.startswith('"'):
                self._state = "after"
            elif self._rest and (is_over or len(self._rest) >= LONGEST_ESCAPE):
                # A backslash that escapes nothing, as in a pattern, stays as it was written.
                text, self._rest = text + self._rest[0], self._rest[1:]
            else:
                break
        return text

    def _end(self) -> str:
        """End a call. If its one string has another name, it is still the input."""
        text = _only_string(self._rest) if self._state == "head" else self._string(is_over=True)
        self._state, self._rest = "other", ""
        return text


def _only_string(arguments: str) -> str:
    try:
        [value] = json.loads(arguments).values()
        value.encode()
    except (ValueError, AttributeError, RecursionError):
        return arguments
    return str(value)
