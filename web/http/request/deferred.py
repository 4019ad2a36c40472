"""An answer that is waited for only after its view has returned."""

from collections.abc import Callable

from flask import Response


class Deferred(Response):
    """What a view returns in place of waiting, so that the request's body is freed meanwhile.

    `make` must not hold on to the body either.
    """

    def __init__(self, make: Callable[[], Response]):
        self.make = make
