"""`tokenspool submit`."""

import argparse
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tokenspool.client.data import Job
from tokenspool.client.errors import TokenspoolError
from tokenspool.client.images import with_images
from tokenspool.commands.client import request
from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import write, write_json
from tokenspool.commands.client.decoding import read_text
from tokenspool.commands.client.stream import EXIT_CODES_HELP, follow
from tokenspool.errors import StartError
from tokenspool.options import duration
from tokenspool.tables.batch.requests import prompt_fields

if TYPE_CHECKING:
    from tokenspool.client.blocking import Client

# How long a Ctrl-C waits for the id of a job that may have been stored already.
MAX_SECONDS_AFTER_INTERRUPT = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="default: --file, or stdin")
    parser.add_argument("--file", help="a file with the prompt, or - for stdin; it follows PROMPT")
    parser.add_argument("--encoding", metavar="NAME", help="the file's (default: detected)")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="shown before the prompt; may be repeated"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--detach", action="store_true", help="print the job's id, and return")
    output.add_argument(
        "--parsed",
        action="store_true",
        help="print only the final message, as JSON, with its reasoning and tool calls apart",
    )
    add_connection(
        parser,
        "print each event as a line of JSON; with --detach, the job",
        'tokenspool submit "Why is the sky blue?" --max-tokens 200',
        'tokenspool submit "Summarise this:" --file report.txt > summary.txt',
        'tokenspool submit "What is the total?" --image receipt.jpg',
        "id=$(tokenspool submit --detach < prompt.txt)",
    )
    parser.epilog = f"{parser.epilog}\n\n{EXIT_CODES_HELP}"
    group = request.add_fields(parser)
    group.add_argument("--priority", choices=("high", "normal", "low"), help="default: normal")
    # The first name gives the variable, and TOKENSPOOL_RETENTION is the server's.
    group.add_argument(
        "--job-retention",
        "--retention",
        dest="retention",
        type=duration(1, request.MAX_VALUE),
        metavar="TIME",
        help="how long the job is kept after its end (default: as the server is set)",
    )
    group.add_argument(
        "--idempotency-key", metavar="KEY", help="running it again with this key gives the same job"
    )
    request.add_chat_fields(parser)


def run(arguments: argparse.Namespace) -> int:
    fields = _input_fields(arguments) | request.given_fields(arguments)
    if arguments.image:
        fields["messages"] = _with_images(fields["messages"], arguments.image)
    others = (*request.CHAT_FIELDS, "priority", "retention", "webhook_url")
    fields |= {name: getattr(arguments, name) for name in others}
    fields["metadata"] = dict(arguments.metadata or ())
    with connect(arguments) as client:
        job, is_interrupted = _submit(client, arguments, fields)
        if not arguments.detach:
            return follow(client, job.id, 0, arguments, is_interrupted, arguments.parsed)
    if arguments.json:
        write_json(job.raw)
    else:
        write(f"{job.id}\n")
    return 0


def _input_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.raw and (arguments.messages or arguments.parsed or arguments.image):
        raise StartError(
            "--image, --messages and --parsed are for a chat, and cannot go with --raw"
        )
    if not arguments.messages:
        return prompt_fields(_prompt(arguments), arguments.system, arguments.raw)
    has_prompt = arguments.prompt or arguments.file
    text = _prompt(arguments) if has_prompt else ""
    *system, last = prompt_fields(text, arguments.system, False)["messages"]
    return {"messages": [*system, *arguments.messages, *([last] if has_prompt else [])]}


def _with_images(messages: list[dict[str, Any]], images: list[str]) -> list[Mapping[str, Any]]:
    try:
        return with_images(messages, images)
    except OSError as error:
        raise StartError(f"cannot read {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise StartError(f"--image: {error}") from error


def _prompt(arguments: argparse.Namespace) -> str:
    words, source = " ".join(arguments.prompt), arguments.file
    if words == "-" or not (arguments.prompt or source or sys.stdin.isatty()):
        words, source = "", "-"
    parts = [words]
    if source:
        parts.append(read_text(source, arguments.encoding))
    if not (prompt := "\n\n".join(filter(None, parts))).strip():
        raise StartError("there is no prompt: give it as an argument, with --file or on stdin")
    return prompt


def _submit(
    client: "Client", arguments: argparse.Namespace, fields: dict[str, Any]
) -> tuple[Job, bool]:
    """Return the submitted job, and whether Ctrl-C was pressed meanwhile.

    A submit that is broken off may leave a job whose id nobody knows. A repeat finds that job.
    """
    key = arguments.idempotency_key or uuid.uuid4().hex
    try:
        return client.submit(idempotency_key=key, **fields), False
    except KeyboardInterrupt:
        hurried = connect(arguments, patience=0, stall=MAX_SECONDS_AFTER_INTERRUPT)
        with suppress(TokenspoolError), hurried:
            return hurried.submit(idempotency_key=key, **fields), True
        raise
