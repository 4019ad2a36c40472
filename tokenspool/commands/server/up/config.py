"""Reading the file of `up --config`: one [[model]] table a model, with a worker's options."""

import argparse
import difflib
import tomllib
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any

from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.errors import StartError
from tokenspool.tasks.config.engine_address import parse_adapter
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.adapters import one_for_each_name, own_adapter

MAX_CONFIG_BYTES = 2**20
MAX_MODELS = 64
OPTIONS = {each.name: each for each in fields(WorkerSettings) if each.name != "redis_url"}
KEYS = (*OPTIONS, "devices", "default")


def read_config(file: Path, shared: ModelPlan) -> list[ModelPlan]:
    """Return each table's plan. What a table leaves out is as in `shared`, the command line's."""
    tables = _read_tables(file)
    plans = []
    for number, table in enumerate(tables, 1):
        try:
            plans.append(_plan(table, shared, file.parent))
        except (ValueError, argparse.ArgumentTypeError, StartError) as error:
            raise StartError(f"{file}, [[model]] number {number}: {error}") from error
    sources: dict[str, tuple[str | None, ...]] = {}
    for each in (each for plan in plans for each in one_for_each_name(plan.settings)):
        source = (each.model, each.revision, own_adapter(each))
        if sources.setdefault(each.served_name, source) != source:
            raise StartError(f"{file}: two models are named {each.served_name}; give each a name")
    if len(defaults := {plan.settings.served_name for plan in plans if plan.is_default}) > 1:
        raise StartError(f"{file}: only one can be the default of {', '.join(sorted(defaults))}")
    return plans


def _read_tables(file: Path) -> list[dict[str, Any]]:
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise StartError(f"{file} is over {MAX_CONFIG_BYTES:,} bytes, so it is no config")
        # Windows editors and PowerShell start a file with a byte order mark.
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        config = tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise StartError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{file} is not TOML: {error}") from error
    tables = config.pop("model", None)
    tables = [tables] if isinstance(tables, dict) else tables
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise StartError(f'{file} needs a table for each model: [[model]], then model = "NAME"')
    if config:
        raise StartError(
            f"{file} has {next(iter(config))!r} outside a [[model]] table; what holds for all"
            " models, or for the API, goes on the command line"
        )
    if len(tables) > MAX_MODELS:
        raise StartError(f"{file} has {len(tables)} models, and the limit is {MAX_MODELS}")
    return tables


def _plan(table: dict[str, Any], shared: ModelPlan, folder: Path) -> ModelPlan:
    given = {name.replace("-", "_"): value for name, value in table.items()}
    if len(given) < len(table):
        raise ValueError("a key is there twice, with - and with _")
    for name in given.keys() - KEYS:
        nearest = difflib.get_close_matches(name, KEYS, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"there are {', '.join(KEYS)}"
        raise ValueError(f"{name!r} is not a worker's option; {hint}")
    if not given.get("model"):
        raise ValueError('it needs model = "NAME", a name on the hub or a folder')
    if not isinstance(is_default := given.pop("default", False), bool):
        raise ValueError(f"default is {is_default!r}, not true or false")
    if {"device", "devices"} <= given.keys():
        raise ValueError("it has both device and devices; keep one")
    devices = given.pop("devices", given.pop("device", shared.devices))
    adapters = _adapters(given.pop("adapter", []), folder)
    values = {name: _parse(OPTIONS[name], value) for name, value in given.items()}
    # A folder or a GGUF file is looked for beside the file, wherever `up` is started.
    if (local := folder / values["model"]).exists():
        values = {"name": values["model"]} | values | {"model": str(local.absolute())}
    if values.get("draft_model") and (local := folder / values["draft_model"]).exists():
        values["draft_model"] = str(local.absolute())
    return ModelPlan(
        replace(shared.settings, **values, adapter=adapters),
        ",".join(map(str, devices if isinstance(devices, list) else [devices])),
        has_own_fraction="memory_fraction" in values,
        is_default=is_default,
    )


def _adapters(given: Any, folder: Path) -> tuple[str, ...]:
    """Read `{NAME = "PATH"}`, `"NAME=PATH"` or a list of those. A path may be beside the file."""
    if isinstance(given, dict):
        given = [f"{name}={path}" for name, path in given.items()]
    entries = given if isinstance(given, list) else [given]
    pairs = [parse_adapter(str(entry)).split("=", 1) for entry in entries]
    return tuple(
        f"{name}={local.absolute() if (local := folder / path).exists() else path}"
        for name, path in pairs
    )


def _parse(option: Field[Any], value: Any) -> Any:
    """Check a value as the command line would."""
    if option.default is False:
        if not isinstance(value, bool):
            raise ValueError(f"{option.name} is {value!r}, not true or false")
        return value
    if type(value) not in (str, int, float):
        raise ValueError(f"{option.name} is {value!r}, not a number or a text in quotes")
    try:
        parsed = option.metadata["type"](str(value))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{option.name}: {error}") from error
    if (choices := option.metadata["choices"]) and parsed not in choices:
        raise ValueError(f"{option.name} is {value!r}, not one of {', '.join(choices)}")
    return parsed
