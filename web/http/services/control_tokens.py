"""Keeping text that spells a control token, such as `<|im_end|>`, from becoming that token.

Such text is marked before the chat template sees it. The template's own tokens have no mark.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenspool.tasks.pacing import pace, paced

# It passes through `tojson` and `trim` unchanged, and no client can know it.
MARK = f"z{secrets.token_hex(6)}z"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
WINDOW = 2**17


class ControlTokens:
    """A model's special tokens, and the other added tokens that its template writes."""

    def __init__(self, tokenizer: Any, template: str, of_images: Collection[str] = ()):
        """The tokens `of_images` count as special, though a tokenizer may not call them so."""
        self._tokenizer = tokenizer
        self.added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        named = {n for n, t in self.added.items() if t.special or t.content in of_images}
        self._ids = {
            token.content: number
            for number, token in self.added.items()
            if len(token.content.strip()) > 1 and (number in named or token.content in template)
        }
        self._longest = max(map(len, self._ids), default=0)
        special = [text for text, number in self._ids.items() if number in named]
        self._any, self._special = (re.compile(_any_of(each)) for each in (self._ids, special))

    def as_text(self, value: Any, only_special: bool = False) -> Any:
        """Copy JSON data, with a mark inside each control token that its strings spell."""
        pace()
        if isinstance(value, str) and len(value) < WINDOW and not self._any.search(value):
            return value
        if isinstance(value, dict):
            return {self.as_text(k): self.as_text(v, only_special) for k, v in value.items()}
        if isinstance(value, list):
            return [self.as_text(each, only_special) for each in value]
        if not isinstance(value, str):
            return value
        pattern, parts, done = self._special if only_special else self._any, [], 0
        # Spellings may overlap, so each search begins inside the last match.
        while match := self._search(pattern, value, done):
            parts.append(value[done : match.start() + 1])
            done = match.start() + 1
        return MARK.join([*parts, value[done:]])

    def _search(self, pattern: re.Pattern[str], text: str, start: int) -> re.Match[str] | None:
        """Find the first match, a window at a time, since no stream runs during a search."""
        for at in paced(range(start, len(text), WINDOW)):
            match = pattern.search(text, at, at + WINDOW + self._longest)
            if match and match.start() < at + WINDOW:
                return match
        return None

    def encode(self, text: str) -> list[int]:
        """Encode a rendered chat, in which only the unmarked control tokens are tokens."""
        tokenizer, prefix, original = self._renamed
        renamed = self._any.sub(lambda match: f"{prefix}{self._ids[match[0]]};", text)
        [encoding] = tokenizer.encode_batch_fast(
            [renamed.replace(MARK, "")], add_special_tokens=False
        )
        ids = []
        for number in encoding.ids:
            if number in original:
                ids.append(original[number])
            else:
                ids += self._spelled.get(number, [number])
        return ids

    @cached_property
    def _renamed(self) -> tuple[Any, str, dict[int, int]]:
        """Make a tokenizer that knows the control tokens by secret names, and map its ids back.

        It shares the vocabulary. Encoding the marked parts alone would change their neighbours.
        """
        tokenizer: Any = Tokenizer(self._tokenizer.model)
        tokenizer.normalizer = self._tokenizer.normalizer
        tokenizer.pre_tokenizer = self._tokenizer.pre_tokenizer
        prefix, tokens = f"<{secrets.token_hex(8)}:", {}
        for number, token in self.added.items():
            name = f"{prefix}{number};" if token.content in self._ids else token.content
            flags = {flag: getattr(token, flag) for flag in FLAGS}
            tokens[number] = AddedToken(name, **flags)
        tokenizer.add_tokens(list(tokens.values()))
        return tokenizer, prefix, {tokenizer.token_to_id(t.content): n for n, t in tokens.items()}

    @cached_property
    def _spelled(self) -> dict[int, list[int]]:
        """Spell the control tokens that the vocabulary alone would make of their text."""
        tokenize = self._tokenizer.model.tokenize
        unknown = {token.id for token in tokenize("\U0010fffe")}
        return {
            number: [token.id for character in text for token in tokenize(character)]
            for text, number in self._ids.items()
            if number not in unknown and [token.id for token in tokenize(text)] == [number]
        }


def _any_of(texts: Iterable[str]) -> str:
    """Make a pattern for the longest of the texts. It is a trie, since there may be thousands."""
    ordered = sorted(texts)
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    branches = [
        re.escape(first) + _any_of(text[1:] for text in group) if first else ""
        for first, group in groupby(ordered, lambda text: text[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})" if branches[1:] else branches[0]
