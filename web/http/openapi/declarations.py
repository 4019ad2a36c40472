"""How a route describes itself for the OpenAPI document.

Its docstring is its summary, `takes` names its inputs, and its return type lists its answers.
JSON has a TypedDict, whose name without `Json` is its schema's. A body of another kind is a
response that is annotated with its content types. A tuple adds a status, as it does in Flask.
"""

from collections.abc import Callable
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NotRequired,
    TypeVar,
    get_type_hints,
)

from flask import Response
from pydantic import BaseModel, Field, GetPydanticSchema
from typing_extensions import TypedDict

from tokenspool.web.http.request.answers import JsonArray

T = TypeVar("T")
View = TypeVar("View", bound=Callable[..., Any])

Headers = dict[str, str]
Accepted = tuple[T, Literal[202], Headers]
NoContent = tuple[Literal[""], Literal[204]]
Download = Annotated[Response, "application/octet-stream"]

IDEMPOTENT = ("Idempotency-Key",)
ORDER = Literal["asc", "desc"]


class PageJson(TypedDict, Generic[T]):
    object: NotRequired[Literal["list"]]
    data: JsonArray[T] | list[T]
    first_id: NotRequired[str | None]
    last_id: NotRequired[str | None]
    has_more: bool
    next_after: NotRequired[str | None]


class DeletedJson(TypedDict):
    id: str
    object: str
    deleted: Literal[True]


class Inputs(NamedTuple):
    body: type[BaseModel] | dict[str, Any] | None
    headers: tuple[str, ...]
    query: dict[str, Any]


_INPUTS: dict[Callable[..., Any], Inputs] = {}


def takes(
    body: type[BaseModel] | dict[str, Any] | None = None,
    headers: tuple[str, ...] = (),
    **query: Any,
) -> Callable[[View], View]:
    """Declare a route's inputs. `body` is the type that validates it, or a form's JSON Schema."""

    def declare(view: View) -> View:
        _INPUTS[view] = Inputs(body, headers, query)
        return view

    return declare


def inputs_of(view: Callable[..., Any]) -> Inputs:
    return _INPUTS.get(view, Inputs(None, (), {}))


def text(description: str) -> Any:
    return Annotated[str, Field(description=description)]


def integer(least: int, most: int, description: str | None = None) -> Any:
    return Annotated[int, Field(ge=least, le=most, description=description)]


def seconds(most: float) -> Any:
    return Annotated[float, Field(ge=0, le=most)]


def paging(most: int) -> dict[str, Any]:
    return {"limit": integer(1, most), "after": text("The last id of the page before.")}


def fields_of(record: type, name: str) -> GetPydanticSchema:
    """Annotate a dict that holds the fields of a dataclass or a named tuple."""
    shape = TypedDict(name, get_type_hints(record))  # type: ignore[misc]
    return GetPydanticSchema(lambda _, handler: handler(shape))
