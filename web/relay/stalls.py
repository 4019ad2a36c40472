"""Keeping full garbage collections from stalling the open streams."""

import gc

# More than a few hundred open requests hold. With Python's 700, they are walked again and again.
YOUNG = 20_000
_, MIDDLE, DEFAULT_FULL = gc.get_threshold()
READERS_PER_COLLECTION = 10


def space_collections(readers: int) -> None:
    """Make full garbage collections rarer as the number of readers grows.

    A full one walks every stream's objects, which takes 0.3 s for 5,000, and finds few to free. The
    garbage that can gather meanwhile stays in proportion to the streams' own memory.
    """
    gc.set_threshold(YOUNG, MIDDLE, max(DEFAULT_FULL, readers // READERS_PER_COLLECTION))
