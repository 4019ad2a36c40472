"""Reading the metadata and the list of tensors at the head of a GGUF file, without torch.

The `gguf` package makes several arrays for each token, which takes tens of seconds for a large
vocabulary, and it trusts the counts in a damaged file.
"""

import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from tokenspool.errors import StartError

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_HEADER_BYTES = 256 * 2**20
MAX_NAME_LENGTH = 256
MAX_DIMENSIONS = 4
VERSIONS = (2, 3)
STRING, ARRAY = 8, 9
# The `struct` code of each other type of value.
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Listed(NamedTuple):
    """A tensor's entry in the header."""

    shape: tuple[int, ...]  # as torch has it, which is the file's in reverse
    type: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Listed]


def parts_of(file: Path) -> list[Path]:
    """Return every file of a model that is split into NAME-00001-of-00003.gguf and so on."""
    if not (found := PART.fullmatch(file.name)):
        return [file]
    stem, _, count = found.groups()
    parts = [file.with_name(f"{stem}-{n:05}-of-{count}.gguf") for n in range(1, int(count) + 1)]
    if missing := [part for part in parts if not part.is_file()]:
        raise StartError(f"{missing[0]} is missing, which is one of the model's {len(parts)} files")
    return parts or [file]


def damaged(file: Path, cause: object) -> StartError:
    return StartError(f"{file} is damaged: {cause}; download it again")


def read_metadata(file: Path) -> dict[str, Any]:
    return read_header(file).metadata


def read_header(file: Path) -> Header:
    try:
        with file.open("rb") as opened:
            if opened.read(4) != MAGIC:
                raise StartError(f"{file} is not a GGUF file; was its download completed?")
            with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _Reader(content).header()
    except OSError as error:
        raise StartError(f"cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise damaged(file, error) from error


class _Reader:
    def __init__(self, content: mmap.mmap):
        self._content, self._at = content, 4

    def header(self) -> Header:
        if (version := self._scalar("I")) not in VERSIONS:
            raise ValueError(f"it gives its version as {version}, not 2 or 3")
        count, entries = self._scalar("Q"), self._scalar("Q")
        metadata = {self._string(): self._value(self._scalar("I")) for _ in range(entries)}
        listed = {self._name(): self._tensor() for _ in range(count)}
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.20}")
        start = self._at + -self._at % alignment
        if any(each.offset % alignment for each in listed.values()):
            raise ValueError("its tensors are not aligned")
        if any(start + each.offset >= len(self._content) for each in listed.values()):
            raise ValueError("it ends before its last tensor")
        return Header(metadata, {k: v._replace(offset=start + v.offset) for k, v in listed.items()})

    def _name(self) -> str:
        if not (name := self._string()).isprintable() or len(name) > MAX_NAME_LENGTH:
            raise ValueError(f"it has a tensor named {name!r:.40}")
        return name

    def _tensor(self) -> Listed:
        if (dimensions := self._scalar("I")) > MAX_DIMENSIONS:
            raise ValueError(f"it has a tensor of {dimensions} dimensions")
        shape = [self._scalar("Q") for _ in range(dimensions)]
        return Listed(tuple(reversed(shape)), self._scalar("I"), self._scalar("Q"))

    def _value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self._string() if kind == STRING else self._scalar(_code_of(kind))
        kind, count = self._scalar("I"), self._scalar("Q")
        if kind == STRING:
            return self._strings(count)
        code = _code_of(kind)
        items = self._take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", items))

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """Read strings in one tight loop, since a vocabulary has hundreds of thousands."""
        content, at, strings = self._content, self._at, []
        end = min(len(content), MAX_HEADER_BYTES)
        for _ in range(count):
            start = at + 8
            if (at := start + int.from_bytes(content[at:start], "little")) > end:
                break
            strings.append(content[start:at].decode(errors="replace"))
        self._skip(at - self._at)
        return strings

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _take(self, size: int) -> bytes:
        self._skip(size)
        return self._content[self._at - size : self._at]

    def _skip(self, size: int) -> None:
        self._at += size
        if self._at > len(self._content):
            raise ValueError("it ends within its header")
        if self._at > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over {MAX_HEADER_BYTES:,} bytes")


def _code_of(kind: int) -> str:
    if kind not in SCALARS:
        raise ValueError(f"it has a value of the unknown type {kind}")
    return SCALARS[kind]
