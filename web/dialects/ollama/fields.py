"""The fields that Ollama's requests share, and naming those that have no effect here."""

import math
from collections.abc import Container
from typing import Annotated, Any
from urllib.parse import quote

from flask import Response, after_this_request
from pydantic import BeforeValidator, Field

from tokenspool.tasks.config.settings import YEAR
from tokenspool.tasks.jobs.spec import Priority
from tokenspool.web.http.request.fields import JobOptions, as_seconds
from tokenspool.web.http.services.models import ServedModel

IGNORED_HEADER = "X-Ignored-Fields"
# A header that is too long makes nginx answer 502.
MAX_IGNORED_NAMES = 24
MAX_NAME_CHARACTERS = 40


def _as_keep_alive(value: Any) -> Any:
    """Read seconds or a time. A negative one is for ever."""
    if isinstance(value, str):
        sign = -1 if value.startswith("-") else 1
        value = sign * as_seconds(value.removeprefix("-")) if value else None
    is_endless = isinstance(value, int | float) and not 0 <= value <= YEAR
    return math.inf if is_endless else value


KeepAlive = Annotated[
    float | None, BeforeValidator(_as_keep_alive, json_schema_input_type=float | str | None)
]


class OllamaRequest(JobOptions):
    model: str = Field("", description="Needed when several models are served.")
    keep_alive: KeepAlive = Field(
        None, description="How long the model stays loaded with no job. Negative: for ever."
    )
    truncate: bool | None = Field(
        None, description="Shorten what is too long. Default: yes, unless --truncation disabled."
    )
    priority: Priority | None = None

    def truncates(self, model: ServedModel) -> bool:
        return model.name.truncation != "disabled" if self.truncate is None else self.truncate


def unknown_fields(
    given: dict[str, Any] | None, known: Container[str] = (), prefix: str = ""
) -> list[str]:
    """List the fields that are set and not `known`."""
    return [prefix + k for k, v in (given or {}).items() if v is not None and k not in known]


def name_ignored(names: list[str]) -> None:
    """Name fields that had no effect, in a header. Ollama takes any, so its clients send many."""
    shown = [quote(name)[:MAX_NAME_CHARACTERS] for name in names[:MAX_IGNORED_NAMES]]
    if more := len(names) - len(shown):
        shown.append(f"and {more} more")

    def add(response: Response) -> Response:
        response.headers.add(IGNORED_HEADER, ", ".join(shown))
        return response

    if shown:
        after_this_request(add)
