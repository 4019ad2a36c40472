"""How a route describes itself for the OpenAPI document.

Its docstring is its summary, its keyword-only parameters are its query, `takes` names its other
inputs, and its return type lists its answers.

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
Order = Literal["asc", "desc"]
After = Annotated[str, Field(description="The last id of the page before.")]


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
    """Declare a route's inputs. `body` is the type that validates it, or a form's JSON Schema.

    `query` is for the parameters that are not passed to the view.
    """

    def declare(view: View) -> View:
        _INPUTS[view] = Inputs(body, headers, query)
        return view

    return declare


def inputs_of(view: Callable[..., Any]) -> Inputs:
    return _INPUTS.get(view, Inputs(None, (), {}))


def fields_of(record: type, name: str) -> GetPydanticSchema:
    """Annotate a dict that holds the fields of a dataclass or a named tuple."""
    shape = TypedDict(name, get_type_hints(record))  # type: ignore[misc]
    return GetPydanticSchema(lambda _, handler: handler(shape))
