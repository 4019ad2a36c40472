"""`tokenspool stream`."""

import argparse
import os
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tokenspool.client.data import End, Event, Job
from tokenspool.client.errors import ApiError, JobFailedError, UnreachableError
from tokenspool.commands.client.connection import add_connection, command_line, connect
from tokenspool.commands.client.console import tell, write, write_json
from tokenspool.commands.client.exits import EXIT_CODES
from tokenspool.commands.client.status import describe_prompt, describe_timings
from tokenspool.errors import INTERRUPTED
from tokenspool.options import whole
from tokenspool.units import show_count

if TYPE_CHECKING:
    from tokenspool.client.blocking import Client

ASK_REASON_EVERY = 5
TELL_PROMPT_EVERY = 2
EXIT_CODES_HELP = (
    "exit codes: 0 completed, 1 failed, 2 refused, 3 cancelled, 4 server unavailable,\n"
    "130 detached by Ctrl-C (the job goes on)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the job")
    parser.add_argument(
        "--after", type=whole(0, 10**9), default=0, metavar="N", help="skip the first N tokens"
    )
    add_connection(
        parser,
        "print each event as a line of JSON",
        'tokenspool stream "$id"',
        'tokenspool stream "$id" --after 120 >> answer.txt',
    )
    parser.epilog = f"{parser.epilog}\n\n{EXIT_CODES_HELP}"


def run(arguments: argparse.Namespace) -> int:
    with connect(arguments) as client:
        return follow(client, arguments.id, arguments.after, arguments)


class Printer:
    def __init__(self, client: "Client", job_id: str, after: int, as_json: bool):
        self._client = client
        self._reason: dict[str, Any] | None = None
        self._job_id = job_id
        self._as_json = as_json
        self._position: int | None = None
        self._is_mid_line = False
        self._ask_at = self._prompt_at = 0.0
        self.after = after
        self.end: End | None = None

    def show_status(self, status: str | None, position: int | None) -> None:
        # Every job is first in the queue for an instant.
        if position and position != (self._position or 1) and not self._is_mid_line:
            tell(f"Waiting: number {position} in the queue.")
            self._position = position
        if status == "queued" and time.monotonic() > self._ask_at:
            self._show_reason()

    def show_prompt(self, processed: int, total: int) -> None:
        if time.monotonic() > self._prompt_at and not self._is_mid_line:
            self._prompt_at = time.monotonic() + TELL_PROMPT_EVERY
            tell(f"Prompt: {describe_prompt(processed, total)}.")

    def _show_reason(self) -> None:
        """Say why no worker can run the job, if that is so and has not been said."""
        self._ask_at = time.monotonic() + ASK_REASON_EVERY
        with suppress(ApiError):  # The stream itself reports a job that has gone.
            told, self._reason = self._reason, self._client.get(self._job_id).waiting_reason
            if self._reason and self._reason != told:
                self.end_line()
                tell(self._reason["message"])

    def show(self, event: Event) -> None:
        self.after, self.end = event.id, event if isinstance(event, End) else None
        if self._as_json:
            write_json({**event.raw, "job_id": self._job_id})
        elif event.text:
            write(event.text)
            self._is_mid_line = not event.text.endswith("\n")

    def end_line(self) -> None:
        """End an unfinished line by way of stderr, so that stdout has only the job's text."""
        if self._is_mid_line and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            tell("")


def follow(
    client: "Client",
    job_id: str,
    after: int,
    arguments: argparse.Namespace,
    is_interrupted: bool = False,
    only_message: bool = False,
) -> int:
    """Print a job's stream until it ends or the user detaches, and return the exit code."""
    printer = Printer(client, job_id, after, arguments.json)
    try:
        try:
            if is_interrupted:
                raise KeyboardInterrupt
            with suppress(JobFailedError):
                for event in client.stream(
                    job_id, after, on_status=printer.show_status, on_prompt=printer.show_prompt
                ):
                    if not only_message:
                        printer.show(event)
        finally:
            printer.end_line()
    except (KeyboardInterrupt, UnreachableError, BrokenPipeError) as error:
        resume = command_line(arguments, "stream", job_id, "--after", str(printer.after))
        tell("Detached. The job goes on.")
        tell(f"  resume: {resume}")
        tell(f"  cancel: {command_line(arguments, 'cancel', job_id)}")
        if isinstance(error, KeyboardInterrupt):
            return INTERRUPTED
        raise
    end = printer.end or client.get(job_id)
    if only_message and isinstance(end, Job):
        write_json(end.message)
    why = end.error["message"] if end.error else end.finish_reason
    # The job may have been deleted since, which does not change how it ended.
    with suppress(ApiError, UnreachableError):
        if timings := describe_timings(client.get(job_id)):
            tell(f"Timings: {timings}.")
    tell(f"{job_id} {end.status} after {show_count(end.usage.completion_tokens, 'token')} ({why})")
    return EXIT_CODES[end.status]
