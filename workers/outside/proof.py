"""Proving that an engine and a tokenizer mean the same by each token id.

Only ids cross the wire, so how either side would split a text does not matter.
"""

import re

from tokenizers import Tokenizer

from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.workers.outside.engines.interface import OutsideEngine
from tokenspool.workers.outside.engines.split_characters import is_text
from tokenspool.workers.outside.errors import EngineError, OverloadedError, UnreachableError

TOKENS_PER_CALL = 4096
# Tokens that hold part of a character can be compared only within a text.
SPLIT_CHARACTERS = "naïve Ελληνικά кириллица עברית हिन्दी 漢字 한국어 🦜🧶"
# Decoders differ in the spaces that they tidy away, and in WordPiece's mark for a word's rest.
SPACES = re.compile(r"[\s▁#]")


async def find_mismatch(
    engine: OutsideEngine,
    tokenizer: Tokenizer,
    token_bytes: TokenBytes,
    size: int,
    engines_size: int | None,
) -> str | None:
    """Have the engine read out the whole vocabulary, and describe the first difference."""
    added = tokenizer.get_added_tokens_decoder()

    async def compare(tokens: list[int], may_split: bool = True) -> str | None:
        ours = b"".join(map(token_bytes, tokens)).decode(errors="replace")
        try:
            theirs = await engine.detokenize(tokens)
        except (OverloadedError, UnreachableError):
            raise
        except EngineError as error:
            await engine.status()  # An engine that is down has shown no mismatch.
            theirs, refusal = None, error
        if theirs is not None and SPACES.sub("", theirs) == SPACES.sub("", ours):
            return None
        if may_split and (half := len(tokens) // 2):
            return await compare(tokens[:half]) or await compare(tokens[half:])
        if theirs == "" and tokens[0] in added:
            return None  # An engine may show no text for a control token.
        which = f"token {tokens[0]} is" if may_split else "the tokens of a sample are"
        there = f"unknown there ({refusal})" if theirs is None else f"{theirs!r} there"
        return f"{which} {ours!r} here and {there}"

    known = [token for token in range(size) if tokenizer.id_to_token(token) is not None]
    if engines_size is not None and engines_size <= known[-1]:
        return f"there are {known[-1] + 1:,} tokens here and {engines_size:,} there"
    whole = [token for token in known if is_text(token_bytes(token))]
    for start in range(0, len(whole), TOKENS_PER_CALL):
        if mismatch := await compare(whole[start : start + TOKENS_PER_CALL]):
            return mismatch
    sample = tokenizer.encode(SPLIT_CHARACTERS, add_special_tokens=False).ids
    sample = [token for token in sample if token not in added]
    return await compare(sample, may_split=False) if sample else None
