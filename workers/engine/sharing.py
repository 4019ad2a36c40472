"""The rule by which API keys share the KV pool: who is admitted next, and who gives pages back.

A sequence's scope is its key. Of the most urgent, the key that holds least goes next. A key above
its share gives back, and a key that gets nothing has a turn after a wait.
"""

from collections import Counter
from collections.abc import Iterable

from tokenspool.workers.engine.pages import pages_for
from tokenspool.workers.engine.sequence import Sequence

# So many steps that give a key nothing earn it a turn, which lasts for at least so many tokens.
TURN = 128
# A turn is a token longer for each so many that it begins by computing, so that it repays them.
COMPUTED_PER_TURN_TOKEN = 4


def is_due(sequence: Sequence) -> bool:
    return sequence.waited >= TURN


def begin_turn(sequence: Sequence) -> None:
    length = TURN + sequence.uncomputed // COMPUTED_PER_TURN_TOKEN
    sequence.waited, sequence.turn_ends = 0, len(sequence.tokens) + length


def in_asking_order(askers: Iterable[Sequence], sequences: list[Sequence]) -> list[Sequence]:
    """Sort by who has waited longest for a turn, then by priority, then by who would hold least."""
    held, _ = _holdings(sequences)

    def rank(asker: Sequence) -> tuple[int, int, int]:
        return -asker.waited * is_due(asker), asker.priority, held[asker.scope] + _size(asker)

    return sorted(askers, key=rank)


def in_giving_order(sequences: list[Sequence]) -> dict[Sequence, int]:
    """List those with pages: the least urgent first, and the youngest of the key that holds most.

    Each comes with the pages that its key holds in it and in its older sequences.
    """
    _, held_with = _holdings(sequences)
    keepers = sorted(held_with, key=lambda s: (not s.has_turn, s.priority, held_with[s]))
    return {each: held_with[each] for each in reversed(keepers)}


def owing(asker: Sequence, sequences: list[Sequence], takes_turn: bool) -> list[Sequence]:
    """List those that owe their pages to a sequence which finds no room, in the order of giving."""
    own = sum(len(each.pages) for each in sequences if each.scope == asker.scope)
    # Only a new job may leave another key with less than it gets, so two cannot swap for ever.
    is_newcomer = not own and asker.cached is None

    def owes(giver: Sequence, held: int) -> bool:
        if giver.scope == asker.scope:
            return giver.priority > asker.priority
        if giver.has_turn or takes_turn:
            return not giver.has_turn
        if giver.priority != asker.priority:
            return giver.priority > asker.priority
        return (held if is_newcomer else held - len(giver.pages)) >= own + _size(asker)

    return [giver for giver, held in in_giving_order(sequences).items() if owes(giver, held)]


def _size(sequence: Sequence) -> int:
    return pages_for(len(sequence.tokens))


def _holdings(sequences: list[Sequence]) -> tuple[Counter[str], dict[Sequence, int]]:
    """Count each key's pages, and how far that count has come at each sequence with pages."""
    held, held_with = Counter[str](), {}
    for each in sequences:
        if each.pages:
            held_with[each] = held[each.scope] = held[each.scope] + len(each.pages)
    return held, held_with
