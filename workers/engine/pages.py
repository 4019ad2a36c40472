"""Which pages of the KV pool are in use, and which still hold a prefix worth reusing."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pages_for_window(window: int) -> int:
    """Return the most pages that a window touches, wherever in a page it ends."""
    return pages_for(window - 1) + 1


class PagePool:
    def __init__(self, count: int):
        self.count = count
        self._ref_counts = [0] * count
        self._empty = list(reversed(range(count)))
        # Unused pages that hold a known prefix, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def match_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages that hold the longest cached prefix."""
        found = []
        for prefix in hashes:
            if prefix not in self._by_hash:
                break
            found.append(self._by_hash[prefix])
        return found

    def find(self, prefix: bytes) -> int | None:
        return self._by_hash.get(prefix)

    def room_beside(self, kept: list[int], released: Iterable[Sequence[int]] = ()) -> int:
        """Count the pages that would be free with `kept` in use, after these were released."""
        dropped = Counter(chain.from_iterable(released))
        freed = {page for page, count in dropped.items() if count == self._ref_counts[page]}
        return self.free + len(freed) - sum(p in freed or p in self._evictable for p in kept)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._ref_counts[page] += 1

    def allocate(self) -> int:
        """Take an empty page, or else evict the least recently used prefix."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hash_of.pop(page)]
        self._ref_counts[page] = 1
        return page

    def cache(self, page: int, prefix: bytes) -> None:
        """Offer a full, computed page to later sequences."""
        if prefix not in self._by_hash:
            self._by_hash[prefix] = page
            self._hash_of[page] = prefix

    def release(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page. An unused page stays cached until it is evicted."""
        # The last page goes first, since it is useless without those before it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._empty.append(page)
