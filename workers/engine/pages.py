"""Which pages of the KV pool are in use, and which still hold a prefix worth reusing."""

from collections import OrderedDict
from collections.abc import Iterable


class Pages:
    def __init__(self, count: int):
        self.count = count
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        # Unused pages that hold a known prefix, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages that hold the longest known prefix."""
        found = []
        for prefix in hashes:
            if prefix not in self._by_hash:
                break
            found.append(self._by_hash[prefix])
        return found

    def idle_among(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(page)]
        self._users[page] = 1
        return page

    def remember(self, page: int, prefix: bytes) -> None:
        """Offer a full, computed page to later sequences."""
        if prefix not in self._by_hash:
            self._by_hash[prefix] = page
            self._hash_of[page] = prefix

    def give_back(self, pages: list[int]) -> None:
        # The last page goes first, since it is useless without those before it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
