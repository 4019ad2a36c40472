"""Parsing a client's JSON in bounded time and memory: its values are counted before it is read."""

import codecs
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from pydantic_core import from_json

from tokenspool.tasks.pacing import pace, paced
from tokenspool.web.http.request.errors import ApiError, invalid

MAX_VALUES = 1_200_000
# A lower limit for the values that cost several times as much as a token id, and fields' names.
MAX_COSTLY_VALUES = 150_000
MAX_DEPTH = 64
# Arithmetic beyond 64 bits is slow. A longer number counts once for each 19 digits.
MAX_LONG_NUMBERS = 10_000
LONG_NUMBER = b"0" * 19
# JSON of this size is within the counts, and parses within a time slice or two.
PIECE_BYTES = 2**16
ITEMS_PER_PACE = 1024
AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)

# The names and indexes that lead to a value.
Place = tuple[str | int, ...]


def parse_json(raw: bytes | str, what: str = "The body") -> Any:
    """Parse JSON. Raise ValueError if it is none, and a 413 that names `what` if it is too much."""
    if len(raw) > PIECE_BYTES:
        raw = _as_utf8(raw)
        _check_counts([raw], what)
        value = from_json(raw)
        pace()
        return value
    # It is several times as fast as the standard parser, whose messages are the clearer ones.
    with suppress(ValueError, TypeError):
        return from_json(raw)
    try:
        return json.loads(raw)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def check_values(body: dict[str, Any]) -> None:
    """Refuse deep nesting, and the values that Python parses but JSON or UTF-8 cannot hold.

    Tool calls' arguments are JSON in strings, which is parsed later. So they are counted too.
    """
    arguments: list[str] = []
    _check(body, (), arguments)
    if sum(map(len, arguments)) > PIECE_BYTES:
        _check_counts(map(str.encode, arguments), "The JSON in the tool calls' arguments")


def _check(value: Any, place: Place, arguments: list[str]) -> None:
    kind = type(value)
    if kind is str:
        if not (value.isascii() or _is_unicode(value)):
            raise _fault(place, "it has a lone surrogate, which is not valid Unicode")
    elif kind is float:
        if not math.isfinite(value):
            raise _fault(place, f"{value} is not a finite number")
    elif kind is dict or kind is list:
        if len(place) > MAX_DEPTH:
            raise invalid(_path(place), f"The body is nested more than {MAX_DEPTH} levels deep.")
        for count, (name, item) in enumerate(value.items() if kind is dict else enumerate(value)):
            if not count % ITEMS_PER_PACE:
                pace()
            if type(name) is str and not name.isascii():
                _check(name, place or ("a field's name",), arguments)
            if type(item) is not int:
                _check(item, (*place, name), arguments)
            if name == "arguments" and type(item) is str:
                arguments.append(item)


def _path(place: Place) -> str:
    steps = (f"[{each}]" if isinstance(each, int) else f".{each[:200]}" for each in place)
    return "".join(steps).removeprefix(".")[:200]


def _fault(place: Place, what: str) -> ApiError:
    return invalid(_path(place), f"{_path(place)}: {what}.")


def _as_utf8(raw: bytes | str) -> bytes:
    if isinstance(raw, bytes):
        if (encoding := json.detect_encoding(raw)).startswith("utf-8"):
            return raw.removeprefix(codecs.BOM_UTF8)
        raw = raw.decode(encoding)
    return raw.encode()


def _check_counts(texts: Iterable[bytes], what: str) -> None:
    values = costly = long = 0
    for bare in paced(chain.from_iterable(map(_without_strings, texts))):
        values += sum(map(bare.count, (b",", b":", b"[", b"{")))
        costly += sum(map(bare.count, (b'"', b".", b"[", b"{", b"0e", b"0E")))
        long += bare.count(LONG_NUMBER)
        if values > MAX_VALUES:
            excess = f"over {MAX_VALUES:,} values"
        elif costly > MAX_COSTLY_VALUES:
            excess = f"over {MAX_COSTLY_VALUES:,} strings, fractions, arrays and objects"
        elif long > MAX_LONG_NUMBERS:
            excess = f"over {MAX_LONG_NUMBERS:,} numbers of 19 digits or more"
        else:
            continue
        raise ApiError(413, "body_too_large", f"{what} has {excess}.")


def _without_strings(raw: bytes) -> Iterator[bytes]:
    """Yield JSON in pieces, with one quote in place of each string and 0 for each digit."""
    is_inside, escape = False, b""
    for start in range(0, len(raw), PIECE_BYTES):
        piece = (escape + raw[start : start + PIECE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')
        outside = parts[is_inside::2]
        is_inside ^= len(parts) % 2 == 0
        opened = b'"' if is_inside and outside else b""
        yield b'"'.join(outside).translate(AS_ZEROS) + opened


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
