"""How a client command ends: its exit code, and one line for what went wrong."""

import logging
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from tokenspool.client.errors import ApiError, UnreachableError
from tokenspool.commands.client.console import tell
from tokenspool.errors import CANNOT_START, reword_advice

EXIT_CODES = {"completed": 0, "failed": 1, "cancelled": 3}
UNREACHABLE = 4
BROKEN_PIPE = 141

T = TypeVar("T")


def reports_errors(command: Callable[[T], int]) -> Callable[[T], int]:
    """Wrap a command so that a server's or a pipe's error becomes one line and an exit code."""

    @wraps(command)
    def run(given: T) -> int:
        retries = logging.getLogger("tokenspool.client")
        retries.setLevel(logging.INFO)
        retries.handlers = [StderrHandler()]
        try:
            return command(given)
        except ApiError as error:
            tell(f"tokenspool: {reword_advice(error.message)}")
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


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())
