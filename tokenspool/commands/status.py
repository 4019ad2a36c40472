"""`tokenspool status`."""

import argparse
from datetime import datetime

from tokenspool.client.data import Job
from tokenspool.commands import session
from tokenspool.commands.session import EXIT_CODES, harmless, write, write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the job")
    session.add_connection(
        parser,
        "print the whole job, with its text so far",
        'tokenspool status "$id"',
        'tokenspool status "$id" --json | jq -r .text',
    )
    parser.epilog = f"{parser.epilog}\n\nexit codes: 1 failed, 3 cancelled, else 0"


@session.reporting
def run(arguments: argparse.Namespace) -> int:
    with session.connect(arguments) as client:
        job = client.get(arguments.id)
    show(job, arguments.json)
    return EXIT_CODES.get(job.status, 0)


def show(job: Job, as_json: bool) -> None:
    if as_json:
        write_json(job.raw)
        return
    webhook = job.webhook or {}
    facts = {
        "id": job.id,
        "status": job.status,
        "in queue": job.queue_position,
        "reason": job.finish_reason,
        "error": job.error and job.error["message"],
        "model": job.model,
        "tokens": f"{job.usage.prompt_tokens} in, {job.usage.completion_tokens} out",
        "attempts": job.attempts,
        "worker": job.worker,
        "webhook": ": ".join(filter(None, map(webhook.get, ("status", "last_error")))),
        "created": local_time(job.created_at),
        "finished": local_time(job.finished_at),
        "expires": local_time(job.expires_at),
    }
    write("".join(f"{name:<9} {harmless(str(fact))}\n" for name, fact in facts.items() if fact))


def local_time(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else ""
