"""A sequence: N known tokens, of which the first M are computed into pages."""

import hashlib
from array import array
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from tokenspool.workers.engine.pages import PAGE_TOKENS

if TYPE_CHECKING:
    from tokenspool.workers.engine.vision.prompt import PromptImages


class Sequence:
    def __init__(self, key: Hashable, tokens: Iterable[int], priority: int = 0, scope: str = ""):
        self.key = key
        self.tokens = list(tokens)
        self.priority = priority  # lower runs first
        self.scope = scope
        self.computed = 0
        self.pages = array("i")  # An array goes into a batch as one copy.
        # The same for windowed layers. The first `pages_passed` are given back, and never read.
        self.window_pages = array("i")
        self.pages_passed = 0
        # How many tokens the prefix cache supplied when the sequence was first admitted.
        self.cached: int | None = None
        self.pages_seen = 0  # While it waits: how many of its pages were seen in the cache.
        self.waited = 0  # steps that gave its key nothing, since its last turn
        self.turn_ends = 0  # Until it has this many tokens, no other key takes its pages.
        # Positions in the prompt whose logits are still owed, for its log probabilities.
        self.unscored = range(0)
        self.images: PromptImages | None = None
        self._hashes: list[bytes] = []
        # `person` keeps a chosen scope from hashing like a page of another.
        named = scope.encode(errors="surrogatepass")
        self._salt = hashlib.blake2b(named, digest_size=16, person=b"scope").digest()

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def has_turn(self) -> bool:
        return len(self.tokens) < self.turn_ends

    def scored_by(self, count: int) -> range:
        """Return the unscored prompt positions among the next `count` to be computed."""
        return self.unscored[: max(0, self.computed + count - self.unscored.start)]

    def page_hashes(self) -> list[bytes]:
        """Hash each full page, together with the scope and all the tokens and images before it."""
        known = len(self.tokens) - (self.tokens[-1:] < [0])  # A placeholder is not known yet.
        for page in range(len(self._hashes), known // PAGE_TOKENS):
            tokens = array("i", self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
            before = self._hashes[-1] if page else self._salt
            content = before + tokens.tobytes() + (self.images.mark(page) if self.images else b"")
            self._hashes.append(hashlib.blake2b(content, digest_size=16).digest())
        return self._hashes
