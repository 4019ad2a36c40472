"""Failures and other people's text, as one line for a terminal or a log."""

import re

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
# Exit codes that any command may have.
CANNOT_START = 2
INTERRUPTED = 130


class StartError(Exception):
    """A command cannot go on. The message is the one line that its user sees."""


class ChildStartError(StartError):
    """The API or a worker refused to start. The message is its reason, which it has printed."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type's name if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def escape_controls(text: str, kept: str = "") -> str:
    """Escape control characters, so that no text can forge a line or drive the terminal."""
    return CONTROL.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


def reword_advice(message: str) -> str:
    """Reword the server's advice about a field as advice about an option."""
    return message.replace("Send a prompt instead.", "Add --raw to send the text as it is.")
