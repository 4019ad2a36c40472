"""The options that name a server, and the client that they make."""

import argparse
import shlex
import subprocess
import sys
from typing import TYPE_CHECKING

from tokenspool.errors import StartError
from tokenspool.options import duration

if TYPE_CHECKING:
    from tokenspool.client.blocking import Client

# Someone at a terminal would rather hear of a wrong address than wait for it.
FIRST_PATIENCE = 3


def add_connection(parser: argparse.ArgumentParser, as_json: str, *examples: str) -> None:
    parser.add_argument("--url", help="the server (default: http://127.0.0.1:8000)")
    parser.add_argument("--api-key", metavar="KEY", help="needed if the server has keys")
    parser.add_argument("--json", action="store_true", help=as_json)
    parser.add_argument(
        "--patience",
        type=duration(0, 10**9),
        default=600,
        metavar="TIME",
        help="how long to keep trying a server that went away or is full (default: 600)",
    )
    parser.epilog = "examples:\n" + "\n".join(f"  {example}" for example in examples)


def connect(arguments: argparse.Namespace, **options: float) -> "Client":
    # Imported here, so that --help does not wait for it.
    from tokenspool.client.blocking import Client

    options = {"patience": arguments.patience, "first_patience": FIRST_PATIENCE} | options
    try:
        return Client(arguments.url, arguments.api_key, **options)
    except ValueError as error:
        raise StartError(str(error)) from error


def command_line(arguments: argparse.Namespace, *words: str) -> str:
    """Return a command for the same server, fit to paste. It leaves the API key out."""
    where = ["--url", arguments.url] if arguments.url else []
    # cmd.exe does not know single quotes.
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["tokenspool", *words, *where])
