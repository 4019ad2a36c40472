"""One model's options, as a config's table or a request to add the model gives them."""

import argparse
import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import Field, fields
from typing import Any

from tokenspool.options import duration
from tokenspool.tasks.config.engine_address import parse_adapter
from tokenspool.tasks.config.settings import YEAR, WorkerSettings

OPTIONS = {each.name: each for each in fields(WorkerSettings) if each.name != "redis_url"}
KEYS = (*OPTIONS, "devices", "keep_alive")
# With a URL, the command goes through the API even on the server, and has a caller's limits.
OPERATOR_COMMAND = "`tokenspool models add` on the server, without --url or TOKENSPOOL_URL"
# With these, a caller could run code, reach other hosts or write files.
OPERATOR_KEYS = (
    "engine_args",
    "engine_url",
    "engine_key",
    "kernel_dir",
    "snapshot_space",
    "allow_data_loss",
)
# A joined machine takes these from the first. They say what is served, and none holds a secret.
OF_THE_MODEL = (
    *("model", "revision", "name", "task", "truncation", "matryoshka"),
    *("engine", "adapter", "dtype", "quantize", "context"),
)
MAX_MODELS = 64
MAX_TEXT = 1000
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", re.ASCII)

parse_keep_alive = duration(0, YEAR)


class ModelOptionError(ValueError):
    """A model's options are wrong. The message is fit for a user."""


def parse_options(table: Mapping[str, Any]) -> dict[str, Any]:
    """Check options as the command line would, and return them in the form of the settings."""
    given = {name.replace("-", "_"): value for name, value in table.items()}
    if len(given) < len(table):
        raise ModelOptionError("a key is there twice, with - and with _")
    for name in given.keys() - KEYS:
        nearest = difflib.get_close_matches(name[:100], KEYS, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"there are {', '.join(KEYS)}"
        raise ModelOptionError(f"{name[:100]!r} is not a worker's option; {hint}")
    if not given.get("model"):
        raise ModelOptionError('it needs model = "NAME", a name on the hub or a folder')
    if {"device", "devices"} <= given.keys():
        raise ModelOptionError("it has both device and devices; keep one")
    parsed = {}
    for name, value in given.items():
        try:
            parsed["devices" if name == "device" else name] = _parse(name, value)
        except argparse.ArgumentTypeError as error:
            raise ModelOptionError(f"{name}: {error}") from error
    return parsed


def dump_options(parsed: Mapping[str, Any]) -> str:
    return json.dumps(parsed, sort_keys=True)


def check_for_callers(options: Mapping[str, Any]) -> None:
    """Refuse what only the operator may give, on the machine itself."""
    for name in OPERATOR_KEYS:
        if name in options:
            raise ModelOptionError(
                f"{name} is for the server's operator; give it in `up --config`, or to"
                f" {OPERATOR_COMMAND}"
            )
    for name, value in options.items():
        text = ",".join(value) if isinstance(value, tuple) else str(value)
        if len(text) > MAX_TEXT or not text.isprintable():
            raise ModelOptionError(f"{name} must be at most {MAX_TEXT:,} printable characters")
        if text.startswith("-"):  # An outside engine would take it for a flag.
            raise ModelOptionError(f"{name} must not begin with -")
    revision = options.get("revision", "main")
    if ".." in revision or not re.fullmatch(r"\w[\w./-]*", revision):
        raise ModelOptionError(f"revision is {revision!r}, not a branch, tag or commit")


def _parse(name: str, value: Any) -> Any:
    if name in ("device", "devices"):
        return ",".join(map(str, value if isinstance(value, list) else [value]))
    if name == "keep_alive":
        return parse_keep_alive(str(value))
    if name == "adapter":
        if isinstance(value, dict):
            value = [f"{name}={path}" for name, path in value.items()]
        entries = value if isinstance(value, list | tuple) else [value]
        return tuple(parse_adapter(str(entry)) for entry in entries)
    return _parse_setting(OPTIONS[name], value)


def _parse_setting(option: Field[Any], value: Any) -> Any:
    if option.default is False:
        if not isinstance(value, bool):
            raise ModelOptionError(f"{option.name} is {value!r:.100}, not true or false")
        return value
    if type(value) not in (str, int, float):
        raise ModelOptionError(f"{option.name} is {value!r:.100}, not a number or a text in quotes")
    parsed = option.metadata["type"](str(value))
    if (choices := option.metadata["choices"]) and parsed not in choices:
        raise ModelOptionError(f"{option.name} is {value!r:.100}, not one of {', '.join(choices)}")
    return parsed
