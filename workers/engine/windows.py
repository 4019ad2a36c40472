"""The pages of layers with a sliding window, which a sequence gives back as it passes them."""

from array import array

from tokenspool.workers.engine.pages import PAGE_TOKENS, PagePool, pages_for, pages_for_window
from tokenspool.workers.engine.sequence import Sequence

# Stands in a page table for a page before the window, so that positions still index the table.
PASSED = 0


class WindowPool:
    def __init__(self, count: int, window: int):
        """Manage `count` pages for layers that see at most `window` tokens."""
        if count < pages_for_window(window):
            raise ValueError(f"{count} pages cannot hold a window of {window} tokens")
        self.pages = PagePool(count)
        self._window = window

    def match_prefix(self, hashes: list[bytes]) -> tuple[int, list[int]]:
        """Find the longest prefix whose last window is cached.

        Return its length in pages, and the pages of that window.
        """
        length = len(hashes)
        found: list[int] = []
        for index in reversed(range(length)):
            if index < self._first_seen(length * PAGE_TOKENS):
                break
            if (page := self.pages.find(hashes[index])) is None:
                length, found = index, []
            else:
                found.append(page)
        return length, found[::-1]

    def needed(self, sequence: Sequence, length: int, found: list[int], chunk: int) -> int:
        """Count the free pages that admission takes: for a window, and a `chunk` beyond it.

        With the window alone, a long prompt would crawl on at a page a step.
        """
        most = min(self.pages.count, pages_for_window(self._window) + pages_for(chunk))
        return min(pages_for(len(sequence.tokens)) - length, most - len(found))

    def admit(self, sequence: Sequence, length: int, found: list[int]) -> None:
        """Give a sequence the window that `match_prefix` found, and pages to fill a whole one."""
        sequence.pages_passed = passed = length - len(found)
        self.pages.share(found)
        held = min(pages_for(len(sequence.tokens)) - passed, pages_for_window(self._window))
        fresh = [self.pages.allocate() for _ in range(len(found), held)]
        sequence.window_pages = array("i", [PASSED] * passed + found + fresh)

    def extend(self, sequence: Sequence, count: int) -> int:
        """Take free pages for the next `count` tokens. Return how many of them have a page."""
        table = sequence.window_pages
        while len(table) * PAGE_TOKENS < sequence.computed + count and self.pages.free:
            table.append(self.pages.allocate())
        return min(count, len(table) * PAGE_TOKENS - sequence.computed)

    def slide(self, sequence: Sequence, filled: range) -> None:
        """Cache the pages that a step has filled, and give back those that the window has left."""
        table = sequence.window_pages
        for index in filled:
            self.pages.cache(table[index], sequence.page_hashes()[index])
        # The earliest goes first, and so is the first to be evicted.
        for index in range(sequence.pages_passed, self._first_seen(sequence.computed)):
            self.pages.release([table[index]])
            table[index], sequence.pages_passed = PASSED, index + 1

    def clear(self, sequence: Sequence) -> None:
        self.pages.release(sequence.window_pages[sequence.pages_passed :])
        sequence.window_pages, sequence.pages_passed = array("i"), 0

    def _first_seen(self, position: int) -> int:
        """Return the index of the first page that the token at `position` sees."""
        return max(0, position + 1 - self._window) // PAGE_TOKENS
