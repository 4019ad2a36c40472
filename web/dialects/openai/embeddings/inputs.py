"""Turning an embeddings request's inputs into token ids, within the limits."""

from collections.abc import Iterator, Sequence
from itertools import starmap, takewhile
from typing import Any

from tokenspool.web.http.request.errors import beyond_context, invalid
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.pooling import collect, encode_texts


def tokenize(
    model: ServedModel, inputs: Sequence[Any], may_cut: bool
) -> tuple[list[list[int]], int]:
    """Return the token ids of texts or of lists of ids, and how many of them were cut."""
    if isinstance(inputs[0], str):
        marks = model.tokenizer.encode("a").special_tokens_mask
        closing = len(list(takewhile(bool, reversed(marks))))  # the model's own, such as [SEP]
        lists = encode_texts(model, "input", inputs)
    else:
        closing, lists = 0, _check_ids(model, inputs)

    def fit(index: int, tokens: list[int]) -> tuple[list[int], bool]:
        param, room = f"input[{index}]", model.context_length
        if not tokens:
            raise invalid(param, f"{param} has no tokens.")
        if len(tokens) <= room:
            return tokens, False
        if not may_cut:
            cure = (
                'Split it, or set truncation to "auto" to embed its start. The operator can make'
                " that the default, with --truncation auto."
            )
            raise beyond_context(param, room, f"{param} has {len(tokens):,} tokens. {cure}")
        return tokens[: room - closing] + tokens[len(tokens) - closing :], True

    return collect("input", starmap(fit, enumerate(lists)))


def _check_ids(model: ServedModel, inputs: Sequence[list[int]]) -> Iterator[list[int]]:
    size = model.identity.vocabulary_size
    for index, tokens in enumerate(inputs):
        if max(tokens) >= size:
            raise invalid(
                f"input[{index}]",
                f"input[{index}]: token id {str(max(tokens))[:20]} is not from 0 to {size - 1}."
                " Send text, or ids of this model's tokenizer.",
            )
        yield tokens
