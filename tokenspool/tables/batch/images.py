"""The image files that rows name.

A request names each by its digest, so it stays small and is the same wherever the file moves. The
file's bytes take that place only as the request is sent.
"""

import hashlib
import os
import re
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

from tokenspool.client.images import MAX_INLINE_BYTES, data_url, is_on_server, read_image
from tokenspool.errors import StartError

NAMED = re.compile(r'(?<="url":")sha256:[0-9a-f]{64}(?=")')
# A RuntimeError is for a password, or a compression that Python does not have.
ZIP_FAULTS = (BadZipFile, RuntimeError, EOFError, zlib.error)


class RowImages(ABC):
    def __init__(self) -> None:
        self._known: dict[str, tuple[str, int]] = {}
        self._cells: dict[str, str] = {}

    def name(self, cell: str, where: str) -> tuple[str, int]:
        """Return what a request has for a cell's image, and the bytes that sending it adds."""
        if cell not in self._known:
            name, data = self._read(cell, where)
            self._known[cell], self._cells[name] = (name, len(data) * 4 // 3), cell
        return self._known[cell]

    def inline(self, body: str) -> str:
        def url_of(found: re.Match[str]) -> str:
            if not (cell := self._cells.get(found[0])):
                return found[0]
            name, data = self._read(cell, "during the run")
            if name != found[0]:
                raise StartError(
                    f"{self._place(cell)} changed during the run. Run the command again."
                )
            return data_url(data)

        return NAMED.sub(url_of, body)

    def _read(self, cell: str, where: str) -> tuple[str, bytes]:
        try:
            data = self._content(cell)
        except (OSError, ValueError, *ZIP_FAULTS) as error:
            reason = getattr(error, "strerror", None) or error
            place = self._place(cell)[:300]
            raise StartError(f"{where}: cannot send the image {place}: {reason}") from error
        return f"sha256:{hashlib.sha256(data).hexdigest()}", data

    def _place(self, cell: str) -> str:
        return cell

    @abstractmethod
    def _content(self, cell: str) -> bytes: ...


class ImageFiles(RowImages):
    def __init__(self, folder: Path):
        """A path counts from `folder`, or else from the working folder."""
        super().__init__()
        self._folder = folder

    def name(self, cell: str, where: str) -> tuple[str, int]:
        return (cell, 0) if is_on_server(cell) else super().name(cell, where)

    def _place(self, cell: str) -> str:
        given = Path(cell).expanduser() if cell.startswith("~/") else Path(cell)
        beside = self._folder / given
        return str(given if not os.path.exists(beside) and os.path.exists(given) else beside)

    def _content(self, cell: str) -> bytes:
        return read_image(self._place(cell))


class ZippedImages(RowImages):
    """Nothing is unpacked to a disk, so no name can reach a file outside."""

    def __init__(self, file: IO[bytes], name: str):
        super().__init__()
        try:
            self._zip = ZipFile(file)
        except (OSError, ValueError, *ZIP_FAULTS) as error:
            raise StartError(f"{name} is not a whole zip file") from error
        self.files = {e.filename.strip(): e for e in self._zip.infolist() if not e.is_dir()}
        self.size = sum(each.file_size for each in self.files.values())

    def _content(self, cell: str) -> bytes:
        if self.files[cell].file_size > MAX_INLINE_BYTES:
            raise ValueError(f"it is over {MAX_INLINE_BYTES:,} bytes. Scale it down.")
        return self._zip.read(self.files[cell])
