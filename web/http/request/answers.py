"""Writing a JSON answer in bounded memory: what is too long to hold waits in a temporary file."""

import codecs
import os
import secrets
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar, get_args

from flask import Response
from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, to_json
from pydantic_core.core_schema import list_schema

from tokenspool.tasks.pacing import pace, paced
from tokenspool.web.http.request.wire import wire_json

T = TypeVar("T")

MAX_HELD_BYTES = 2**21
PIECE_BYTES = 2**17
ITEMS_PER_WRITE = 64
# It stands for a JsonArray while the rest is written. No user's text can hold it.
STAND_IN = secrets.token_hex(16)


class Spool:
    """Bytes that are written in order. Only the last MAX_HELD_BYTES of them are in memory."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._file: int | None = None
        self.size = 0

    def write(self, data: bytes) -> None:
        self._held += data
        self.size += len(data)
        if len(self._held) > MAX_HELD_BYTES:
            self._spill()

    def pieces(self) -> Iterator[bytes]:
        filed = self.size - len(self._held)
        for start in paced(range(0, filed, PIECE_BYTES)):
            assert self._file is not None
            yield os.pread(self._file, PIECE_BYTES, start)
        for start in range(0, len(self._held), PIECE_BYTES):
            yield bytes(self._held[start : start + PIECE_BYTES])

    def _spill(self) -> None:
        if self._file is None:
            with tempfile.TemporaryFile() as nameless:
                self._file = os.dup(nameless.fileno())
            weakref.finalize(self, os.close, self._file)
        with open(self._file, "ab", closefd=False) as file:
            file.write(self._held)
        self._held.clear()


class JsonArray(Generic[T]):
    """A list in an answer, whose items become JSON as they are added and are then let go."""

    def __init__(self, items: Iterable[T] = ()):
        self.spool = Spool()
        self.extend(items)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """Stand in the OpenAPI document as the list that it becomes."""
        return list_schema(handler.generate_schema(get_args(source)[0]))

    def append(self, item: T) -> None:
        self.extend([item])

    def extend(self, items: Iterable[T]) -> None:
        items = iter(items)
        while some := list(islice(items, ITEMS_PER_WRITE)):
            self.spool.write(b"," if self.spool.size else b"")
            for piece in _pieces(some, slice(1, -1)):
                self.spool.write(piece)


def json_pieces(value: Any) -> Iterator[bytes]:
    """Yield a value that may hold JsonArrays as ASCII JSON, a piece at a time."""
    return _pieces(value, slice(None))


def in_chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Join short pieces, since each chunk of a stream costs a write."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) > PIECE_BYTES:
            yield "".join(held)
            held, size = [], 0
    if held:
        yield "".join(held)


def json_line(value: Any) -> Spool:
    spool = Spool()
    for piece in json_pieces(value):
        spool.write(piece)
    spool.write(b"\n")
    return spool


def json_response(value: Any) -> Response:
    spool = json_line(value)
    body = b"".join(spool.pieces()) if spool.size <= MAX_HELD_BYTES else spool.pieces()
    return Response(body, headers={"Content-Length": str(spool.size)}, mimetype="application/json")


def _pieces(value: Any, kept: slice) -> Iterator[bytes]:
    arrays: list[JsonArray[Any]] = []

    def stand_in(array: object) -> str:
        if not isinstance(array, JsonArray):
            raise TypeError(f"{type(array).__name__} is not JSON")
        arrays.append(array)
        return STAND_IN

    pace()
    text = to_json(value, fallback=stand_in, inf_nan_mode="null")[kept]
    first, *others = text.split(f'"{STAND_IN}"'.encode()) if arrays else [text]
    yield from _as_ascii(first)
    for array, after in zip(arrays, others, strict=True):
        yield b"["
        yield from array.spool.pieces()
        yield from _as_ascii(b"]" + after)


def _as_ascii(text: bytes) -> Iterator[bytes]:
    """Escape JSON's other characters in pieces. `to_json` would do it slowly, and in one call."""
    if len(text) <= PIECE_BYTES and text.isascii():
        yield text
        return
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in paced(range(0, len(text), PIECE_BYTES)):
        if (piece := text[start : start + PIECE_BYTES]).isascii():
            yield piece
            continue
        escaped = wire_json(decoder.decode(piece))[1:-1].encode()
        # That escaped the piece's own backslashes and quotes too, which this undoes.
        yield escaped.replace(b"\\\\", b"\0").replace(b'\\"', b'"').replace(b"\0", b"\\")
