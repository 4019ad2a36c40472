"""Joining a query with each document, as the tokenizer would if it read the query every time."""

from collections.abc import Iterator, Sequence
from typing import Any

from tokenspool.tasks.jobs.spec import Pair
from tokenspool.web.http.request.errors import beyond_context
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.pooling import check_characters, encode_texts


class PairTemplate:
    """The model's own tokens around two texts, such as [CLS] query [SEP] document [SEP]."""

    def __init__(self, tokenizer: Any):
        sample = tokenizer.encode("a", "a")
        ids, is_own = sample.ids, [*sample.special_tokens_mask]
        size = is_own.count(0) // 2
        first = is_own.index(0)
        second = is_own.index(0, first + size)
        self._opening, self._middle = ids[:first], ids[first + size : second]
        self._closing = ids[second + size :]
        self.size = len(ids) - 2 * size
        # Some models give both texts the first type.
        types = sample.type_ids
        self._own_before_split = types.index(1) - size if 1 in types else None

    def join(self, query: list[int], document: list[int]) -> Pair:
        tokens = [*self._opening, *query, *self._middle, *document, *self._closing]
        before = self._own_before_split
        return Pair(tokens, len(tokens) if before is None else before + len(query))


def share_room(query: int, document: int, room: int) -> tuple[int, int]:
    """Return how many tokens of each text to keep. The longer one loses its end first."""
    shorter = min(query, document, room // 2)
    longer = min(max(query, document), room - shorter)
    return (longer, shorter) if query > document else (shorter, longer)


def tokenize_pairs(
    model: ServedModel, query: str, documents: Sequence[str], may_cut: bool, most: int | None
) -> Iterator[tuple[Pair, bool]]:
    """Yield each pair, and whether it was cut. A document keeps at `most` so many tokens."""
    check_characters(model, "query", query)
    [asked] = model.encode_all([query], add_special_tokens=False)
    template = PairTemplate(model.tokenizer)
    room = model.context_length - template.size
    for index, whole in enumerate(encode_texts(model, "documents", documents, False)):
        tokens = whole[:most]
        if (size := len(asked) + len(tokens)) > room and not (may_cut and room > 1):
            cure = 'Split it, or set truncation to "auto" to score its start.'
            cause = f"With the query, documents[{index}] has {size + template.size:,} tokens."
            raise beyond_context(f"documents[{index}]", model.context_length, f"{cause} {cure}")
        of_query, of_document = share_room(len(asked), len(tokens), room)
        is_cut = of_query + of_document < len(asked) + len(whole)
        yield template.join(asked[:of_query], tokens[:of_document]), is_cut
