"""`tokenspool keys`."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from tokenspool.commands.client.console import write_table
from tokenspool.commands.server.store_access import add_store_options, open_store
from tokenspool.errors import StartError
from tokenspool.options import size, whole
from tokenspool.tasks.jobs.spec import PRIORITIES
from tokenspool.tasks.keys import store
from tokenspool.tasks.keys.store import ApiKey, ApiKeyJson, KeyConflictError, Keys
from tokenspool.units import parse_end, show_bytes, show_moment

EXAMPLES = """examples:
  tokenspool keys create alice --tokens-per-day 2000000 --models Qwen3-8B --expires 90d
  tokenspool keys update alice --max-storage 2GB --expires none
  tokenspool keys list --redis-url redis://:PASSWORD@redis.internal:6379
  tokenspool keys revoke alice

Without --redis-url, the keys are those of `tokenspool up` in --data-dir."""
FIRST_KEY_NOTICE = """This is the first key, so every request now needs one, yours too.
Unless the server has an --api-key, make yourself one:
  export TOKENSPOOL_API_KEY=$(tokenspool keys create me --admin)"""
SETTINGS = (
    *("name", "admin", "max_jobs", "max_storage", "highest_priority"),
    *("tokens_per_day", "models", "expires_at"),
)
TITLES = (
    *("id", "name", "kind", "created", "max jobs", "highest priority", *store.USAGE, "storage"),
    *("tokens today", "models", "expires"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    verbs = parser.add_subparsers(dest="verb", required=True)
    create = verbs.add_parser("create", help="make a key, and print it this once")
    create.add_argument("name", type=_checked(store.check_name), help="who or what it is for")
    _add_limits(create, "There is no limit but those given.")
    verbs.add_parser("list", help="show each key's limits and usage")
    update = verbs.add_parser("update", help="change a key's limits; its secret stays the same")
    update.add_argument("key", help="the key's name or id")
    _add_limits(update, "What is not given stays as it is. `none` lifts a limit.").add_argument(
        "--rename", dest="name", type=_checked(store.check_name), help="a new name"
    )
    revoke = verbs.add_parser("revoke", help="make a key and its job tokens stop working")
    revoke.add_argument("key", help="the key's name or id")
    for verb in verbs.choices.values():
        verb.allow_abbrev = False
        add_store_options(verb)
        verb.add_argument("--json", action="store_true", help="print JSON")


def _add_limits(verb: argparse.ArgumentParser, description: str) -> argparse._ArgumentGroup:
    group = verb.add_argument_group("limits", description, argument_default=argparse.SUPPRESS)

    def add(flag: str, metavar: str, parse: Callable[[str], Any], text: str, **more: Any) -> None:
        group.add_argument(flag, metavar=metavar, type=_checked(parse, True), help=text, **more)

    group.add_argument(
        "--admin",
        action="store_true",
        help="let it see every key's jobs, and manage keys and models",
    )
    group.add_argument("--no-admin", dest="admin", action="store_false", help="the opposite")
    add("--max-jobs", "N", whole(0, store.MAX_JOBS), "how many unfinished jobs it may have")
    add("--max-storage", "SIZE", size(), "how much its files and kept jobs may take, such as 2GB")
    add(
        "--tokens-per-day",
        "N",
        whole(0, store.MAX_TOKENS_PER_DAY),
        "how many prompt and completion tokens it may use in a day, by UTC",
    )
    add("--models", "A,B", _models, "the only models that it may use")
    add("--expires", "TIME", parse_end, "when it ends: 30d, or 2030-06-01", dest="expires_at")
    group.add_argument(
        "--highest-priority",
        choices=PRIORITIES,
        type=lambda text: "high" if text == "none" else text,
        help="the most urgent priority that it may ask for",
    )
    return group


def run(arguments: argparse.Namespace) -> int:
    # The first key must be there before `up` may listen beyond loopback.
    with open_store(arguments, may_create=arguments.verb == "create") as redis:
        verbs = {"create": _create, "list": _list, "update": _update, "revoke": _revoke}
        try:
            verbs[arguments.verb](Keys(redis), arguments, redis.shown)
        except KeyConflictError as error:
            raise StartError(str(error)) from error
    if arguments.verb != "list":
        time.sleep(2 * store.REFRESH_EVERY)  # So that the change holds when a script goes on.
    return 0


def _create(keys: Keys, arguments: argparse.Namespace, where: str) -> None:
    secret, key = keys.create(**_given(arguments))
    print(f"Created {key.id} in Redis at {where}. It is shown only this once.", file=sys.stderr)
    if not key.admin and len(keys.read().keys) == 1:
        print(FIRST_KEY_NOTICE, file=sys.stderr)
    if notice := keys.notice(None, key):
        print(notice, file=sys.stderr)
    print(json.dumps({"key": secret, **keys.describe(key)}) if arguments.json else secret)


def _list(keys: Keys, arguments: argparse.Namespace, where: str) -> None:
    shown = [keys.describe(key) for key in keys.read().keys]
    if arguments.json:
        print(json.dumps({"data": shown}))
    elif not shown:
        print(f"Redis at {where} has no keys.", file=sys.stderr)
    else:
        write_table(TITLES, map(_row, shown))


def _update(keys: Keys, arguments: argparse.Namespace, where: str) -> None:
    if not (changes := _given(arguments)):
        raise StartError("give something to change; see `tokenspool keys update --help`")
    new = keys.update(old := _find(keys, arguments.key, where), **changes)
    if notice := keys.notice(old, new):
        print(notice, file=sys.stderr)
    _report(keys, new, "Updated", arguments)


def _revoke(keys: Keys, arguments: argparse.Namespace, where: str) -> None:
    _report(keys, keys.revoke(_find(keys, arguments.key, where)), "Revoked", arguments)


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in SETTINGS}


def _find(keys: Keys, id_or_name: str, where: str) -> ApiKey:
    if not (named := keys.read().named(id_or_name)):
        # What was given may be the key itself, so it is not repeated.
        raise StartError(f"no key in Redis at {where} has that name or id; see `keys list`")
    return named[-1]


def _report(keys: Keys, key: ApiKey, done: str, arguments: argparse.Namespace) -> None:
    print(f"{done} {key.id} ({key.name}).", file=sys.stderr)
    if arguments.json:
        print(json.dumps(keys.describe(key)))


def _row(key: ApiKeyJson) -> list[str]:
    quota, budget = key["max_storage"], key["tokens_per_day"]
    return [
        str(key["id"]),
        str(key["name"]),
        key["status"] if key["status"] != "active" else "admin" if key["admin"] else "user",
        show_moment(key["created_at"] or 0)[:10],
        "-" if key["max_jobs"] is None else str(key["max_jobs"]),
        key["highest_priority"],
        *(f"{count:,}" for count in key["usage"].values()),
        "-" if quota is None else f"{show_bytes(key['stored_bytes'] or 0)} of {show_bytes(quota)}",
        f"{key['today']['used_tokens']:,}" + ("" if budget is None else f" of {budget:,}"),
        ",".join(key["models"] or ["all"]),
        show_moment(key["expires_at"]) if key["expires_at"] else "-",
    ]


def _models(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) > store.MAX_MODELS or not all(0 < len(name) <= 200 for name in names):
        raise ValueError(f"give 1 to {store.MAX_MODELS} models' names with commas, or `none`")
    return names


def _checked(parse: Callable[[str], Any], may_lift: bool = False) -> Callable[[str], Any]:
    """Have argparse show a parser's own complaint. With `may_lift`, `none` is no limit."""

    def parse_or_lift(text: str) -> Any:
        try:
            return None if may_lift and text == "none" else parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_or_lift
