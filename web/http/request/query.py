"""Reading a query. Its parameters are the keyword-only ones of the route's view."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, get_type_hints

from flask import request
from pydantic import TypeAdapter, ValidationError

from tokenspool.web.http.request.errors import did_you_mean, invalid, quoted

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@cache
def parameters_of(view: Callable[..., Any]) -> dict[str, Any]:
    types = get_type_hints(view, include_extras=True)
    return {name: types[name] for name in view.__kwdefaults__ or ()}


def arguments_for(view: Callable[..., Any]) -> dict[str, Any]:
    """Read a view's parameters from the query. An empty one is as good as an absent one."""
    given, types = request.args, parameters_of(view)
    return {name: parse(name, given[name], types[name]) for name in types if given.get(name)}


def parse(name: str, text: str, kind: Any) -> Any:
    """Read a text as a value of this type, or raise a 400."""
    try:
        return _adapter(kind).validate_python(text)
    except ValidationError as failure:
        message = failure.errors()[0]["msg"].removeprefix("Value error, ")
        raise invalid(name, f"{name}: {message}, not {quoted(text)}.") from None


def refuse_others(known: Collection[str], prefix: str) -> None:
    """Refuse unknown query parameters, since a misspelt filter would silently select everything."""
    for name in request.args:
        if name not in known and not name.startswith(prefix):
            hint = did_you_mean(name, known)
            raise invalid(name[:200], f"{quoted(name)} is not a parameter.{hint}", "unknown_field")
