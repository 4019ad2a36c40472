"""Parsing a client's JSON in bounded time and memory: its values are counted before it is read."""

import codecs
import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pydantic_core import from_json

from tokenspool.tasks.pacing import pace, paced
from tokenspool.web.http.request.errors import ApiError, invalid

MAX_VALUES = 1_200_000
# Of the values that cost several times as much as a token id. Fields' names count too.
MAX_COSTLY_VALUES = 150_000
MAX_DEPTH = 64
# Arithmetic beyond 64 bits is slow. A longer number counts once for each 19 digits.
MAX_LONG_NUMBERS = 10_000
LONG_NUMBER = b"0" * 19
# JSON of this size is within the counts, and parses within a time slice or two.
PIECE_BYTES = 2**16
IDS_PER_CHECK = 4096
AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def parse_json(raw: bytes | str, what: str = "The body") -> Any:
    """Parse JSON. Raise ValueError if it is none, and a 413 that names `what` if it is too much."""
    if len(raw) > PIECE_BYTES:
        raw = _as_utf8(raw)
        _check_counts([raw], what)
        # It is several times as fast as the standard parser, whose messages are the clearer ones.
        value = from_json(raw)
        pace()
        return value
    try:
        return json.loads(raw)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def check_values(body: dict[str, Any]) -> None:
    """Refuse deep nesting, and the values that Python parses but JSON or UTF-8 cannot hold.

    Tool calls' arguments are JSON in strings, which is parsed later. So they are counted too.
    """
    arguments: list[str] = []
    _check(body, "", 0, arguments)
    if sum(map(len, arguments)) > PIECE_BYTES:
        _check_counts(map(str.encode, arguments), "The JSON in the tool calls' arguments")


def _check(value: Any, path: str, depth: int, arguments: list[str]) -> None:
    pace()
    path = path[:200]  # It is copied for every item below it.
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(path, f"{path}: {value} is not a finite number.")
    if isinstance(value, str) and not _is_unicode(value):
        raise invalid(path, f"{path}: it has a lone surrogate, which is not valid Unicode.")
    if isinstance(value, dict | list) and depth > MAX_DEPTH:
        raise invalid(path, f"The body is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, dict):
        for name, item in value.items():
            _check(name, path or "a field's name", depth, arguments)
            _check(item, f"{path}.{name[:200]}" if path else name, depth + 1, arguments)
            if name == "arguments" and isinstance(item, str):
                arguments.append(item)
    elif isinstance(value, list):
        for start in paced(range(0, len(value), IDS_PER_CHECK)):
            for index, item in enumerate(value[start : start + IDS_PER_CHECK], start):
                if type(item) is not int:
                    _check(item, f"{path}[{index}]", depth + 1, arguments)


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
