"""Making a dataclass from its stored fields."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")


def load_record(kind: type[T], stored: Mapping[str, Any]) -> T:
    """A later release may store fields that this one does not know; they are passed over."""
    described: Any = kind
    known = {each.name for each in fields(described)}
    return kind(**{name: value for name, value in stored.items() if name in known})
