"""An answer that is waited for only after its view has returned."""

from collections.abc import Callable
from typing import Generic, TypeVar

from flask import Response

Body = TypeVar("Body")


class Deferred(Response, Generic[Body]):
    """What a view returns in place of waiting, so that the request's body is freed meanwhile.

    `make` must not hold on to that body either. Its response holds a `Body`, as JSON.
    """

    def __init__(self, make: Callable[[], Response]):
        self.make = make
