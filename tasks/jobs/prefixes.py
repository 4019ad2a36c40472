"""A few hashes of a prompt's prefixes, by which the store finds the worker that has it cached."""

import hashlib
from array import array

from tokenspool.tasks.jobs.spec import JobSpec

SHORTEST = 32


def prefix_lengths(tokens: int) -> list[int]:
    """Choose lengths at doubling distances from a prompt's start, and from its end.

    For 1,000 tokens they are 32, 64, 128, 256, 512, 768, 896, 960 and 992. Those near the end tell
    conversations apart, however long the system prompt that they share. They are multiples of
    powers of two, so that a conversation's next turn chooses some of the same.
    """
    lengths, step = set(), SHORTEST
    while step <= tokens:
        last = tokens - tokens % step
        lengths |= {step, max(step, last - step), last}
        step *= 2
    return sorted(lengths)


def hash_prefixes(spec: JobSpec) -> str:
    """Return `LENGTH:HASH` for each length, the longest first. The key's scope salts them."""
    if spec.kind != "generate" or len(spec.prompt) < SHORTEST:
        return ""
    digest, tokens = hashlib.sha256(f"{spec.cache_scope}\0".encode()), array("I", spec.prompt)
    hashes, done = [], 0
    for length in prefix_lengths(len(tokens)):
        digest.update(tokens[done:length])
        hashes.append(f"{length}:{digest.hexdigest()[:12]}")
        done = length
    return " ".join(reversed(hashes))
