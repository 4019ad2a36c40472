"""Keeping Python's full garbage collections from stalling the open streams."""

import gc

YOUNG, MIDDLE, USUAL_FULL = gc.get_threshold()
READERS_A_COLLECTION = 10


def space_collections(readers: int) -> None:
    """A full one walks every stream's objects, which takes 0.3 s for 5,000, and finds few to free.

    So it waits for a number of younger collections that grows with the streams. The garbage that
    can gather meanwhile stays in proportion to their own memory.
    """
    gc.set_threshold(YOUNG, MIDDLE, max(USUAL_FULL, readers // READERS_A_COLLECTION))
