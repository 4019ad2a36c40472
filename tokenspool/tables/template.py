"""How a row's cells become its prompt."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenspool.errors import StartError
from tokenspool.tables.rows import Row, as_text, folded

DEFAULT_COLUMN = "prompt"
# Braces around anything else, such as an example of JSON, are plain text.
FIELD = re.compile(r'\{\{|\}\}|\{([^{}"\n]*[^{}"\s][^{}"\n]*)\}')
MAX_NAMES_SHOWN = 20


class NoSuchColumnError(StartError):
    def __init__(self, message: str, columns: list[str]):
        super().__init__(message)
        self.columns = columns


class Template:
    def __init__(
        self, column: str | None = None, template: str | None = None, images: Sequence[str] = ()
    ):
        """`images` are the columns that name images. With one, no column need have a prompt."""
        self._text, self.images = template, images
        self.is_given = bool(column or template or images)
        self._column = column or ("" if images else DEFAULT_COLUMN)
        of_prompt = [found[1] for found in FIELD.finditer(template)] if template else [self._column]
        self.names = [*filter(None, of_prompt), *images]
        if not self.names:
            raise StartError('--template names no column; write it like "Summarise: {body}"')

    def missing_from(self, columns: Iterable[Any]) -> list[str]:
        present = {folded(as_text(column)) for column in columns}
        return [name for name in self.names if folded(name) not in present]

    def require(self, columns: Iterable[str], where: str) -> None:
        if self.missing_from(columns := list(columns)):
            raise self.not_found(columns, where)

    def choose(self, columns: Iterable[str], where: str) -> dict[str, str]:
        """Match each of its names to a column, preferring an exact match to one in other case.

        A name that has no column stands for itself, and its cells are empty.
        """
        columns, chosen, names = list(columns), {}, self.names
        # Beside images, the usual column holds the prompt if it is there and none of theirs.
        others = set(map(folded, columns)) - set(map(folded, self.images))
        if not (self._text or self._column) and DEFAULT_COLUMN in others:
            names = [*names, DEFAULT_COLUMN]
        for name in names:
            matches = [each for each in columns if each == name]
            matches = matches or [each for each in columns if folded(each) == folded(name)]
            if len(matches) > 1:
                raise StartError(f"{where}: {len(matches)} columns are named {name!r}; rename one")
            chosen[name] = matches[0] if matches else name
        return chosen

    def fill(self, row: Row, chosen: Mapping[str, str]) -> Row:
        """Give the row its prompt, unless all the cells that it names are blank."""
        cells = {
            name: row.shown.get(column) or as_text(row.columns.get(column))
            for name, column in chosen.items()
        }
        gaps = [name for name, text in cells.items() if not text or text.isspace()]
        if len(gaps) < len(cells):
            row.prompt, row.gaps = self.render(cells), gaps
            row.images = [cells[name].strip() for name in self.images if name not in gaps]
        return row

    def render(self, cells: Mapping[str, str]) -> str:
        if not self._text:
            usual = "" if DEFAULT_COLUMN in self.images else cells.get(DEFAULT_COLUMN, "")
            return cells[self._column] if self._column else usual
        return FIELD.sub(lambda found: cells[found[1]] if found[1] else found[0][0], self._text)

    def not_found(self, columns: list[str], where: str, more: str = "") -> NoSuchColumnError:
        name = self.missing_from(columns)[0]
        shown = ", ".join(repr(column[:40]) for column in columns[:MAX_NAMES_SHOWN] if column)
        nearest = difflib.get_close_matches(name, columns, 1)
        advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
        if not self.is_given:
            advice = " Name the prompt's column with --column, or use --template."
        return NoSuchColumnError(
            f"{where}: there is no column {name!r}; there are {shown}.{advice}{more}", columns
        )
