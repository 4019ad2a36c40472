"""The `tokenspool` command. A subcommand's module is imported only when it is the one to run."""

import argparse
import contextlib
import difflib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

from tokenspool import __version__
from tokenspool.commands.client.exits import reports_errors
from tokenspool.distribution import has_server, require_server
from tokenspool.errors import CANNOT_START, INTERRUPTED, ChildStartError, StartError
from tokenspool.options import variable

# Each module has `add_arguments(parser)` and `run(arguments) -> int`. tokenspool-client has only
# those under client/.
COMMANDS = {
    "up": ("server.up.command", "run Redis, the API and one worker a device"),
    "api": ("server.api", "run the API alone"),
    "worker": ("server.worker", "run one worker alone"),
    "redis": ("server.redis_alone", "run the Redis of `up` alone"),
    "gateway": ("server.gateway", "run the gateway of `up --share` alone"),
    "submit": ("client.submit", "start a job and stream its text"),
    "stream": ("client.stream", "stream a job's text, from any token on"),
    "status": ("client.status", "show where a job stands, or each model's backlog"),
    "cancel": ("client.cancel", "cancel jobs"),
    "delete": ("client.delete", "erase jobs, with their prompts and text"),
    "jobs": ("client.jobs", "list jobs, newest first"),
    "batch": ("client.batch.command", "run a file of prompts and write the results"),
    "usage": ("client.usage", "show the tokens used, by day, key and model"),
    "plan": ("server.plan.command", "work out what fits in a device's memory"),
    "sweep": ("server.sweep.command", "measure arrangements of workers and slots"),
    "models": ("server.models", "add, load, unload and remove models, and choose the default"),
    "keys": ("server.keys", "create, list, update and revoke API keys"),
    "machines": ("server.machines", "add, list and revoke the machines that may join"),
    "health": ("server.health", "check this host's worker, or an API"),
}
# Names an open file in which a supervisor wants the reason for a CANNOT_START.
REASON_FD_VARIABLE = "TOKENSPOOL_REASON_FD"
SWITCH_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see {self.prog} --help)")


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help", "--version"):
            print(f"tokenspool {__version__}" if name == "--version" else _overview())
            return 0
        parser = parser_for(name)
        parsed = parser.parse_args(_join_engine_args(rest))
        parsed.given_options = {each.partition("=")[0] for each in rest}
        _fill_from_environment(parser, parsed, os.environ)
        return reports_errors(_module_of(name).run)(parsed)
    except ChildStartError:
        return CANNOT_START
    except StartError as error:
        _report(" ".join(str(error).splitlines()))
        return CANNOT_START
    except KeyboardInterrupt:
        return INTERRUPTED


def _join_engine_args(words: list[str]) -> list[str]:
    """Join --engine-args to its value, which argparse would take for an option of ours."""
    rest = iter(words)
    return [f"{word}={next(rest, '')}" if word == "--engine-args" else word for word in rest]


def _report(reason: str) -> None:
    """Give the reason for a failed start to the user, and to a supervisor if there is one."""
    print(f"tokenspool: {reason}", file=sys.stderr)
    if descriptor := os.environ.get(REASON_FD_VARIABLE):
        with contextlib.suppress(OSError, ValueError):
            os.write(int(descriptor), reason.encode(errors="replace"))


def parser_for(name: str) -> Parser:
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"there are {', '.join(COMMANDS)}"
        raise StartError(f"{name!r} is not a command; {hint}")
    if _needs_server(name):
        require_server(name)
    summary = COMMANDS[name][1]
    parser = Parser(
        prog=f"tokenspool {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # An abbreviation that works today would break when an option is added.
        allow_abbrev=False,
    )
    _module_of(name).add_arguments(parser)
    return parser


def _module_of(name: str) -> ModuleType:
    return importlib.import_module(f"tokenspool.commands.{COMMANDS[name][0]}")


def _needs_server(name: str) -> bool:
    return COMMANDS[name][0].startswith("server.")


def _overview() -> str:
    absent = [] if has_server() else list(filter(_needs_server, COMMANDS))
    commands = "".join(f"  {n:<8} {text}\n" for n, (_, text) in COMMANDS.items() if n not in absent)
    if absent:
        commands += f"\nThese need the server, which is not installed: {', '.join(absent)}\n"
        examples = "  tokenspool batch prompts.xlsx --out answers.xlsx --url http://HOST:8000\n"
    else:
        examples = "  tokenspool up\n  tokenspool up --model Qwen/Qwen3-8B --devices 0:32,1:8\n"
    return (
        "usage: tokenspool COMMAND [OPTIONS]\n\n"
        f"Serve language models as durable jobs.\n\ncommands:\n{commands}\n"
        f"examples:\n{examples}"
        '  tokenspool submit "Why is the sky blue?"\n\n'
        f"Every option is also an environment variable: --api-key is {variable('api_key')}.\n"
        "`tokenspool COMMAND --help` lists a command's options."
    )


def _fill_from_environment(
    parser: argparse.ArgumentParser,
    parsed: argparse.Namespace,
    environment: Mapping[str, str],
) -> None:
    """Set each option that the command line does not give from its variable, if that is set."""
    named = parsed.given_options
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for chosen in named & action.choices.keys():
                _fill_from_environment(action.choices[chosen], parsed, environment)
        flags = [flag[2:] for flag in action.option_strings if flag.startswith("--")]
        if flags and flags != ["help"] and not named.intersection(action.option_strings):
            name = variable(flags[0])
            if environment.get(name):
                _apply(parser, parsed, action, name, environment[name])


def _apply(
    parser: argparse.ArgumentParser, parsed: argparse.Namespace, action: Any, name: str, text: str
) -> None:
    try:
        if action.nargs != 0:
            action(parser, parsed, parser._get_values(action, [text]))
        elif SWITCH_VALUES[text.lower()]:
            action(parser, parsed, None)
    except argparse.ArgumentError as error:
        raise StartError(f"{name}: {error.message}") from error
    except KeyError as error:
        raise StartError(f"{name}: {text!r} is not true or false") from error
