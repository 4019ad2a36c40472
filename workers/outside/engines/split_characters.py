"""Finding which tokens spelt a text, where all but the last ended inside a character."""

from collections.abc import Callable, Iterator
from itertools import islice

# The search grows exponentially with the number of missing tokens.
MAX_MISSING_TOKENS = 12


class SplitCharacters:
    def __init__(self, token_bytes: Callable[[int], bytes], vocabulary_size: int):
        self._token_bytes = token_bytes
        pieces = [token_bytes(token) for token in range(vocabulary_size)]
        self._partial = {piece: t for t, piece in enumerate(pieces) if not is_text(piece)}
        self._longest = max(map(len, self._partial), default=0)
        # Any token that is whole by itself.
        self.whole_token = next(t for t, piece in enumerate(pieces) if piece.isalpha())

    def token_of(self, byte: int) -> int | None:
        """Return the token of one byte of a longer character."""
        return self._partial.get(bytes([byte]))

    def spellings(self, text: str, missing: int, last: int) -> list[list[int]]:
        """Return up to two ways for `missing` tokens and then `last` to make the text."""
        whole, ending = text.encode(), self._token_bytes(last)
        # A replacement character may stand for any bytes that were no text.
        if "\ufffd" in text or missing > MAX_MISSING_TOKENS or not whole.endswith(ending):
            return []
        ways = self._spell(whole[: len(whole) - len(ending)], 0, missing)
        return [[*way, last] for way in islice(ways, 2)]

    def _spell(self, content: bytes, start: int, count: int) -> Iterator[list[int]]:
        if not count and start == len(content):
            yield []
        for end in range(min(len(content), start + self._longest), start, -1) if count else ():
            token = self._partial.get(content[start:end])
            if token is not None and not is_text(content[:end]):
                yield from ([token, *rest] for rest in self._spell(content, end, count - 1))


def is_text(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True
