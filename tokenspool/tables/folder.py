"""A folder of images as a table, with a row for each."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenspool.errors import StartError
from tokenspool.tables.rows import Note, Places, Row, Source
from tokenspool.tables.template import Template
from tokenspool.tables.writer import SUFFIXES

COLUMN = "file"
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif")
# What lies among images and is not missed: results, and what Windows leaves.
UNREMARKED = (*SUFFIXES, ".progress", ".db", ".ini")


class Folder(Source):
    """It has the images of its subfolders too, and none that are hidden."""

    def __init__(self, folder: str, files: Iterable[str], template: Template, note: Note):
        self.columns = {COLUMN: None}
        self._template, self._name = template, folder
        self._files: list[str] = []
        others = Places()
        for name in sorted(filter(_is_shown, files), key=_natural):
            if name.lower().endswith(IMAGE_SUFFIXES):
                self._files.append(name)
            elif not name.lower().endswith(UNREMARKED):
                others.add(name)
        if others:
            note(f"These are not JPEG, PNG, WebP or GIF files, and are left out: {others}.")
        if not self._files:
            raise StartError(f"the folder {folder} has no JPEG, PNG, WebP or GIF file")

    def rows(self) -> Iterator[Row]:
        self._template.require(self.columns, self._name)
        chosen = self._template.choose(self.columns, self._name)
        for number, name in enumerate(self._files, 2):  # The results have a header.
            yield self._template.fill(Row(number, f"row {number} ({name})", {COLUMN: name}), chosen)


def files_in(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise StartError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [each for each in folders if not each.startswith(".")]
        within = Path(parent).relative_to(folder)
        yield from ((within / name).as_posix() for name in names)


def _is_shown(path: str) -> bool:
    return not any(part.startswith(".") for part in path.split("/"))


def _natural(name: str) -> tuple[str, str]:
    """Sort as a file manager does, with 2 before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()), name
