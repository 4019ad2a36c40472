"""What the client commands share: their connection, their messages and their exit codes."""

import argparse
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from tasks.errors import StartError
from tasks.logs import CONTROL
from tasks.options import number
from tokenspool.cli import CANNOT_START
from tokenspool.client.errors import ApiError, UnreachableError

if TYPE_CHECKING:
    from tokenspool.client.blocking import Client

EXIT_CODES = {"completed": 0, "failed": 1, "cancelled": 3}
UNREACHABLE = 4
BROKEN_PIPE = 141
# Someone at a terminal would rather hear of a wrong address than wait for it.
FIRST_PATIENCE = 3

Command = Callable[[argparse.Namespace], int]


def add_connection(parser: argparse.ArgumentParser, as_json: str, *examples: str) -> None:
    parser.add_argument("--url", help="the server (default: http://127.0.0.1:8000)")
    parser.add_argument("--api-key", metavar="KEY", help="needed if the server has keys")
    parser.add_argument("--json", action="store_true", help=as_json)
    parser.add_argument(
        "--patience",
        type=number(0, 10**9),
        default=600,
        metavar="SECONDS",
        help="how long to keep trying a server that went away or is full (default: 600)",
    )
    parser.epilog = "examples:\n" + "\n".join(f"  {example}" for example in examples)


def connect(arguments: argparse.Namespace) -> "Client":
    # Imported here, so that --help does not wait for it.
    from tokenspool.client.blocking import Client

    url, key, patience = arguments.url, arguments.api_key, arguments.patience
    try:
        return Client(url, key, patience=patience, first_patience=FIRST_PATIENCE)
    except ValueError as error:
        raise StartError(str(error)) from error


def reporting(command: Command) -> Command:
    """It turns what a server or a pipe can do to a command into one line and an exit code."""

    @wraps(command)
    def run(arguments: argparse.Namespace) -> int:
        retries = logging.getLogger("tokenspool.client")
        retries.setLevel(logging.INFO)
        retries.handlers = [Teller()]
        try:
            return command(arguments)
        except ApiError as error:
            tell(f"tokenspool: {advised(error.message)}")
            if error.status == 401:
                tell("Give the key with --api-key, or in TOKENSPOOL_API_KEY.")
            return UNREACHABLE if error.status == 429 or error.status >= 500 else CANNOT_START
        except UnreachableError as error:
            tell(f"tokenspool: {error}. Start it with `tokenspool up`, or name another with --url.")
            return UNREACHABLE
        except BrokenPipeError:
            # Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return BROKEN_PIPE

    return run


class Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def advised(message: str) -> str:
    return message.replace("Send a prompt instead.", "Add --raw to send the text as it is.")


def harmless(text: str, kept: str = "") -> str:
    """So that no text can drive the terminal."""
    return CONTROL.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


def tell(line: str) -> None:
    print(harmless(line), file=sys.stderr, flush=True)


def write(text: str) -> None:
    """A pipe or a file gets the very text, in UTF-8 whatever the locale."""
    if sys.stdout.isatty():
        sys.stdout.buffer.write(harmless(text, "\n\t").encode(sys.stdout.encoding, "replace"))
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def write_json(value: Any) -> None:
    write(json.dumps(value) + "\n")


def command_line(arguments: argparse.Namespace, *words: str) -> str:
    """A command for the same server, fit to paste. It leaves the API key out."""
    where = ["--url", arguments.url] if arguments.url else []
    return shlex.join(["tokenspool", *words, *where])
