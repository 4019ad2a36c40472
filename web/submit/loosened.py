"""The header that names the keywords of a schema which its grammar does not enforce."""

from tokenspool.tasks.grammars.notes import GrammarNotes

LOOSENED_HEADER = "X-Schema-Loosened"
# A header that is too long makes nginx answer 502.
MAX_HEADER_CHARACTERS = 1000


def loosened_header(grammar: str | None) -> dict[str, str]:
    """Return the header that names what a grammar leaves out, if it leaves anything out."""
    places = GrammarNotes.of(grammar).loosened
    shown: list[str] = []
    room = MAX_HEADER_CHARACTERS
    for place in places:
        if (room := room - len(place) - 2) < 0:
            shown.append(f"and {len(places) - len(shown)} more")
            break
        shown.append(place)
    return {LOOSENED_HEADER: ", ".join(shown)} if shown else {}
