"""`tokenspool machines`."""

import argparse
import json
import sys
import time

from tokenspool.commands.client.console import write_table
from tokenspool.commands.server.sharing import explained, join_command, reachable
from tokenspool.commands.server.up.settings import ShareSettings, UpSettings
from tokenspool.errors import StartError
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.sharing.address import NAME
from tokenspool.tasks.sharing.machines import Machine, Machines
from tokenspool.units import show_moment

EXAMPLES = """examples:
  tokenspool machines add rented-1
  tokenspool machines list
  tokenspool machines show rented-1
  tokenspool machines revoke rented-1

Run them where `tokenspool up --share` runs, with its --data-dir."""
CONNECTED_SECONDS = 3
# What was given may be the address itself, so it is not repeated.
NO_SUCH_MACHINE = "no machine has that name; see `tokenspool machines list`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    verbs = parser.add_subparsers(dest="verb", required=True)
    add = verbs.add_parser("add", help="make a machine's credentials, and print its command")
    add.add_argument("name", type=_name, help="what to call the machine")
    add_options(add, ShareSettings)
    verbs.add_parser("list", help="show the machines that may join")
    show = verbs.add_parser("show", help="print a machine's command again")
    revoke = verbs.add_parser("revoke", help="cut a machine off; its jobs go on elsewhere")
    for verb in (show, revoke):
        verb.add_argument("name", help="the machine's name")
    for verb in verbs.choices.values():
        verb.allow_abbrev = False
        add_options(verb, UpSettings, without=("devices", "config", "redis_memory"))
        verb.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    machines = Machines(from_arguments(UpSettings, arguments).folder)
    with explained(machines):
        if arguments.verb == "add" and arguments.share:
            machines.share_at(reachable(arguments.share))
        if not machines.is_shared:
            raise StartError(
                f"{machines.folder.parent} has never been shared; set --data-dir, start"
                " `tokenspool up --share HOST:PORT`, or give that --share to `machines add`"
            )
        verbs = {"add": _add, "list": _list, "show": _show, "revoke": _revoke}
        verbs[arguments.verb](machines, arguments)
    return 0


def _add(machines: Machines, arguments: argparse.Namespace) -> None:
    name = arguments.name
    if not machines.add(name):
        raise StartError(f"a machine is named {name}; revoke it, or choose another name")
    print(f"Added {name}. Run this there:", file=sys.stderr)
    _show(machines, arguments)


def _show(machines: Machines, arguments: argparse.Namespace) -> None:
    if not (address := machines.address(arguments.name)):
        raise StartError(NO_SUCH_MACHINE)
    shown = {"name": arguments.name, "address": address.url}
    print(json.dumps(shown) if arguments.json else join_command(address))


def _list(machines: Machines, arguments: argparse.Namespace) -> None:
    found = machines.list()
    if arguments.json:
        print(json.dumps({"data": [each._asdict() for each in found]}))
    elif not found:
        print("No machine may join.", file=sys.stderr)
    else:
        write_table(["name", "added", "connected"], map(_row, found))


def _revoke(machines: Machines, arguments: argparse.Namespace) -> None:
    if not machines.revoke(arguments.name):
        raise StartError(NO_SUCH_MACHINE)
    print(f"Revoked {arguments.name}.", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"name": arguments.name, "revoked": True}))


def _row(machine: Machine) -> list[str]:
    added = show_moment(machine.added_at)
    if not (seen_at := machine.seen_at):
        return [machine.name, added, "never"]
    is_connected = time.time() - seen_at < CONNECTED_SECONDS
    return [machine.name, added, "now" if is_connected else show_moment(seen_at)]


def _name(text: str) -> str:
    if not NAME.fullmatch(text):
        raise argparse.ArgumentTypeError(
            "a name is 1 to 63 lower-case letters and digits, with . _ or - after the first"
        )
    return text
