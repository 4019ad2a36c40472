"""Records as they are stored: compact JSON, read back into dataclasses."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from pydantic_core import from_json, to_json

from tokenspool.tasks.pacing import pace

T = TypeVar("T")

compact = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def dump_large(value: object) -> bytes:
    """Write compact JSON whose size a request decides, several times as fast as `compact`."""
    pace()
    return to_json(value)


def load_large(stored: str | bytes) -> Any:
    pace()
    return from_json(stored)


def load_record(kind: type[T], stored: Mapping[str, Any]) -> T:
    """Make a dataclass from stored fields, passing over any that it does not have."""
    known = cast(Any, kind).__dataclass_fields__
    return kind(**{name: value for name, value in stored.items() if name in known})
