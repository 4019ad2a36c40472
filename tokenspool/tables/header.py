"""A table's header, which names the cells below it."""

from collections.abc import Sequence
from typing import Any

from tokenspool.errors import StartError
from tokenspool.tables.rows import Note, as_text, unused
from tokenspool.tables.shape import NO_HEADER, TopRow
from tokenspool.tables.template import DEFAULT_COLUMN, Template
from tokenspool.tables.top import Found


class Header:
    def __init__(self, found: Found, top: Sequence[TopRow]):
        self.number, self.top, self._is_sure = found.row.number, top, found.is_sure
        self.heads = [as_text(cell).strip() for cell in found.row.cells]
        # A unique name for each column's position.
        self.names: dict[int, str] = {}
        for i, head in enumerate(self.heads):
            if head:
                is_free = head not in self.names.values()
                self.names[i] = head if is_free else self._unused(head)
        for row in top:
            if row.number > self.number:
                self._name_unheaded(row.cells)
        if self.number == NO_HEADER and len(self.names) == 1:
            self.names = dict.fromkeys(self.names, DEFAULT_COLUMN)

    @property
    def sure_number(self) -> int | None:
        return self.number if self._is_sure else None

    @property
    def columns(self) -> list[str]:
        return list(self.names.values())

    def choose(self, template: Template, where: str, note: Note) -> dict[str, str]:
        """Match the template's names to columns, or refuse with what else the header may be."""
        if not self.heads:
            raise StartError(f"{where}: --header-row is {self.number}, and that row is empty")
        if template.missing_from(self.columns):
            raise template.not_found(self.columns, where, self._advice(template))
        if self.top[0].number < self.number:
            note(f"The header is row {self.number}. What is above it is not run.")
        # The headings as they stand, so that one which is there twice is refused.
        made = [name for name in self.columns if name not in self.heads]
        return template.choose([*self.heads, *made], where)

    def is_repeated_by(self, cells: Sequence[Any]) -> bool:
        """Tell whether a row is the header again, as in files that were joined."""
        if len(cells) != len(self.heads) or as_text(cells[0]).strip() != self.heads[0]:
            return False
        return [as_text(cell).strip() for cell in cells] == self.heads

    def label(self, cells: Sequence[Any]) -> dict[str, Any]:
        """Name a row's cells."""
        count = len(cells)
        if count > len(self.names) or len(self.heads) > len(self.names):
            self._name_unheaded(cells)
        return {name: cells[i] if i < count else None for i, name in self.names.items()}

    def _name_unheaded(self, cells: Sequence[Any]) -> None:
        """Give a column with no heading a name, once something is in it."""
        for i, cell in enumerate(cells):
            if i not in self.names and as_text(cell).strip():
                named = self.names | {i: self._unused(f"column_{i + 1}")}
                self.names = dict(sorted(named.items()))

    def _advice(self, template: Template) -> str:
        for number, cells in self.top:
            if not template.missing_from(cells):
                return f" If row {number} is the header, add --header-row {number}."
        return "" if self._is_sure else " If the table has no header, add --header-row 0."

    def _unused(self, name: str) -> str:
        return unused(name, [*self.heads, *self.names.values()])
