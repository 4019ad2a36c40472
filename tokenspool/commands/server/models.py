"""`tokenspool models`."""

import argparse
from typing import cast
from urllib.parse import quote

from tokenspool.client.blocking import Client
from tokenspool.client.calls import Call
from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import local_time, tell, write, write_json, write_table
from tokenspool.commands.server.store_access import add_store_options, open_store
from tokenspool.errors import StartError
from tokenspool.tasks.models.catalog import ModelChoiceError, ModelJson
from tokenspool.tasks.models.registry import ModelInUseError, Registry, RemovedModelJson

EXAMPLES = """examples:
  tokenspool models list
  tokenspool models default SmolLM2-360M-Instruct
  tokenspool models remove old-model --url https://llm.example.com --api-key ADMIN_KEY

Without --url or --redis-url, the models are those of `tokenspool up` in --data-dir."""


class RedisAdmin:
    def __init__(self, registry: Registry):
        self._registry = registry

    def list_models(self) -> list[ModelJson]:
        return self._registry.catalog().describe_all()

    def remove(self, name: str) -> RemovedModelJson:
        return self._registry.remove(name).describe()

    def choose_default(self, name: str | None) -> None:
        self._registry.choose_default(name)


class ApiAdmin:
    def __init__(self, client: Client):
        self._send = client.send

    def list_models(self) -> list[ModelJson]:
        return list(self._send(Call("GET", "/v1/models"))["data"])

    def remove(self, name: str) -> RemovedModelJson:
        call = Call("DELETE", f"/v1/models/{quote(name, safe='')}")
        return cast(RemovedModelJson, self._send(call))

    def choose_default(self, name: str | None) -> None:
        self._send(Call("POST", "/v1/default_model", {"json": {"model": name}}))


# The same three calls, on a Redis or through an API. Each answers as its route does.
Admin = RedisAdmin | ApiAdmin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb")
    verbs.add_parser("list", help="show each model, its workers and its queue")
    remove = verbs.add_parser("remove", help="forget a model, and fail the jobs that wait for it")
    remove.add_argument("name", help="a model that has no worker")
    default = verbs.add_parser("default", help="choose the model of requests that name none")
    choice = default.add_mutually_exclusive_group()
    choice.add_argument("name", nargs="?", help="without one, print the default")
    choice.add_argument("--unset", action="store_true", help="undo the choice")
    for each in (parser, *verbs.choices.values()):
        each.allow_abbrev, each.formatter_class = False, parser.formatter_class
        add_store_options(each)
        add_connection(each, "print JSON")
        each.epilog = EXAMPLES
        each._option_string_actions["--url"].help = "an API to go through, instead of its Redis"
        for action in each._actions if each is not parser else ():
            if action.dest not in ("name", "unset"):
                action.default = argparse.SUPPRESS  # Else it undoes one given before the verb.


def run(arguments: argparse.Namespace) -> int:
    act = {"remove": _remove, "default": _default}.get(arguments.verb, _list)
    names_redis = arguments.given_options & {"--redis-url", "--data-dir"}
    if names_redis and "--url" in arguments.given_options:
        raise StartError(f"--url and {names_redis.pop()} name two servers; give one")
    if arguments.url and not names_redis:
        with connect(arguments) as client:
            act(ApiAdmin(client), arguments)
        return 0
    with open_store(arguments) as redis:
        try:
            act(RedisAdmin(Registry(redis)), arguments)
        except (ModelChoiceError, ModelInUseError) as error:
            raise StartError(str(error)) from error
    return 0


def _list(admin: Admin, arguments: argparse.Namespace) -> None:
    models = admin.list_models()
    if arguments.json:
        write_json({"data": models})
    elif not models:
        tell("There are no models. A worker adds its own when it starts.")
    else:
        titles = ["name", "default", "workers", "context", "queued", "last served"]
        write_table(titles, map(_row, models))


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
    elif not model["workers"]:
        tell("It has no worker now, so its jobs wait.")


def _row(model: ModelJson) -> list[str]:
    return [
        model["id"],
        "yes" if model["default"] else "",
        *(f"{count:,}" for count in (model["workers"], model["max_model_len"], model["queued"])),
        "now" if model["workers"] else local_time(model["served_at"]),
    ]
