"""Reading a query's parameters."""

import math
from collections.abc import Collection, Sequence

from flask import request

from tokenspool.units import parse_seconds
from tokenspool.web.http.request.errors import did_you_mean, invalid, quoted


def seconds(name: str, most: float) -> float:
    """Read a time, in seconds or with units. It is 0 if it is left out."""
    text = request.args.get(name) or "0"
    if not 0 <= (value := parse_seconds(text)) <= most:
        raise invalid(name, f"{name} must be from 0 to {most} seconds, not {quoted(text)}.")
    return value


def parse_integer(name: str, text: str, least: int, most: int) -> int:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise invalid(name, f"{name} must be a number from {least} to {most}, not {quoted(text)}.")
    if not value.is_integer():
        raise invalid(name, f"{name} must be a whole number, not {quoted(text)}.")
    return int(value)


def integer(name: str, default: int, least: int, most: int) -> int:
    return parse_integer(name, request.args.get(name) or str(default), least, most)


def one_of(name: str, text: str, choices: Sequence[str]) -> str:
    if text not in choices:
        raise invalid(name, f"{name} must be one of {', '.join(choices)}, not {quoted(text)}.")
    return text


def choice(name: str, *choices: str) -> str:
    """Read one of the choices. It is the first if it is left out."""
    return one_of(name, request.args.get(name) or choices[0], choices)


def flag(name: str) -> bool:
    return one_of(name, (request.args.get(name) or "false").lower(), ("true", "false")) == "true"


def refuse_others(known: Collection[str], prefix: str) -> None:
    """Refuse unknown query parameters, since a misspelt filter would silently select everything."""
    for name in request.args:
        if name not in known and not name.startswith(prefix):
            hint = did_you_mean(name, known)
            raise invalid(name[:200], f"{quoted(name)} is not a parameter.{hint}", "unknown_field")
