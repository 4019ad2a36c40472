"""`tokenspool models`."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from tqdm import tqdm

from tokenspool.client.admin import add_model_call, list_models_call, steer_model_call
from tokenspool.client.blocking import Client
from tokenspool.client.calls import Call
from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import local_time, tell, write, write_json, write_table
from tokenspool.commands.server.store_access import add_store_options, open_store
from tokenspool.commands.server.up.allowed import vouch_for
from tokenspool.commands.server.up.config import with_paths_from
from tokenspool.commands.server.up.settings import OnDemandSettings, UpSettings
from tokenspool.errors import StartError
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.catalog import ModelChoiceError, ModelJson
from tokenspool.tasks.models.on_demand import NotOnDemandError, OnDemand
from tokenspool.tasks.models.options import KEYS, ModelOptionError, dump_options, parse_options
from tokenspool.tasks.models.registry import ModelInUseError, Registry, RemovedModelJson
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.workers.engine.memory.budget import in_units

EXAMPLES = """examples:
  tokenspool models list
  tokenspool models add HuggingFaceTB/SmolLM2-360M-Instruct --name medium --keep-alive 10m
  tokenspool models unload medium
  tokenspool models default medium
  tokenspool models remove medium --url https://llm.example.com --api-key ADMIN_KEY

Without --url or --redis-url, the models are those of `tokenspool up` in --data-dir."""
LOOK_EVERY = 0.1
NOT_A_MODEL_S = ("model", "redis_url", "log_level", "log_format", "data_dir", "model_dir")


class RedisAdmin:
    def __init__(self, redis: RedisClient, data_dir: Path):
        self._registry, self._on_demand, self._data_dir = Registry(redis), OnDemand(redis), data_dir

    def list_models(self) -> list[ModelJson]:
        return self._registry.catalog().describe_all(with_unpublished=True)

    def add(self, options: dict[str, Any]) -> str:
        options = parse_options(with_paths_from(Path(), options))
        vouch_for(dump_options(options), self._data_dir)
        return self._on_demand.add(options, by_operator=True)

    def load(self, name: str) -> str:
        return self._on_demand.load(name, retry=True)

    def unload(self, name: str) -> str:
        return self._on_demand.unload(name)

    def remove(self, name: str) -> RemovedModelJson:
        return self._on_demand.remove(name).describe()

    def choose_default(self, name: str | None) -> None:
        self._registry.choose_default(name)


class ApiAdmin:
    def __init__(self, client: Client):
        self._send = client.send

    def list_models(self) -> list[ModelJson]:
        return list(self._send(list_models_call())["data"])

    def add(self, options: dict[str, Any]) -> str:
        return str(self._send(add_model_call(options))["id"])

    def load(self, name: str) -> str:
        return str(self._send(steer_model_call(name, "load"))["id"])

    def unload(self, name: str) -> str:
        return str(self._send(steer_model_call(name, "unload"))["id"])

    def remove(self, name: str) -> RemovedModelJson:
        return cast(RemovedModelJson, self._send(Call("DELETE", _path_of(name))))

    def choose_default(self, name: str | None) -> None:
        self._send(Call("POST", "/v1/default_model", {"json": {"model": name}}))


# The same calls, on a Redis or through an API. Those that return a name return the whole name.
Admin = RedisAdmin | ApiAdmin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb")
    verbs.add_parser("list", help="show each model, its state and its queue")
    add = verbs.add_parser("add", help="download a model, load it, and keep it on the list")
    add.add_argument("source", metavar="MODEL", help="as a worker's --model")
    others = (*NOT_A_MODEL_S, "config", "redis_memory")
    add_options(add, WorkerSettings, UpSettings, OnDemandSettings, without=others)
    load = verbs.add_parser(
        "load", help="load a model ahead of its jobs, or try a failed one again"
    )
    for each in (add, load):
        each.add_argument("--detach", action="store_true", help="do not wait until it is loaded")
    unload = verbs.add_parser("unload", help="free a model's memory until its next job")
    remove = verbs.add_parser("remove", help="forget a model, and fail the jobs that wait for it")
    for each in (load, unload, remove):
        each.add_argument("name", help="a model")
    default = verbs.add_parser("default", help="choose the model of requests that name none")
    choice = default.add_mutually_exclusive_group()
    choice.add_argument("name", nargs="?", help="without one, print the default")
    choice.add_argument("--unset", action="store_true", help="undo the choice")
    for each in (parser, *verbs.choices.values()):
        each.allow_abbrev, each.formatter_class = False, parser.formatter_class
        own = set(each._actions)
        add_store_options(each)
        add_connection(each, "print JSON")
        each.epilog = EXAMPLES
        each._option_string_actions["--url"].help = "an API to go through, instead of its Redis"
        for action in set(each._actions) - own if each is not parser else ():
            action.default = argparse.SUPPRESS  # Else it undoes one given before the verb.


def run(arguments: argparse.Namespace) -> int:
    acts: dict[str, Callable[[Admin, argparse.Namespace], None]]
    acts = {"add": _add, "load": _load, "unload": _unload, "remove": _remove, "default": _default}
    act = acts.get(arguments.verb, _list)
    names_redis = arguments.given_options & {"--redis-url", "--data-dir"}
    if names_redis and "--url" in arguments.given_options:
        raise StartError(f"--url and {names_redis.pop()} name two servers; give one")
    if arguments.url and not names_redis:
        with connect(arguments) as client:
            act(ApiAdmin(client), arguments)
        return 0
    with open_store(arguments, may_create=act is _add) as redis:
        try:
            act(RedisAdmin(redis, from_arguments(UpSettings, arguments).folder), arguments)
        except (ModelChoiceError, ModelInUseError, ModelOptionError, NotOnDemandError) as error:
            raise StartError(str(error)) from error
    return 0


def _list(admin: Admin, arguments: argparse.Namespace) -> None:
    models = admin.list_models()
    if arguments.json:
        write_json({"data": models})
    elif not models:
        tell("There are no models. Add one with `tokenspool models add`.")
    else:
        titles = ["name", "default", "workers", "context", "queued", "state", "size", "last served"]
        write_table(titles, map(_row, models))
        for each in (each for each in models if each["state"] == "failed"):
            tell(f"{each['id']} cannot be loaded: {each['reason']}")


def _add(admin: Admin, arguments: argparse.Namespace) -> None:
    # The variables of a worker's container are for that worker's own model.
    given = [key for key in KEYS if f"--{key.replace('_', '-')}" in arguments.given_options]
    options = {"model": arguments.source} | {key: getattr(arguments, key) for key in given}
    before = {each["id"] for each in admin.list_models()}
    name = admin.add(options)
    model = _find(admin, name) if arguments.detach else _follow(admin, name)
    if model["state"] == "failed" and name not in before:
        admin.remove(name)
    _show(model, arguments)


def _load(admin: Admin, arguments: argparse.Namespace) -> None:
    name = admin.load(arguments.name)
    _show(_find(admin, name) if arguments.detach else _follow(admin, name), arguments)


def _unload(admin: Admin, arguments: argparse.Namespace) -> None:
    model = _find(admin, admin.unload(arguments.name))
    again = " It has open jobs, which load it again." if model["state"] == "loading" else ""
    tell(f"Unloaded {model['id']}.{again}")
    if arguments.json:
        write_json(model)


def _remove(admin: Admin, arguments: argparse.Namespace) -> None:
    removed = admin.remove(arguments.name)
    tell(f"Removed {removed['id']}. Waiting jobs that failed: {removed['failed_jobs']:,}.")
    if arguments.json:
        write_json(removed)


def _default(admin: Admin, arguments: argparse.Namespace) -> None:
    if arguments.name or arguments.unset:
        admin.choose_default(arguments.name or None)
    model = next((each for each in admin.list_models() if each["default"]), None)
    if arguments.json:
        write_json(model)
    elif model:
        write(f"{model['id']}\n")
    if not model:
        tell("No model that has loaded is the default, so requests must name one.")
    elif not (model["workers"] or model["on_demand"]):
        tell("It has no worker now, so its jobs wait.")


def _follow(admin: Admin, name: str) -> ModelJson:
    """Show a model's way until it has ended. Ctrl-C stops only the showing."""
    bar, said = None, ""
    while (model := _find(admin, name))["state"] in ("loading", "downloading"):
        done = model["downloaded_bytes"] or 0
        if model["state"] == "downloading":
            if bar is None:
                size = model["size_bytes"]
                bar = tqdm(desc="Downloading", total=size, initial=done, unit="B", unit_scale=True)
            bar.update(done - bar.n)
        elif bar is not None:
            bar.update((bar.total or 0) - bar.n)
            bar.close()
            bar = None
        elif model["reason"] and model["reason"] != said:
            tell(f"It waits, since {(said := model['reason'])}.")
        time.sleep(LOOK_EVERY)
    if bar is not None:
        bar.close()
    return model


def _find(admin: Admin, name: str) -> ModelJson:
    if not (found := [each for each in admin.list_models() if each["id"] == name]):
        raise StartError(f"{name} has been removed meanwhile")
    return found[0]


def _show(model: ModelJson, arguments: argparse.Namespace) -> None:
    if model["state"] == "failed":
        raise StartError(f"{model['id']} cannot be loaded: {model['reason']}")
    if model["on_demand"] or model["workers"]:
        tell(f"{model['id']} is {model['state']}.")
    else:
        tell(f"{model['id']} is on the list. It is loaded when `tokenspool up` next runs.")
    if arguments.json:
        write_json(model)


def _row(model: ModelJson) -> list[str]:
    size, state = model["size_bytes"], str(model["state"])
    if state == "downloading" and size:
        state += f" {(model['downloaded_bytes'] or 0) / size:.0%}"
    elif model["unloads_at"]:
        state += f" until {local_time(model['unloads_at'])}"
    return [
        model["id"],
        "yes" if model["default"] else "",
        *(f"{count:,}" for count in (model["workers"], model["max_model_len"], model["queued"])),
        state,
        in_units(size) if size else "",
        "now" if model["workers"] else local_time(model["served_at"]),
    ]


def _path_of(name: str) -> str:
    return f"/v1/models/{quote(name, safe='')}"
