"""From a file's bytes to its lines, however it was saved."""

import codecs
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO

from tokenspool.errors import StartError
from tokenspool.tables.rows import Note

# Unicode, and the fifteen code pages that spreadsheets write. Each further one adds wrong guesses.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "mac-roman"),
)
MIN_CONFIDENCE = 0.1
# A byte that the encoding does not have.
NOT_TEXT = re.compile(r"[\udc80-\udcff]")
WORD = re.compile(r"[^ \t\r\n,;|\"]{1,40}")
FENCE = re.compile(r"```\w*[\r\n]+")
ADVICE = "Save it as UTF-8, or name its encoding with --encoding."


class TextFile:
    def __init__(self, file: IO[bytes], name: str, encoding: str | None, note: Note):
        self._file, self.name = file, name
        self._encoding = encoding or self._detected(note)
        self._fence_end = 0
        try:
            "".encode(self._encoding)
        except LookupError as error:
            raise StartError(f"--encoding: {encoding!r} is not the name of an encoding") from error

    def drop_fence(self) -> None:
        """Leave out the code fence around a file that was copied from a chat."""
        if FENCE.fullmatch(next(iter(self), "")):
            [(number, last)] = deque((each for each in enumerate(self) if each[1].strip()), 1)
            self._fence_end = number if last.strip() == "```" else 0

    def __iter__(self) -> Iterator[str]:
        """Yield the lines from the start, each with its own line end. One pass runs at a time."""
        lines = self._lines()
        if self._fence_end:
            # The lines keep their numbers.
            yield "\n"
            lines = islice(lines, 1, self._fence_end)
        yield from lines

    def _detected(self, note: Note) -> str:
        """Ask chardet for the encoding, and refuse where its answer cannot be relied on."""
        # chardet is slow to import.
        import chardet

        sample = bytearray()
        for line in self._telling_lines():
            sample += line.encode(errors="surrogateescape")
            if len(sample) > chardet.DEFAULT_MAX_BYTES:
                break
        found = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)
        encoding = found["encoding"] or "utf-8"
        if encoding.startswith("utf"):
            return encoding
        text, western = (sample.decode(each, "replace") for each in (encoding, "cp1252"))
        # Chinese scores low even when it is right, and a word of it may pass for UTF-8.
        if encoding != "gb18030":
            if not all(map(NOT_TEXT.search, self._telling_lines())):
                return "utf-8"  # Part is UTF-8, so reading names the first line that is not.
            if found["confidence"] < MIN_CONFIDENCE and text != western:
                ours, theirs = next(_differing_words(text, western))
                raise StartError(
                    f"{self.name}: its encoding is in doubt. It has {ours!r} with --encoding"
                    f" {encoding}, and {theirs!r} with --encoding cp1252. {ADVICE}"
                )
        word = next((word for word in WORD.findall(text) if not word.isascii()), "")
        note(f"{self.name} is read as {encoding}, as in {word!r}. --encoding names another.")
        return encoding

    def _telling_lines(self) -> Iterator[str]:
        """Yield the lines that are not plain ASCII, since many that are would drown them."""
        return (line for line in self._opened("utf-8") if not line.isascii() or "\0" in line)

    def _opened(self, encoding: str) -> IO[str]:
        self._file.seek(0)
        return io.TextIOWrapper(_Borrowed(self._file), encoding, "surrogateescape", "")

    def _lines(self) -> Iterator[str]:
        number, held = 1, ""
        try:
            for line in self._opened(self._encoding):
                # Windows doubles the CR of a line end that is written as text twice.
                if line == "\r\n" and held.endswith("\r"):
                    continue
                if held:
                    yield self._checked(held, number)
                    number += 1
                held = line
        except UnicodeError as error:
            raise self._not_text(f"line {number} or soon after") from error
        if held := held.rstrip("\x1a\0"):
            yield self._checked(held, number)

    def _checked(self, line: str, number: int) -> str:
        if "\0" in line:
            raise StartError(
                f"{self.name}, line {number}: it has a NUL byte, which is not text. {ADVICE}"
            )
        if line.isascii():
            return line
        if NOT_TEXT.search(line):
            raise self._not_text(f"line {number}")
        # Each of several files that were joined may have had a byte-order mark.
        return line.lstrip("\ufeff")

    def _not_text(self, place: str) -> StartError:
        encoding = codecs.lookup(self._encoding).name
        return StartError(f"{self.name}, {place}: it is not {encoding}. {ADVICE}")


class _Borrowed(io.BytesIO):
    """Reads from a file, which stays open when this is closed."""

    def __init__(self, file: IO[bytes]):
        self._file = file

    def read1(self, size: int | None = -1, /) -> bytes:
        return self._file.read(size or -1)


def plain(line: str) -> str:
    """Return a line with a plain line end, if it has one."""
    return line.rstrip("\r\n") + "\n" if "\r" in line else line


def _differing_words(one: str, other: str) -> Iterator[tuple[str, str]]:
    pairs = zip(WORD.findall(one), WORD.findall(other), strict=False)
    return (pair for pair in pairs if pair[0] != pair[1])
