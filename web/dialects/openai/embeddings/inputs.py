"""Turning an embeddings request's inputs into token ids, within the limits."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from tokenspool.tasks.pacing import paced
from tokenspool.web.http.request.errors import beyond_context, invalid
from tokenspool.web.http.services.models import ServedModel

MAX_TOKENS_PER_REQUEST = 2**20
MAX_CHARACTERS_PER_INPUT = 1_000_000
# Texts are tokenized in groups, so that a request beyond the limit is refused early.
CHARACTERS_PER_GROUP = 2**17


def tokenize(
    model: ServedModel, inputs: Sequence[Any], may_cut: bool
) -> tuple[list[list[int]], int]:
    """Return the token ids of texts or of lists of ids, and how many of them were cut."""
    split = _split_texts if isinstance(inputs[0], str) else _check_ids
    kept, total, cut, room = [], 0, 0, model.context_length
    for index, (tokens, closing) in enumerate(paced(split(model, inputs))):
        if not tokens:
            raise invalid(f"input[{index}]", f"input[{index}] has no tokens.")
        if len(tokens) > room:
            if not may_cut:
                cure = 'Split it, or set truncation to "auto" to embed its start.'
                cause = f"input[{index}] has {len(tokens):,} tokens. {cure}"
                raise beyond_context(f"input[{index}]", room, cause)
            tokens, cut = tokens[: room - closing] + tokens[len(tokens) - closing :], cut + 1
        if (total := total + len(tokens)) > MAX_TOKENS_PER_REQUEST:
            message = f"The inputs have over {MAX_TOKENS_PER_REQUEST:,} tokens. Send fewer at once."
            raise invalid("input", message, "max_tokens_per_request")
        kept.append(tokens)
    return kept, cut


def _split_texts(model: ServedModel, texts: Sequence[str]) -> Iterator[tuple[list[int], int]]:
    """Yield each text's tokens, and how many of the last are the model's own, such as [SEP]."""
    marks = model.tokenizer.encode("a").special_tokens_mask
    closing = len(list(takewhile(bool, reversed(marks))))
    group, size = [], 0
    for index, text in enumerate(texts):
        if len(text) > MAX_CHARACTERS_PER_INPUT:
            limit = f"the limit is {MAX_CHARACTERS_PER_INPUT:,}"
            cause = f"input[{index}] has {len(text):,} characters, and {limit}."
            raise beyond_context(f"input[{index}]", model.context_length, cause)
        group.append(text)
        if (size := size + len(text)) >= CHARACTERS_PER_GROUP or index + 1 == len(texts):
            yield from ((tokens, closing) for tokens in model.encode_all(group))
            group, size = [], 0


def _check_ids(model: ServedModel, inputs: Sequence[list[int]]) -> Iterator[tuple[list[int], int]]:
    size = model.identity.vocabulary_size
    for index, tokens in enumerate(inputs):
        if max(tokens) >= size:
            raise invalid(
                f"input[{index}]",
                f"input[{index}]: token id {str(max(tokens))[:20]} is not from 0 to {size - 1}."
                " Send text, or ids of this model's tokenizer.",
            )
        yield tokens, 0
