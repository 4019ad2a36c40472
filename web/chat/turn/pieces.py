"""The parts that a model's output is split into, and finding the markup between them."""

from typing import Literal, NamedTuple

import regex


class Piece(NamedTuple):
    """A part of the output. A `call` is a function's name, and its `arguments` follow it."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


def match_start(pattern: str, text: str) -> regex.Match[str] | None:
    """Match the pattern at the text's start. The match is `partial` if the text ends within it."""
    return regex.match(pattern, text, regex.DOTALL, partial=True) if pattern else None


def may_grow(match: regex.Match[str], is_last: bool) -> bool:
    """Tell whether more text could change a match: it is partial, or may end within a name."""
    is_at_end = match.end() == len(match.string)
    return match.partial or (is_at_end and not is_last and "name" in match.re.groupindex)
