"""The events of a job's log, and how they are stored.

An entry of the log has the number of its last event, and one of three forms:

- One token is `[token_id, text, check]`. `check` is a CRC of all token ids so far, so two logs that
  agree on one event agree on all before it. If the job asked for log probabilities, a fourth item
  lists `[token_id, bytes, logprob]` for the token and then for its alternatives, with each byte as
  one Latin-1 character.
- Packed tokens are `[[check, token_id, ...], texts]`, with the check of the tokens before them.
  The texts are one string, with U+007F between them, or a list if one of them has that character.
  With log probabilities, they are a list of `[text, logprobs]`.
- The end is an object.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from tokenspool.tasks.redis.records import compact


class TokenLogprob(NamedTuple):
    """A token that was or might have been drawn. It may hold only part of a character."""

    token_id: int
    content: bytes
    logprob: float

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")


class Token(NamedTuple):
    id: int
    token_id: int
    text: str
    check: int
    logprobs: list[TokenLogprob] | None = None  # its own, then its alternatives'


class End(NamedTuple):
    id: int
    status: str
    finish_reason: str
    text: str
    usage: dict[str, int]
    error: dict[str, str] | None


Event = Token | End

_ID = struct.Struct("<I")
# It is rare in text, and one byte in JSON.
_BETWEEN_TEXTS = "\x7f"


def next_check(check: int, token_id: int) -> int:
    return zlib.crc32(_ID.pack(token_id), check)


def check_after(check: int, token_ids: Sequence[int]) -> int:
    return zlib.crc32(struct.pack(f"<{len(token_ids)}I", *token_ids), check)


def store_token(token_id: int, text: str, check: int, logprobs: Sequence[TokenLogprob] = ()) -> str:
    extra = f",{compact(store_logprobs(logprobs))}" if logprobs else ""
    return f"[{token_id},{compact(text)},{check}{extra}]"


def pack_tokens(
    check: int, token_ids: list[int], texts: list[str], logprobs: Sequence[Sequence[TokenLogprob]]
) -> str:
    """Store tokens as one entry. `logprobs` has a row for each, or none."""
    head, joined = [check, *token_ids], _BETWEEN_TEXTS.join(texts)
    if logprobs:
        scored = list(zip(texts, map(store_logprobs, logprobs), strict=True))
        return to_json((head, scored)).decode()
    return to_json((head, joined if joined.count(_BETWEEN_TEXTS) < len(texts) else texts)).decode()


def store_logprobs(logprobs: Sequence[TokenLogprob]) -> list[tuple[int, str, float]]:
    # Digits beyond float32's would only take up room.
    return [
        (each.token_id, each.content.decode("latin-1"), round(each.logprob, 7)) for each in logprobs
    ]


def load_logprobs(stored: list[Any]) -> list[TokenLogprob]:
    return [TokenLogprob(each[0], each[1].encode("latin-1"), each[2]) for each in stored]


def load_token_ids(entries: Iterable[str]) -> list[int]:
    """Read only the token ids of some entries."""
    token_ids: list[int] = []
    for stored in json.loads(f"[{','.join(entries)}]"):
        if isinstance(stored, list):
            token_ids += stored[:1] if len(stored) > 2 else stored[0][1:]
    return token_ids


def load_entry(number: int, stored: Any) -> Sequence[Event]:
    """Read an entry's events."""
    if isinstance(stored, dict):
        return [End(number, *(stored[name] for name in End._fields[1:]))]
    if len(stored) > 2:
        logprobs = load_logprobs(stored[3]) if len(stored) > 3 else None
        return [Token(number, stored[0], stored[1], stored[2], logprobs)]
    (check, *token_ids), texts = stored
    if isinstance(texts, str):
        texts = texts.split(_BETWEEN_TEXTS)
    number -= len(texts)
    tokens = []
    for token_id, text in zip(token_ids, texts, strict=True):
        number, check, logprobs = number + 1, zlib.crc32(_ID.pack(token_id), check), None
        if not isinstance(text, str):
            text, logprobs = text[0], load_logprobs(text[1])
        # Token's own constructor would take as long as all the rest.
        tokens.append(tuple.__new__(Token, (number, token_id, text, check, logprobs)))
    return tokens
